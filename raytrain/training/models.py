"""Models come from `transformers`, so that an export needs no code of ours."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from raytrain.errors import BadInput
from raytrain.training.attention import CAUSAL


def build_model(family: str, config: dict[str, Any], seed: int) -> PreTrainedModel:
    """On the CPU, so that a seed gives the same first weights on every device."""
    torch.default_generator.manual_seed(seed)
    try:
        model: PreTrainedModel = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(family, **config), dtype=torch.float32, attn_implementation=CAUSAL
        )
    except (MemoryError, RuntimeError):
        raise
    except Exception as error:  # transformers reports a bad setting with any type
        raise BadInput(f"transformers cannot build this model: {type(error).__name__}: {error}") from error
    model.config.architectures = [type(model).__name__]
    return model
