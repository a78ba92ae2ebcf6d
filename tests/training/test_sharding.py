"""Optimizer state that is shared out among real ranks, with no Ray."""

import shutil
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from raytrain.training.process_group import DistributedGroup, join_group
from tests.support.bench import Bench
from tests.support.local_cache import LocalCache
from tests.support.ranks import run_as_two_ranks
from tests.support.samples import chats, write_corpus, write_records

RECIPE = (
    "recipe=tuned",
    "train.seq_len=128",
    "train.batch_size=5",
    "train.steps=12",
    "checkpoint.every=6",
)


def train_as_rank(folder, rank):
    join_group(f"file://{folder}/rendezvous", rank, 2, "lo")
    process_group, cache = DistributedGroup(torch.device("cpu")), LocalCache(folder / f"cache-{rank}")
    torch.set_num_threads(1)
    for name, shard, resumes in (("whole", False, False), ("sharded", True, False), ("resumed", True, True)):
        run = Bench(cache, folder / "chats.jsonl", folder / name, (*RECIPE, f"optimizer.shard={shard}"))
        run.saved = [6] * resumes
        if resumes and not rank:
            shutil.copytree(folder / "sharded/6", run.newest())
        process_group.gather(None)
        run.train(process_group=process_group)
    yield_without_waiting_for_each_other(cache, folder, process_group)


def yield_without_waiting_for_each_other(cache, folder, process_group):
    """Only the leader is asked to. An assertion here ends the rank with an error."""
    (folder / f"text-{process_group.rank}").mkdir()
    corpus = write_corpus(folder / f"text-{process_group.rank}/corpus.txt", 200)
    run = Bench(
        cache, corpus, folder / "yielded", ["train.steps=500", "train.log_every=500", "train.eval_every=500"]
    )
    with patch.object(process_group, "sum", wraps=process_group.sum) as all_reduce:
        run.train(stop_at=30 if process_group.is_leader else 500, process_group=process_group)
    assert (run.ending, run.step) == ("yielded", 31)
    assert all_reduce.call_count <= 3


@pytest.mark.long
def test_shards_change_no_bit_and_resume_on_any_number_of_workers(tmp_path):
    source = write_records(tmp_path / "chats.jsonl", chats(200))
    run_as_two_ranks(train_as_rank, tmp_path, seconds=200)
    for file in ("model.safetensors", "optimizer.safetensors"):
        assert (
            len({(tmp_path / name / "12" / file).read_bytes() for name in ("whole", "sharded", "resumed")})
            == 1
        )
    alone = Bench(LocalCache(tmp_path), source, tmp_path / "alone", (*RECIPE, "optimizer.shard=true"))
    alone.saved = [6]
    shutil.copytree(tmp_path / "sharded/6", alone.newest())
    before, together = (load_file(tmp_path / f"sharded/{step}/model.safetensors") for step in (6, 12))
    for name, weight in load_file(alone.train().newest() / "model.safetensors").items():
        # One worker sums in another order, and Muon magnifies the rounding.
        assert (weight - together[name]).norm() < 0.01 * (together[name] - before[name]).norm()
