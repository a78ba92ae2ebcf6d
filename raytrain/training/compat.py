"""Every private or renamed name of torch and transformers that training uses. A test calls each."""

import os
import sys
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_layers import GradientCheckpointingLayer

__all__ = ["GradientCheckpointingLayer", "sdpa_attention_forward"]

foreach_copy_ = torch._foreach_copy_
foreach_div_ = torch._foreach_div_
foreach_mul_ = torch._foreach_mul_
foreach_sub_ = torch._foreach_sub_


def set_found_inf(optimizer: torch.optim.Optimizer, flag: Tensor) -> None:
    """With 1, a fused optimizer skips its next step. This is how torch's GradScaler tells it."""
    optimizer.found_inf = flag  # type: ignore[attr-defined]


def compile_error() -> type[Exception]:
    return torch._dynamo.exc.TorchDynamoException


def lift_recompile_limit() -> None:
    """Past its limit, Dynamo would fall back to other numbers without a word."""
    torch._dynamo.config.recompile_limit = 10_000
    torch._dynamo.config.accumulated_recompile_limit = 10_000


def limit_compile_workers(count: int) -> None:
    """Otherwise every run that compiles would start a process for each of the machine's cores."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(count)
    loaded = sys.modules.get("torch._inductor.config")
    if loaded:
        loaded.compile_threads = count  # type: ignore[attr-defined]


def graphs_compiled() -> int:
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def compile_cache_folder() -> str:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()


def enable_activation_checkpointing(model: Any) -> None:
    """Later releases of transformers 5 deprecate this name, but it is the only one that all of them have."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        model.gradient_checkpointing_enable()


def skip_host_checks(model: Any, seq_len: int) -> None:
    """transformers reads ids and positions on the host, to warn of padding and to rescale a dynamic rope."""
    model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None
    if seq_len > model.config.max_position_embeddings:
        return
    # Within the model's positions, a dynamic rope is the default one.
    for module in model.modules():
        rope_type = getattr(module, "rope_type", None)
        if isinstance(rope_type, dict):
            module.rope_type = {
                layer: each.replace("dynamic", "default") for layer, each in rope_type.items()
            }
        elif rope_type == "dynamic":
            module.rope_type = "default"


def can_pack_weights() -> bool:
    """On other CPUs, oneDNN has other kernels, which were never measured."""
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 and torch.backends.mkldnn.is_available()


def pack_linear_weight(weight: Tensor, rows: int) -> Tensor:
    """In the layout that oneDNN likes best for inputs of that many rows. It takes any other number too."""
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    return packed


def packed_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs


def rotary_embeddings(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for module in model.modules() if type(module).__name__.endswith("RotaryEmbedding")]


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)
