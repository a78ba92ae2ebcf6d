"""Speeds up the products of a few rows with a large matrix on the CPU, which is most of a decoding step.

torch's usual product rearranges the matrix for the CPU's registers in every call. oneDNN can do that once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from raytrain.training import compat

MIN_WEIGHTS = 2**16  # In a smaller layer, oneDNN's own overhead outweighs the gain.


@contextmanager
def packed_weights(model: nn.Module, rows: int) -> Iterator[None]:
    """Meanwhile the model's large layers use a packed copy of their weights, and give no gradients."""
    layers: list[Any] = []
    # With any weight in 16 bits the model runs under autocast, which a packed product would ignore.
    is_fp32_on_the_cpu = all(each.is_cpu and each.dtype == torch.float32 for each in model.parameters())
    if is_fp32_on_the_cpu and compat.can_pack_weights():
        layers = [module for module in model.modules() if _is_large_and_stock(module)]
    try:
        for layer in layers:
            packed = compat.pack_linear_weight(layer.weight.detach(), rows)
            layer.forward = partial(compat.packed_linear, weight=packed, bias=layer.bias)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _is_large_and_stock(module: nn.Module) -> bool:
    if type(module) is not nn.Linear or "forward" in vars(module):
        return False
    return module.weight.numel() >= MIN_WEIGHTS
