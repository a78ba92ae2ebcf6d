"""DPO: TRL's numbers, and all that holds for any run."""

import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from raytrain.data.tokenizers.chat import TURNS_TEMPLATE
from raytrain.data.tokenizers.store import train_bpe
from raytrain.errors import SpecError
from raytrain.training.fast import graphs
from raytrain.training.fast.trials import TrialInput, TrialRunner
from raytrain.training.objectives import dpo, fused_loss
from raytrain.training.process_group import DistributedGroup, join_group
from raytrain.types.fast_paths import StepPlan
from raytrain.types.token_flags import NOT_A_TARGET
from tests.support import graph_stand_in
from tests.support.bench import Bench, assert_same_gradients, loss_and_gradients
from tests.support.local_cache import LocalCache
from tests.support.models import write_model
from tests.support.ranks import run_as_two_ranks
from tests.support.samples import documents, preferences, tiny_spec, write_records

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    tokenizer = train_bpe(documents(200), 400).with_chat_template(TURNS_TEMPLATE)
    folder = tmp_path_factory.mktemp("base")
    return write_model(folder, tokenizer=tokenizer, max_position_embeddings=256, attention_dropout=0.3)


def tuning(base, source):
    changes = (f"model={{from: {base}}}", "data.tokenizer=", "dpo.beta=0.2", f"data.sources=[{source}]")
    return *changes, "train.seq_len=255", "train.steps=12", "optimizer.lr=1e-3", "data.validation=0.2"


@pytest.fixture
def tuned(bench, base, tmp_path):
    source = write_records(tmp_path / "pairs.jsonl", preferences(40))
    return lambda *changes: bench(*tuning(base, source), *changes)


def moved(model):
    """So that it differs from its reference."""
    noise = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.01 * torch.randn(weight.shape, generator=noise)
    return model


@pytest.mark.long
def test_its_loss_gradients_and_rewards_are_trls(bench, base, tmp_path, monkeypatch):
    import datasets
    import trl

    monkeypatch.setattr(fused_loss, "MIN_CHUNK_TOKENS", 24)
    monkeypatch.setitem(fused_loss.CHUNK_LOGITS, "cpu", 0)
    records = preferences(9)
    changes = tuning(base, write_records(tmp_path / "pairs.jsonl", records))
    run = bench(*changes, "data.validation=0", "train.epochs=1", "train.batch_size=9")
    learner, batch = run.learner("train.micro_batch_size=2")
    assert learner.objective.prepare(batch)[1] == len(records)
    moved(learner.model)
    loss, gradients = loss_and_gradients(learner, batch)
    learner.step(1, batch, 0.0, logged=True)
    metrics = {name: float(value) for name, value in learner.objective.metrics().items()}

    arguments = trl.DPOConfig(
        tmp_path / "trl", beta=0.2, use_cpu=True, bf16=False, gradient_checkpointing=False
    )
    trainer = trl.DPOTrainer(
        moved(AutoModelForCausalLM.from_pretrained(base, attention_dropout=0.0)),
        AutoModelForCausalLM.from_pretrained(base, attention_dropout=0.0),
        arguments,
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=AutoTokenizer.from_pretrained(base),
    )
    expected = trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset)))
    expected.backward()
    assert abs(loss - math.log(2)) > 0.01
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert_same_gradients(gradients, trainer.model, tolerance=1e-3)
    theirs = trainer._metrics["train"]
    for ours, name in (("accuracy", "accuracies"), ("margin", "margins"), ("chosen", "chosen")):
        assert metrics[f"reward_{ours}"] == pytest.approx(theirs[f"rewards/{name}"][0], abs=1e-4)


@pytest.mark.parametrize(
    "change",
    ["train.micro_batch_size=3", "model.lora={rank: 4}", f"model.patch={EXAMPLES}/patch/relu2.py:patch"],
)
def test_it_learns_the_preference_and_resumes_bit_for_bit(tuned, change, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "patch")
    run = tuned(change).train()
    first, last = run.records[0], run.records[-1]
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert last["val_reward_accuracy"] == 1
    assert last["val_loss"] < 0.5
    assert last["reward_margin"] == pytest.approx(last["reward_chosen"] - last["reward_rejected"], abs=1e-4)
    assert "val_bpb" not in last
    assert tuned(change).train(stop_at=7).train().result() == run.result()


def test_the_reference_scores_each_row_once(tuned, monkeypatch):
    scored = []
    score = dpo.Dpo._score_by_reference

    def counting(objective, rows):
        scored.extend(row[:-1].tobytes() for row in rows)
        return score(objective, rows)

    monkeypatch.setattr(dpo.Dpo, "_score_by_reference", counting)
    run = tuned("train.eval_every=3").train()
    assert run.records[-1]["epoch"] > 2
    assert len(scored) == len(set(scored))


def test_the_pairs_past_the_last_epochs_end_count_for_nothing(tuned):
    learner, batch = tuned().learner()
    moved(learner.model)
    padded = batch.copy()
    padded[2:] |= NOT_A_TARGET
    assert learner.step(1, padded, 0.0)[0] == pytest.approx(
        learner.step(1, batch[:2], 0.0)[0].item(), rel=1e-5
    )


def test_a_cuda_graph_replays_it(tuned, monkeypatch):
    monkeypatch.setattr(graphs, "record", graph_stand_in.record)
    run = tuned()
    eager, batch = run.learner()
    expected = [eager.step(step, batch, 1e-3).clone() for step in (1, 2)]
    monkeypatch.setattr(dpo, "PICKS_ANSWERS_ON", ())
    graphed, _ = run.learner()
    graphed.capture(batch[:, ::-1].copy())
    for step, wanted in enumerate(expected, start=1):
        torch.testing.assert_close(graphed.step(step, batch, 1e-3), wanted, rtol=1e-3, atol=1e-4)
    (held_out,) = run.cache.loader(run.pinned).validation()
    found, wanted = (each.validator.sums([held_out.sequences], lambda: None) for each in (graphed, eager))
    assert found[0] == pytest.approx(wanted[0], rel=1e-2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["dpo.beta=0.1"], r"set model\.from"),
        (["dpo.beta=0", "model={from: a/b}"], "a number above 0"),
        (["dpo={}", "distill.teacher=a/b", "model={from: a/b}"], "one objective"),
    ],
)
def test_what_it_cannot_do_is_refused(changes, message):
    with pytest.raises(SpecError, match=message):
        tiny_spec("unread", overrides=changes)


@pytest.mark.long
def test_its_compiled_step_passes_the_proof(tuned):
    run = tuned()
    _, batch = run.learner()
    given = TrialInput(
        run.pinned.spec.to_json(), StepPlan("fp32", 4, False), batch, 0, True, run.base_model()
    )
    assert TrialRunner(given).run(("compile",)).fault is None


def objectives_of(base, source):
    return {
        "dpo": tuning(base, source),
        "distilled": (f"distill.teacher={base}", "data.tokenizer=", "train.steps=12"),
    }


def train_as_rank(folder, base, rank):
    join_group(f"file://{folder}/rendezvous", rank, 2, "lo")
    torch.set_num_threads(1)
    group = DistributedGroup(torch.device("cpu"))
    for name, changes in objectives_of(base, folder / "pairs.jsonl").items():
        Bench(LocalCache(folder / f"cache-{rank}"), folder / "corpus.txt", folder / name, changes).train(
            process_group=group
        )


@pytest.mark.long
def test_two_workers_take_the_steps_of_one_also_with_a_teacher(bench, base, tmp_path):
    source = write_records(tmp_path / "pairs.jsonl", preferences(40))
    run_as_two_ranks(train_as_rank, tmp_path, base, seconds=300)
    for name, changes in objectives_of(base, source).items():
        alone = bench(*changes, "checkpoint.at=[0]").train()
        first = load_file(alone.folder / "0/model.safetensors")
        together = load_file(tmp_path / name / "12/model.safetensors")
        for key, weight in load_file(alone.newest() / "model.safetensors").items():
            assert (weight - together[key]).norm() < 0.01 * (weight - first[key]).norm()
