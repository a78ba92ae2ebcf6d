"""A step's plan, and what makes two runs' steps the same shape."""

import pytest

from raytrain.spec.step_plans import plan_of, shape_of, with_plan
from raytrain.types.fast_paths import FastPath, StepPlan
from tests.support.samples import tiny_spec


def spec_with(*changes):
    return tiny_spec("unread", overrides=changes)


@pytest.mark.parametrize(
    "change", ["optimizer.lr=0.1", "train.seed=7", "model.init=0.3", "model.dropout=0.2", "train.steps=999"]
)
def test_what_a_sweep_usually_varies_keeps_the_shape(change):
    assert shape_of(spec_with(change)) == shape_of(spec_with())


@pytest.mark.parametrize(
    "change",
    [
        "model.layers=3",
        "model.family=gpt2",
        "model.vocab=999",
        "model.config.tie_word_embeddings=false",
        "optimizer.name=muon",
        "resources.workers=2",
        "train.batch_size=6",
        "train.deterministic=true",
        "train.seq_len=48",
    ],
)
def test_other_sizes_or_kernels_make_another_shape(change):
    assert shape_of(spec_with(change)) != shape_of(spec_with())


def test_a_stored_plan_comes_back_as_it_was_and_keeps_the_shape():
    plan = StepPlan("fp16", 2, activation_checkpointing=True, fast_paths=("fused_loss", "cuda_graph"))
    asked = spec_with("train.precision=auto")
    resolved = with_plan(asked, plan)
    assert plan_of(resolved) == plan
    assert shape_of(resolved) == shape_of(asked)
    assert asked == spec_with("train.precision=auto")


def test_a_users_micro_batch_outlasts_a_plan_for_a_smaller_batch():
    spec = spec_with("train.batch_size=8", "train.micro_batch_size=8", "resources.workers=2")
    assert plan_of(spec).micro_batch_size == 4
    assert with_plan(spec, plan_of(spec)).train.micro_batch_size == 8


def test_a_plans_fast_paths_stay_in_the_ladders_order():
    plan = StepPlan("bf16", 1, fast_paths=("compile", "cuda_graph"))
    changed = plan.after([FastPath("fused_loss", True, ""), FastPath("compile", False, "")])
    assert changed.fast_paths == ("fused_loss", "cuda_graph")
