"""The spec's arithmetic, held against real transformers models."""

import dataclasses

import pytest
import torch
from transformers import LlamaConfig, PreTrainedConfig

from raytrain.spec import cost
from raytrain.spec.model import CONFIG_FIELDS, SHAPE_FIELDS
from raytrain.spec.presets import PRESETS
from raytrain.training.building import config_of
from raytrain.training.models import build_model
from tests.support.samples import tiny_spec

UNUSUAL = """{hidden: 96, heads: 6, kv_heads: 2,
    config: {tie_word_embeddings: false, attention_bias: true, mlp_bias: true, head_dim: 8}}"""


@pytest.mark.parametrize("model", [*(f"{{preset: {name}}}" for name in PRESETS), UNUSUAL])
def test_the_parameter_count_is_the_models(model):
    spec = tiny_spec("x", overrides=[f"model={model}", "model.vocab=32000"])
    with torch.device("meta"):
        built = build_model("llama", config_of(spec, 0), 0)
    assert cost.parameters(spec) == sum(weight.numel() for weight in built.parameters())


def test_every_llama_setting_can_be_given():
    llama, common = (
        {field.name for field in dataclasses.fields(kind)} for kind in (LlamaConfig, PreTrainedConfig)
    )
    assert llama - common <= CONFIG_FIELDS.keys() | SHAPE_FIELDS.keys()
