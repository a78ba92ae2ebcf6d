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

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # the coefficients of its quintic iteration
ITERATIONS = 5
ADAM_RMS = 0.2  # of a typical update
MAX_STACK_ELEMENTS = 2**24
HEAD_MOMENTUM = 0.9
HEAD_SECOND_BETA = 0.99


class Muon(torch.optim.Optimizer):
    found_inf: Tensor  # 1 skips the step, as with torch's fused optimizers

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float, momentum: float, bf16: bool) -> None:
        super().__init__(groups, {"lr": lr, "momentum": momentum})
        self._dtype = torch.bfloat16 if bf16 else torch.float32

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        taken = 1 - self.found_inf  # Every change is multiplied by it, so a skipped step needs no branch.
        rate = taken * group["lr"]
        momentum = group["momentum"]
        for weights in _stacks(group["params"]):
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
            buffers = [self.state[weight]["momentum"] for weight in weights]
            gradients = torch.stack([weight.grad for weight in weights]).nan_to_num_(0, 0, 0)
            means = torch.stack(buffers).lerp_(gradients, taken * (1 - momentum))
            compat.foreach_copy_(buffers, means.unbind())
            nesterov = gradients.lerp_(means, momentum).mul_(taken)
            updates = _orthogonalized(nesterov, self._dtype)
            updates *= rate * (ADAM_RMS * max(updates.shape[1:]) ** 0.5)
            compat.foreach_mul_(weights, 1 - rate * group["weight_decay"])
            compat.foreach_sub_(weights, updates.unbind())


class HeadMuon(torch.optim.Optimizer):
    """Muon for the output layer. Each token's row is first divided by the running size of its gradient,
    as in Adam: otherwise the commonest tokens would take the whole update."""

    found_inf: Tensor

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float, eps: float) -> None:
        super().__init__(groups, {"lr": lr, "eps": eps})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        (weight,) = group["params"]
        taken = 1 - self.found_inf
        rate = taken * group["lr"]
        state = self.state[weight]
        if not state:
            state.update(momentum=torch.zeros_like(weight), row_square=torch.zeros_like(weight[:, :1]))
        gradient = weight.grad.nan_to_num(0, 0, 0).mul_(taken)
        square = gradient.norm(dim=1, keepdim=True).square_() / weight.shape[1]
        row_sizes = state["row_square"].lerp_(square, taken * (1 - HEAD_SECOND_BETA)).sqrt() + group["eps"]
        mean = state["momentum"].lerp_(gradient, taken * (1 - HEAD_MOMENTUM))
        update = gradient.lerp_(mean, HEAD_MOMENTUM).div_(row_sizes)
        size = rate * (ADAM_RMS * max(weight.shape) ** 0.5)
        weight.mul_(1 - rate * group["weight_decay"]).addmm_(update, _whitener(update) * size, alpha=-1)


def _whitener(tall: Tensor) -> Tensor:
    """`tall @ _whitener(tall)` is `tall` orthogonalized. The iterations touch only the short side, but
    need fp32."""
    a, b, c = NEWTON_SCHULZ
    gram = tall.T @ tall
    squared_norm = gram.trace().clamp(min=1e-14)
    identity = torch.eye(len(gram), device=gram.device)
    gram = gram / squared_norm
    whitener = identity * squared_norm.rsqrt()
    for _ in range(ITERATIONS):
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c).add_(identity, alpha=a)
        gram = factor @ gram @ factor
        whitener = whitener @ factor
    return whitener


def _stacks(matrices: list[Any]) -> Iterator[list[Any]]:
    """Matrices of one shape, a limited number at a time, so that one batched product serves them all."""
    alike = defaultdict(list)
    for matrix in matrices:
        alike[matrix.shape].append(matrix)
    for shape, group in alike.items():
        size = max(1, MAX_STACK_ELEMENTS // shape.numel())
        yield from (group[start : start + size] for start in range(0, len(group), size))


def _orthogonalized(stack: Tensor, dtype: torch.dtype) -> Tensor:
    """Each matrix with its singular values brought near 1."""
    a, b, c = NEWTON_SCHULZ
    is_tall = stack.shape[1] > stack.shape[2]
    x: Tensor = (stack / stack.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    x = x.mT if is_tall else x
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).float()
