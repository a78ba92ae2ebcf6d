"""Causal attention for which transformers builds no mask, by the kernel that suits the device."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from transformers import AttentionInterface

from raytrain.training.compat import sdpa_attention_forward

CAUSAL = "raytrain_causal"
MAX_UNFUSED_TOKENS = 512  # in a sequence. Unfused attention holds their square in scores.
MAX_HEAD_FOR_FP32 = 32  # With heads this narrow, the CPU's fused kernel is faster in fp32 than in bf16.


def mask_of(starts: Tensor, sparse: bool) -> Tensor | BlockMask:
    """For packed rows. `starts` has, for each token, the column at which its example begins."""
    rows, tokens = starts.shape
    if not sparse:
        columns = torch.arange(tokens, device=starts.device)
        is_in_its_example = starts[:, :, None] <= columns
        is_causal = columns <= columns[:, None]
        return (is_in_its_example & is_causal)[:, None]

    def sees(row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (starts[row, query] <= key) & (key <= query)

    blocks = create_block_mask(sees, rows, None, tokens, tokens, device=starts.device)
    blocks.ndim = 4  # type: ignore[attr-defined]  # GPT-2 reads it from any mask.
    return blocks


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **named: Any
) -> tuple[Tensor, None]:
    """transformers' attention interface: the inputs are (batch, heads, tokens, width)."""
    tokens, width = query.shape[2:]
    scale = named.get("scaling")
    dropout = named.get("dropout", 0.0)
    is_grouped = key.shape[1] < query.shape[1]
    if isinstance(mask, BlockMask):
        # The rotary embedding leaves the queries and the keys in fp32.
        query = query.to(value.dtype)
        key = key.to(value.dtype)
        output: Any = flex_attention(query, key, value, block_mask=mask, scale=scale, enable_gqa=is_grouped)
        return output.transpose(1, 2).contiguous(), None
    mask = _within_window(mask, tokens, key, named.get("sliding_window"))
    if is_grouped and tokens == 1:
        return _attend_from_one_token(query, key, value, mask, dropout, scale), None
    if is_grouped and _may_lack_flash(value):
        key = _repeat_kv(query, key)
        value = _repeat_kv(query, value)
        is_causal = mask is None
        output = functional.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal, scale=scale
        )
        return output.transpose(1, 2).contiguous(), None
    # In bf16 on a CPU, torch's fused kernel would take half of a small model's step.
    is_slow = query.is_cpu and value.dtype == torch.bfloat16
    is_plain = mask is None and not dropout
    if is_slow and is_plain and tokens <= MAX_UNFUSED_TOKENS and torch.compiler.is_compiling():
        return _unfused(query, key, value, scale or width**-0.5), None
    if not is_slow or width > MAX_HEAD_FOR_FP32:
        return sdpa_attention_forward(module, query, key, value, mask, **named)
    with torch.autocast("cpu", enabled=False):
        output, _ = sdpa_attention_forward(module, query.float(), key.float(), value.float(), mask, **named)
    return output.to(value.dtype), None


def _attend_from_one_token(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, scale: float | None
) -> Tensor:
    """The heads of a group become the queries of one head, so that the KV cache is not copied for each."""
    rows, heads, _, width = query.shape
    by_group = query.reshape(rows, key.shape[1], -1, width)
    output = functional.scaled_dot_product_attention(by_group, key, value, mask, dropout, scale=scale)
    return output.reshape(rows, 1, heads, -1)


def _may_lack_flash(value: Tensor) -> bool:
    """Only flash attention takes grouped heads. Without it, torch would write all the scores out."""
    return value.is_cuda and value.dtype != torch.bfloat16


def _repeat_kv(query: Tensor, grouped: Tensor) -> Tensor:
    return grouped.repeat_interleave(query.shape[1] // grouped.shape[1], dim=1)


def _within_window(mask: Tensor | None, tokens: int, key: Tensor, window: int | None) -> Tensor | None:
    """Some layers see only so many of the last tokens. The queries are the last of the keys."""
    if window is None or key.shape[2] <= window:
        return mask
    positions = torch.arange(key.shape[2], device=key.device)
    distances = positions[-tokens:, None] - positions
    near = ((distances >= 0) & (distances < window))[None, None]
    return near if mask is None else mask & near


def _unfused(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Two large matrix products, with one compiled loop between them."""
    key = _repeat_kv(query, key)
    value = _repeat_kv(query, value)
    scores = (query @ key.transpose(2, 3)).float() * scale
    positions = torch.arange(query.shape[2])
    weights = scores.masked_fill(positions[:, None] < positions, -torch.inf).softmax(3)
    return (weights @ value).transpose(1, 2).contiguous()


AttentionInterface.register(CAUSAL, _attend)
