"""Models come from `transformers`, so that an export needs no code of ours."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from raytrain.data.feed import PADDING
from raytrain.errors import BadInput
from raytrain.spec import Spec
from raytrain.spec.model import SHAPE_FIELDS


def config_of(spec: Spec, eos_id: int | None) -> PreTrainedConfig:
    model = spec.model
    fields: dict[str, Any] = {field: getattr(model, key) for field, key in SHAPE_FIELDS.items()}
    fields |= {"tie_word_embeddings": True, "max_position_embeddings": spec.train.seq_len}
    fields |= {"bos_token_id": eos_id, "eos_token_id": eos_id}
    return AutoConfig.for_model(model.family, **(fields | model.config))


def build_model(spec: Spec, eos_id: int | None) -> PreTrainedModel:
    """On the CPU, so that a seed gives the same first weights on every device."""
    torch.default_generator.manual_seed(spec.train.seed)
    try:
        model: PreTrainedModel = AutoModelForCausalLM.from_config(
            config_of(spec, eos_id), dtype=torch.float32, attn_implementation="sdpa"
        )
    except (MemoryError, RuntimeError):
        raise
    except Exception as error:  # transformers reports a bad setting with any type
        raise BadInput(f"transformers cannot build this model: {type(error).__name__}: {error}") from error
    model.config.architectures = [type(model).__name__]
    return model


class NextTokenLoss(nn.Module):
    """The summed cross-entropy of rows of `seq_len + 1` ids."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        logits = self.model(input_ids=rows[:, :-1].clamp(min=0), use_cache=False).logits
        return functional.cross_entropy(
            logits.flatten(0, 1).float(), rows[:, 1:].flatten(), ignore_index=PADDING, reduction="sum"
        )
