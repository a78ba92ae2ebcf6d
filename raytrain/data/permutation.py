"""A seeded shuffle of any size that needs no memory: each position is computed on its own."""

import hashlib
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
    left_bits, right_bits = bits // 2, bits - bits // 2
    left, right = values >> right_bits, values & ((1 << right_bits) - 1)
    for key in keys:
        mixed = (right + key) * _MULTIPLIERS[0]
        mixed = (mixed ^ (mixed >> 29)) * _MULTIPLIERS[1]
        left, right = right, left ^ (mixed >> (64 - left_bits))
        left_bits, right_bits = right_bits, left_bits
    result: np.ndarray[Any, Any] = (left << right_bits) | right
    return result
