"""Models come from `transformers`, so that an export needs no code of ours."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.utils import logging

from raytrain.errors import BadInput
from raytrain.training.fast.attention import CAUSAL

_BLOCK_ENDS = ("o_proj", "down_proj", "dense", "dense_4h_to_h", "c_proj")
_AS_TRAINED: dict[str, Any] = {"dtype": torch.float32, "attn_implementation": CAUSAL}


def build_model(
    family: str, config: dict[str, Any], seed: int, output_std: float | None = None
) -> PreTrainedModel:
    """On the CPU, so that a seed gives the same first weights on every device."""
    torch.default_generator.manual_seed(seed)
    with _blaming_the_spec("build this model"):
        model: PreTrainedModel = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(family, **config), **_AS_TRAINED
        )
    for name, layer in model.named_modules() if output_std is not None else ():
        if name.rpartition(".")[2] in _BLOCK_ENDS:
            torch.nn.init.normal_(layer.get_parameter("weight"), std=output_std or 0.0)
    model.config.architectures = [type(model).__name__]
    return model


def load_model(family: str, config: dict[str, Any], folder: Path) -> PreTrainedModel:
    """The config is the spec's, not the folder's."""
    logging.disable_progress_bar()
    with _blaming_the_spec("load the weights of model.from"):
        answer: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            config=AutoConfig.for_model(family, **config),
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **_AS_TRAINED,
        )
    model, found = answer
    if unloaded := sorted([*found["missing_keys"], *(each[0] for each in found["mismatched_keys"])]):
        raise BadInput(
            f"model.from has no fitting weights for {len(unloaded)} tensors, such as {unloaded[0]}"
        )
    for weight in model.parameters():
        weight.data = weight.data.clone()  # off the file's pages, whose alignment could change a sum's order
    model.config.architectures, model.config.name_or_path = [type(model).__name__], ""
    loaded: PreTrainedModel = model
    return loaded


@contextmanager
def _blaming_the_spec(action: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, OSError):
        raise
    except Exception as error:  # transformers reports a bad setting with any type
        raise BadInput(f"transformers cannot {action}: {type(error).__name__}: {error}") from error
