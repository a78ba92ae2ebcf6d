"""Whether a model of a spec's own is exactly what transformers would build from its config."""

import sys
import sysconfig
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from raytrain.spec.families import FAMILIES
from raytrain.training import compat

_INSTALLED = (
    sysconfig.get_path("stdlib"),
    str(Path(transformers.__file__).parent.parent),
    str(Path(torch.__file__).parent.parent),
)
_UNIMPORTANT = ("training", "name_or_path", "gradient_checkpointing")


def is_stock(model: nn.Module) -> bool:
    if not isinstance(model, PreTrainedModel):
        return False
    if any(_is_patched(kind) for kind in {type(module) for module in model.modules()}):
        return False
    try:
        with torch.random.fork_rng(devices=[]):
            fresh = AutoModelForCausalLM.from_config(deepcopy(model.config), trust_remote_code=False)
    except Exception:  # transformers reports a config that it does not know with any type
        return False
    return list(_structure(model)) == list(_structure(fresh))


def has_a_stock_head(model: nn.Module) -> bool:
    """Whether its only output is a plain linear layer's, on the last hidden states of its base model."""
    if not isinstance(model, PreTrainedModel) or model.config.model_type not in FAMILIES:
        return False
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or head.bias is not None:
        return False
    if getattr(model.config, "final_logit_softcapping", None):
        return False
    return all(
        type(part).__module__.startswith(("torch.", "transformers."))
        and _is_installed(type(part).forward)
        and "forward" not in vars(part)
        and not compat.has_forward_hooks(part)
        for part in (model, head)
    )


def _is_installed(function: Any) -> bool:
    return (getattr(function, "__globals__", {}).get("__file__") or "").startswith(_INSTALLED)


def _is_patched(kind: type) -> bool:
    """The class is not a library's, or a function in it or in its module has been replaced."""
    if not kind.__module__.startswith(("torch.", "transformers.")):
        return True
    members = (*vars(kind).values(), *vars(sys.modules[kind.__module__]).values())
    functions = (member for member in members if isinstance(member, FunctionType))
    return not all(map(_is_installed, functions))


def _structure(model: nn.Module) -> Iterator[Any]:
    """All that decides what it computes, apart from the values that an export holds."""
    saved = model.state_dict().keys()
    yield [(name, weight.shape) for name, weight in model.named_parameters()]  # a tied one is there once
    yield [(name, name in saved or buffer.tolist()) for name, buffer in model.named_buffers()]
    for name, module in model.named_modules(remove_duplicate=False):
        public = {
            key: value for key, value in vars(module).items() if key[0] != "_" and key not in _UNIMPORTANT
        }
        settings = {
            key: value for key, value in public.items() if isinstance(value, int | float | str | tuple)
        }
        functions = {
            key: getattr(value, "__qualname__", "") for key, value in public.items() if callable(value)
        }
        yield name, type(module), settings, functions, compat.has_forward_hooks(module)
