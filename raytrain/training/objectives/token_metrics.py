"""Accuracy and entropy, from what a step computes anyway."""

import torch
from torch import Tensor

from raytrain.metrics import Record

MIN_TOKENS, MAX_TOKENS, MAX_LOGITS = 128, 1024, 2**24
CHUNK_TOKENS = 256


def sums_of(log_probs: Tensor, targets: Tensor) -> Tensor:
    """The targets that are the likeliest, and the entropies at all targets."""
    is_right, entropies = log_probs.argmax(1) == targets, -log_probs.exp().mul_(log_probs).sum(1)
    return torch.stack([is_right.sum(), (entropies * (targets >= 0)).sum()])


class TokenMetrics:
    """Keeps the logits of a step's first targets. Under a CUDA graph, each replay fills them anew."""

    def __init__(self) -> None:
        self.is_wanted = False
        self._kept: tuple[Tensor, Tensor] | None = None

    @torch.no_grad()
    def keep(self, states: Tensor, targets: Tensor, head: Tensor | None = None) -> None:
        """The states are logits, unless there is a head to multiply them by."""
        if not self.is_wanted:
            return
        vocab = states.shape[1] if head is None else len(head)
        count = min(MAX_TOKENS, max(MIN_TOKENS, MAX_LOGITS // vocab))
        first = (targets < 0).int().argsort(stable=True)[:count]
        logits = states[first] if head is None else states[first].to(head.dtype) @ head.T
        self._kept, self.is_wanted = (logits, targets[first]), False

    def read(self) -> Record:
        """It waits for the device."""
        if not self._kept:
            return {}
        sums = torch.zeros(3, device=self._kept[0].device)
        for logits, targets in zip(*(each.split(CHUNK_TOKENS) for each in self._kept), strict=True):
            sums[:2] += sums_of(logits.log_softmax(1, dtype=torch.float32), targets)
            sums[2] += (targets >= 0).sum()
        accuracy, entropy, counted = (sums / sums[2].clamp(min=1)).tolist()
        return {"accuracy": accuracy, "entropy": entropy} if counted else {}
