"""Causal attention for which transformers builds no mask."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from raytrain.training.compat import sdpa_attention_forward

CAUSAL = "raytrain_causal"
MAX_WRITTEN_OUT = 512  # tokens in a sequence; its scores take their square in memory
MAX_HEAD_FOR_FP32 = 32  # with heads this narrow, the fused kernel is faster in fp32


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **named: Any
) -> tuple[Tensor, None]:
    """In bf16 on a CPU, torch's fused kernel would take half of a small model's step."""
    is_slow, (tokens, width) = query.is_cpu and value.dtype == torch.bfloat16, query.shape[2:]
    mask = _within_window(mask, tokens, key, named.get("sliding_window"))
    is_plain = mask is None and not named.get("dropout")
    if is_slow and is_plain and tokens <= MAX_WRITTEN_OUT and torch.compiler.is_compiling():
        return _written_out(query, key, value, named.get("scaling") or width**-0.5), None
    if not is_slow or width > MAX_HEAD_FOR_FP32:
        return sdpa_attention_forward(module, query, key, value, mask, **named)
    with torch.autocast("cpu", enabled=False):
        mixed, _ = sdpa_attention_forward(module, query.float(), key.float(), value.float(), mask, **named)
    return mixed.to(value.dtype), None


def _within_window(mask: Tensor | None, tokens: int, key: Tensor, window: int | None) -> Tensor | None:
    """Some layers see only so many of the last tokens. The queries are the last of the keys."""
    if window is None or key.shape[2] <= window:
        return mask
    places = torch.arange(key.shape[2], device=key.device)
    distances = places[-tokens:, None] - places
    near = ((distances >= 0) & (distances < window))[None, None]
    return near if mask is None else mask & near


def _written_out(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Two large matrix products, with one compiled loop between them."""
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    scores, places = (query @ key.transpose(2, 3)).float() * scale, torch.arange(query.shape[2])
    weights = scores.masked_fill(places[:, None] < places, -torch.inf).softmax(3)
    return (weights @ value).transpose(1, 2).contiguous()


AttentionInterface.register(CAUSAL, _attend)
