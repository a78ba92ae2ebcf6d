"""The spec's arithmetic, held against real transformers models."""

import dataclasses
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, PreTrainedConfig

import raytrain
from raytrain.spec import cost
from raytrain.spec.configs import config_of
from raytrain.spec.families import FAMILIES
from raytrain.spec.presets import PRESETS
from raytrain.training.models.building import build_model
from tests.support.samples import tiny_spec

UNUSUAL = (
    """hidden: 96, heads: 6, kv_heads: 2,
    config: {tie_word_embeddings: false, attention_bias: true, mlp_bias: true, head_dim: 8}""",
    "family: gpt_neox, config: {tie_word_embeddings: true, attention_bias: false}",
    "family: gpt2, config: {n_positions: 77, tie_word_embeddings: false}",
    "family: gpt_bigcode, kv_heads: 4",
    "family: qwen3, kv_heads: 2, config: {head_dim: 48, attention_bias: true}",
    "family: qwen2, kv_heads: 1, vocab_multiple: 1024",
)
# They belong to other tasks, or need an attention that raytrain does not have.
LEFT_OUT = ("summary_", "classifier_", "is_decoder", "add_cross", "reorder_", "multi_query", "layer_types")
LEFT_OUT += ("attn_logit_", "final_logit_", "use_bidirectional")


@pytest.mark.parametrize(
    "model", [*(f"preset: {name}" for name in PRESETS), *(f"family: {name}" for name in FAMILIES), *UNUSUAL]
)
def test_the_parameter_counts_are_the_models(model):
    spec = tiny_spec("x", overrides=[f"model={{{model}}}", "model.vocab=32000"])
    with torch.device("meta"):
        built = build_model(spec.model.family, config_of(spec, 0), 0)
    tables = {layer.weight for layer in built.modules() if isinstance(layer, torch.nn.Embedding)}
    in_tables = sum(weight.numel() for weight in tables | {built.get_output_embeddings().weight})
    assert cost.parameters(spec) == sum(weight.numel() for weight in built.parameters())
    assert cost.non_embedding_parameters(spec) == cost.parameters(spec) - in_tables


@pytest.mark.parametrize("name", FAMILIES)
def test_every_setting_of_a_family_can_be_given(name):
    own, common = (
        {field.name for field in dataclasses.fields(kind)}
        for kind in (AutoConfig.for_model(name), PreTrainedConfig)
    )
    wanted = {field for field in own - common if not field.startswith(LEFT_OUT) and "window" not in field}
    assert wanted <= {*FAMILIES[name].fields, *FAMILIES[name].shape.values()}


def test_only_the_table_of_families_the_recipe_and_the_importers_name_a_family():
    root, names = Path(raytrain.__file__).parent, [f'"{name}"' for name in FAMILIES if name != "llama"]
    files = (path for path in root.rglob("*.py") if "importers" not in path.parts)
    files = (path for path in files if path.name != "gguf_tokenizer.py")  # llama.cpp names tokenizers so too
    assert {path.name for path in files if any(name in path.read_text() for name in names)} == {
        "families.py",
        "tuned.py",
    }
