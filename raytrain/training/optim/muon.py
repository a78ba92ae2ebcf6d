"""Muon (Jordan et al., 2024), scaled to take AdamW's rate and decay (Liu et al., 2025).

torch has one too, but it works a matrix at a time in bf16, which is slow for small matrices and on most
CPUs, and it cannot skip a step without waiting for the device.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from raytrain.training import compat

NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.7750, 2.0315), 5
ADAM_RMS = 0.2  # of a typical update
MAX_STACK_ELEMENTS = 2**24


class Muon(torch.optim.Optimizer):
    found_inf: Tensor  # 1 skips the step, as with torch's fused optimizers

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float, momentum: float, bf16: bool) -> None:
        super().__init__(groups, {"lr": lr, "momentum": momentum})
        self._dtype = torch.bfloat16 if bf16 else torch.float32

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,), taken = self.param_groups, 1 - self.found_inf
        rate, momentum = taken * group["lr"], group["momentum"]
        for weights in _stacks(group["params"]):
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
            buffers = [self.state[weight]["momentum"] for weight in weights]
            gradients = torch.stack([weight.grad for weight in weights]).nan_to_num_(0, 0, 0)
            means = torch.stack(buffers).lerp_(gradients, taken * (1 - momentum))
            compat.foreach_copy_(buffers, means.unbind())
            updates = _orthogonalized(gradients.lerp_(means, momentum).mul_(taken), self._dtype)
            updates *= rate * (ADAM_RMS * max(updates.shape[1:]) ** 0.5)
            compat.foreach_mul_(weights, 1 - rate * group["weight_decay"])
            compat.foreach_sub_(weights, updates.unbind())


def _stacks(matrices: list[Any]) -> Iterator[list[Any]]:
    alike = defaultdict(list)
    for matrix in matrices:
        alike[matrix.shape].append(matrix)
    for shape, group in alike.items():
        size = max(1, MAX_STACK_ELEMENTS // shape.numel())
        yield from (group[start : start + size] for start in range(0, len(group), size))


def _orthogonalized(stack: Tensor, dtype: torch.dtype) -> Tensor:
    """Each matrix with its singular values brought near 1."""
    (a, b, c), is_tall = NEWTON_SCHULZ, stack.shape[1] > stack.shape[2]
    x: Tensor = (stack / stack.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    x = x.mT if is_tall else x
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).float()
