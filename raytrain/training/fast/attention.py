"""Causal attention for which transformers builds no mask, by the kernel that suits the device."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from transformers import AttentionInterface

from raytrain.training.compat import sdpa_attention_forward

CAUSAL = "raytrain_causal"
MAX_WRITTEN_OUT = 512  # tokens in a sequence; its scores take their square in memory
MAX_HEAD_FOR_FP32 = 32  # with heads this narrow, the fused kernel is faster in fp32


def mask_of(starts: Tensor, sparse: bool) -> Tensor | BlockMask:
    """For packed rows. `starts` has, for each token, the place at which its example begins."""
    rows, tokens = starts.shape
    if not sparse:
        places = torch.arange(tokens, device=starts.device)
        return ((starts[:, :, None] <= places) & (places <= places[:, None]))[:, None]

    def sees(row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (starts[row, query] <= key) & (key <= query)

    blocks = create_block_mask(sees, rows, None, tokens, tokens, device=starts.device)
    blocks.ndim = 4  # type: ignore[attr-defined]  # GPT-2 asks
    return blocks


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **named: Any
) -> tuple[Tensor, None]:
    (tokens, width), scale, is_grouped = query.shape[2:], named.get("scaling"), key.shape[1] < query.shape[1]
    if isinstance(mask, BlockMask):
        query, key = query.to(value.dtype), key.to(value.dtype)  # the rotary embedding leaves them in fp32
        mixed: Any = flex_attention(query, key, value, block_mask=mask, scale=scale, enable_gqa=is_grouped)
        return mixed.transpose(1, 2).contiguous(), None
    mask = _within_window(mask, tokens, key, named.get("sliding_window"))
    if is_grouped and _may_lack_flash(value):
        key, value = _one_for_each_head(query, key), _one_for_each_head(query, value)
        dropout, is_causal = named.get("dropout", 0.0), mask is None and tokens > 1
        mixed = functional.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal, scale=scale
        )
        return mixed.transpose(1, 2).contiguous(), None
    # In bf16 on a CPU, torch's fused kernel would take half of a small model's step.
    is_slow = query.is_cpu and value.dtype == torch.bfloat16
    is_plain = mask is None and not named.get("dropout")
    if is_slow and is_plain and tokens <= MAX_WRITTEN_OUT and torch.compiler.is_compiling():
        return _written_out(query, key, value, scale or width**-0.5), None
    if not is_slow or width > MAX_HEAD_FOR_FP32:
        return sdpa_attention_forward(module, query, key, value, mask, **named)
    with torch.autocast("cpu", enabled=False):
        mixed, _ = sdpa_attention_forward(module, query.float(), key.float(), value.float(), mask, **named)
    return mixed.to(value.dtype), None


def _may_lack_flash(value: Tensor) -> bool:
    """Only flash attention takes grouped heads. Without it, torch would write all the scores out."""
    return value.is_cuda and value.dtype != torch.bfloat16


def _one_for_each_head(query: Tensor, grouped: Tensor) -> Tensor:
    return grouped.repeat_interleave(query.shape[1] // grouped.shape[1], dim=1)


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
    key, value = _one_for_each_head(query, key), _one_for_each_head(query, value)
    scores, places = (query @ key.transpose(2, 3)).float() * scale, torch.arange(query.shape[2])
    weights = scores.masked_fill(places[:, None] < places, -torch.inf).softmax(3)
    return (weights @ value).transpose(1, 2).contiguous()


AttentionInterface.register(CAUSAL, _attend)
