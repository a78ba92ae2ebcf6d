"""Every architecture: training, resuming, exporting, and its first weights."""

import math

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from raytrain.data.tokenizers.store import train_bpe
from raytrain.spec.families import FAMILIES
from raytrain.training.building import build_learner
from raytrain.training.checkpoints import load_state
from raytrain.training.models.exported import load_tokenizer
from raytrain.training.process_group import ProcessGroup
from tests.support.models import write_model
from tests.support.samples import tiny_spec

CPU = torch.device("cpu")
each_family = pytest.mark.parametrize("family", [f"model.family={name}" for name in FAMILIES])


@each_family
def test_it_learns_resumes_exactly_and_exports_to_the_same_logits(bench, family):
    changes = (family, "model.dropout=0.1", "model.vocab_multiple=64", "model.layers=2", "train.steps=30")
    whole, resumed = bench(*changes).train(), bench(*changes).train(stop_at=11).train()
    assert whole.values("loss")[-1] < 0.7 * whole.values("loss")[0] and whole.samples
    assert resumed.result() == whole.result() != bench(*changes, "model.dropout=0").train().result()
    learner = build_learner(whole.resolved, 256, CPU, ProcessGroup())
    load_state(learner, whole.newest())
    stock, loading = AutoModelForCausalLM.from_pretrained(whole.newest(), output_loading_info=True)
    rows = torch.from_numpy(whole.cache.loader(whole.pinned).batch(1))[:, :-1]
    assert not any(loading.values()) and stock(rows).logits.shape[-1] == 320
    assert torch.equal(stock(rows).logits, learner.model.eval()(rows).logits)


@each_family
def test_activation_checkpointing_changes_no_bit(bench, family):
    changes = (family, "model.dropout=0.1", "model.layers=2", "train.steps=4")
    recomputed = bench(*changes, "train.activation_checkpointing=true").train()
    model = build_learner(recomputed.resolved, 256, CPU, ProcessGroup()).model
    assert any(getattr(module, "gradient_checkpointing", False) for module in model.modules())
    assert recomputed.result() == bench(*changes).train().result()


@pytest.mark.parametrize(
    ("init", "output_init", "inner", "outer"),
    [
        ("small_init", "wang_init", math.sqrt(2 / (5 * 256)), 2 / 4 / 16),
        (0.03, "scaled", 0.03, 0.03 / math.sqrt(8)),
        (0.01, 0.1, 0.01, 0.1),
    ],
)
@pytest.mark.parametrize("family", ["gpt_neox", "gpt_bigcode", "llama"])
def test_the_first_weights_have_the_deviations_that_are_asked_for(family, init, output_init, inner, outer):
    shape = f"model={{family: {family}, layers: 4, hidden: 256, init: {init}, output_init: {output_init}}}"
    model = build_learner(tiny_spec("x", overrides=[shape]), 256, CPU, ProcessGroup()).model
    ends = ("c_proj", "o_proj", "down_proj", ".dense", "4h_to_h")
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            expected = outer if name.removesuffix(".weight").endswith(ends) else inner
            assert weight.std().item() == pytest.approx(expected, rel=0.03), name


def test_gpt_neox_takes_a_rotary_share_and_a_sequential_residual():
    config = "model.config={rotary_pct: 0.5, use_parallel_residual: false}"
    model = build_learner(
        tiny_spec("x", overrides=["model.family=gpt_neox", config]), 256, CPU, ProcessGroup()
    ).model
    assert model.base_model.layers[0].attention.rotary_ndims == 8 and not model.config.use_parallel_residual
    assert model.get_output_embeddings().weight is not model.get_input_embeddings().weight


@pytest.mark.parametrize("family", ["qwen2", "llama"])
def test_scores_and_answers_use_the_ids_of_training_whatever_the_family(family, tmp_path):
    trained = train_bpe(["In 2024 the cafe\u0301 sold 1234 नमस्ते."] * 9, 400)
    folder = write_model(tmp_path, family, trained)
    text = "the cafe\u0301 sold 1234 नमस्ते"
    assert load_tokenizer(folder).encode(text) == Tokenizer.from_str(trained.definition).encode(text).ids
