"""The order of one source's samples.

Sample n is the `seq_len + 1` tokens from `n * seq_len`. The first epoch is shuffled inside windows
that double in size, so its order is known before the source's end is. Each later epoch is a new
shuffle of the whole.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Indices = np.ndarray[Any, np.dtype[np.int64]]

_ROUNDS = 6
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)  # SplitMix64's


def permute(positions: Indices, size: int, *seeds: int) -> Indices:
    """A bijection on `range(size)`: a Feistel network, applied again until it lands in range."""
    keys = np.frombuffer(hashlib.sha512(repr(seeds).encode()).digest(), "<u8", count=_ROUNDS)
    bits = max(4, (size - 1).bit_length())
    values = _feistel(positions.astype(np.uint64), bits, keys)
    while (outside := np.flatnonzero(values >= size)).size:
        values[outside] = _feistel(values[outside], bits, keys)
    return values.astype(np.int64)


def _feistel(values: np.ndarray[Any, Any], bits: int, keys: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    # The halves may differ by a bit, so the network's range is never more than twice the size.
    left_bits = bits // 2
    right_bits = bits - bits // 2
    left = values >> right_bits
    right = values & ((1 << right_bits) - 1)
    for key in keys:
        mixed = (right + key) * _MULTIPLIERS[0]
        mixed = (mixed ^ (mixed >> 29)) * _MULTIPLIERS[1]
        left, right = right, left ^ (mixed >> (64 - left_bits))
        left_bits, right_bits = right_bits, left_bits
    result: np.ndarray[Any, Any] = (left << right_bits) | right
    return result


# Recorded with each run. A change to the order must keep the old one for runs with the old number.
# Version 2 spreads what is read and scored over the whole of each source that has preparation 3. A fork
# may hold older sources beside those, and they keep the order of version 1.
ORDER_VERSION = 2
MAX_WINDOW_GROWTH = 32
UNBOUNDED = 2**62


def samples_in(tokens: int, seq_len: int) -> int:
    return max(0, tokens - 1) // seq_len


@dataclass(frozen=True)
class SourceOrder:
    seed: int
    source: int
    seq_len: int
    window_tokens: int | None  # None: one window, which has to wait for the end

    def window_of(self, position: int) -> tuple[int, int]:
        if self.window_tokens is None:
            return 0, UNBOUNDED // self.seq_len
        first = max(1, self.window_tokens // self.seq_len)
        size = first * min(MAX_WINDOW_GROWTH, 1 << max(0, (position // first).bit_length() - 1))
        start = position // size * size
        return start, start + size

    def tokens_needed(self, draws: int) -> int:
        """How far the source must be cached to serve that many draws."""
        return self.window_of(draws - 1)[1] * self.seq_len + 1 if draws else 0

    def samples(self, first: int, count: int, cached_tokens: Callable[[int], int]) -> Indices:
        """The samples of draws `first` to `first + count`.

        `cached_tokens(n)` waits until n tokens are cached or the source has ended, and says how
        many there are.
        """
        chunks = []
        position = first
        stop = first + count
        while position < stop:
            start, end = self.window_of(position)
            available = samples_in(cached_tokens(end * self.seq_len + 1), self.seq_len)
            if position < available:
                end = min(end, available)
                base = start
            else:
                start = position // available * available
                end = start + available
                base = 0
            offsets = np.arange(position - start, min(end, stop) - start)
            chunks.append(base + permute(offsets, end - start, self.seed, self.source, start))
            position = min(end, stop)
        return np.concatenate(chunks)
