"""Which source each sample comes from.

Sources are the leaves of a Huffman tree. Each fork deals the samples that reach it to its two
sides as evenly as whole numbers allow, so over any prefix a source's count is within two samples
of its share, and that count follows from the prefix's length alone.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from raytrain.data.loading.order import Indices

_RESOLUTION = 2**40  # leaves room for 2**22 samples at a time in 64 bits


class Draw(NamedTuple):
    """The samples at `rows` of a range are this source's samples `first`, `first + 1`, ..."""

    source: int
    first: int
    rows: Indices


@dataclass(frozen=True)
class _Fork:
    left: "_Fork | int"
    right: "_Fork | int"
    left_weight: int
    weight: int

    def split(self, count: int) -> tuple[int, int]:
        left = (count * self.left_weight + self.weight // 2) // self.weight
        return left, count - left


def _tree(weights: Sequence[float]) -> _Fork | int:
    total = sum(map(Fraction, weights))
    heap: list[tuple[int, int, _Fork | int]] = [
        (max(1, round(Fraction(weight) / total * _RESOLUTION)), source, source)
        for source, weight in enumerate(weights)
        if weight > 0
    ]
    heapq.heapify(heap)
    while len(heap) > 1:
        (light, order, right) = heapq.heappop(heap)
        (heavy, _, left) = heapq.heappop(heap)
        heapq.heappush(heap, (light + heavy, order, _Fork(left, right, heavy, light + heavy)))
    return heap[0][2]


def _add_counts(node: _Fork | int, count: int, counts: list[int]) -> None:
    if isinstance(node, int):
        counts[node] += count
    else:
        for side, share in zip((node.left, node.right), node.split(count), strict=True):
            _add_counts(side, share, counts)


def _deal(node: _Fork | int, first: int, rows: Indices) -> Iterator[Draw]:
    if not len(rows):
        return
    if isinstance(node, int):
        yield Draw(node, first, rows)
        return
    remainder = (first * node.left_weight + node.weight // 2) % node.weight
    dealt_left = (remainder + np.arange(len(rows) + 1) * node.left_weight) // node.weight
    goes_left = dealt_left[1:] > dealt_left[:-1]
    left_first, right_first = node.split(first)
    yield from _deal(node.left, left_first, rows[goes_left])
    yield from _deal(node.right, right_first, rows[~goes_left])


class Mixture:
    """`stages` pairs the sample at which each begins with its weights. The first begins at 0."""

    def __init__(self, stages: Sequence[tuple[int, Sequence[float]]]) -> None:
        self._sources = len(stages[0][1])
        ends = [start for start, _ in stages[1:]] + [2**63]
        self._stages = [
            (start, end, _tree(weights)) for (start, weights), end in zip(stages, ends, strict=True)
        ]

    def counts(self, samples: int) -> list[int]:
        """How many of the first `samples` come from each source."""
        counts = [0] * self._sources
        for start, end, tree in self._stages:
            if samples > start:
                _add_counts(tree, min(samples, end) - start, counts)
        return counts

    def draws(self, low: int, high: int) -> Iterator[Draw]:
        """Samples `low` to `high`, by source. A source goes on in a new stage where it left off."""
        for start, end, tree in self._stages:
            begin = max(low, start)
            stop = min(high, end)
            if begin < stop:
                before = self.counts(start)
                for source, first, rows in _deal(tree, begin - start, np.arange(begin - low, stop - low)):
                    yield Draw(source, before[source] + first, rows)
