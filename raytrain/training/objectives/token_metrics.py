"""Token accuracy and entropy, from what a step computes anyway."""

from collections.abc import Iterator

import torch
from torch import Tensor

# A logged step measures a sample of its tokens, whose logits must take little memory.
MIN_TOKENS = 128
MAX_TOKENS = 1024
MAX_LOGITS = 2**24
MIN_CHUNK_TOKENS = 256
CHUNK_LOGITS = {"cpu": 0, "cuda": 2**24}  # The CPU gains from its cache, and a GPU from fewer launches.


def in_chunks(logits: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The entropy needs a second copy of the logits, so it is taken a few tokens at a time."""
    tokens = max(MIN_CHUNK_TOKENS, CHUNK_LOGITS[logits.device.type] // logits.shape[1])
    return zip(logits.split(tokens), targets.split(tokens), strict=True)


def accuracy_and_entropy(log_probs: Tensor, targets: Tensor) -> Tensor:
    """The number of targets that are the likeliest token, and the summed entropy at all targets."""
    is_right = log_probs.argmax(1) == targets
    entropies = -log_probs.exp().mul_(log_probs).sum(1)
    return torch.stack([is_right.sum(), (entropies * (targets >= 0)).sum()])


class TokenMetrics:
    """Keeps the logits of a step's first targets. Under a CUDA graph, each replay fills them anew."""

    def __init__(self) -> None:
        self._kept: tuple[Tensor, Tensor] | None = None

    @torch.no_grad()
    def keep(self, states: Tensor, targets: Tensor, head: Tensor | None = None) -> None:
        """The states are logits, unless there is a head to multiply them by."""
        vocab = states.shape[1] if head is None else len(head)
        count = min(MAX_TOKENS, max(MIN_TOKENS, MAX_LOGITS // vocab))
        # Sorting finds the first real targets with a fixed shape, and without waiting for the device.
        first = (targets < 0).int().argsort(stable=True)[:count]
        logits = states[first] if head is None else states[first].to(head.dtype) @ head.T
        self._kept = (logits, targets[first])

    def compute(self) -> dict[str, Tensor]:
        """Both are NaN if the pass had no target."""
        if not self._kept:
            return {}
        sums = torch.zeros(3, device=self._kept[0].device)
        for logits, targets in in_chunks(*self._kept):
            sums[:2] += accuracy_and_entropy(logits.log_softmax(1, dtype=torch.float32), targets)
            sums[2] += (targets >= 0).sum()
        accuracy, entropy = sums[:2] / sums[2]
        return {"accuracy": accuracy, "entropy": entropy}
