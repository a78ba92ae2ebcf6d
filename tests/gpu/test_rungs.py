"""On a real card, every rung of the ladder is sound for every kind of run."""

import numpy as np
import pytest
import torch

from raytrain.spec import load_spec
from raytrain.spec.families import FAMILIES
from raytrain.spec.step_plans import plan_of
from raytrain.training.auto import resolve_auto
from raytrain.training.fast import trials
from raytrain.types.token_flags import NOT_A_TARGET, STARTS_EXAMPLE

F, C, S, G = "fused_loss", "compile", "sparse_attention", "cuda_graph"
VALUES = {
    "model": {"layers": 2, "hidden": 128, "heads": 4, "vocab": 1001},
    "data": {"sources": ["unread"], "tokenizer": "bytes"},
    "train": {"steps": 100, "seq_len": 256, "batch_size": 8},
}


def assert_sound(gpu, changes, rungs, packed=False):
    device = torch.device("cpu" if gpu is None else gpu)
    spec = resolve_auto(load_spec(VALUES, changes).spec, device)
    batch = np.random.default_rng(0).zipf(1.2, (8, spec.train.seq_len + 1)) % 1001
    if packed:
        for row, cut in enumerate(range(20, 180, 20)):
            batch[row, [0, cut, 200]] |= STARTS_EXAMPLE | NOT_A_TARGET
    runner = trials.TrialRunner(trials.TrialInput(spec.to_json(), plan_of(spec), batch, 256, packed, gpu=gpu))
    found = [runner.run(paths) for paths in [(), *rungs]]
    print(*found, sep="\n")
    assert [trial.fault for trial in found] == [None] * len(found)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_step_is_captured(gpu, family):
    assert_sound(gpu, [f"model.family={family}"], [(F,), (F, G), (G,)])


@pytest.mark.parametrize(
    "changes",
    [
        "recipe=tuned model.kv_heads=2",
        "model.family=gpt2 train.micro_batch_size=3",
        "train.precision=fp16 model.kv_heads=1",
        "train.precision=fp32",
        "train.activation_checkpointing=true train.deterministic=true",
    ],
)
def test_compiled_code_alone_and_in_a_graph(gpu, changes):
    assert_sound(gpu, changes.split(), [(F, C), (F, C, G)])


def test_packed_examples_with_a_dense_and_a_sparse_mask(gpu):
    assert_sound(gpu, ["model.kv_heads=2"], [(F, G), (F, C, S), (F, C, S, G)], packed=True)
