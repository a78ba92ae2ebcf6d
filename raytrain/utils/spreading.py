"""An order in which any number of first items are spread evenly over all of them."""

from typing import Any

import numpy as np

_GOLDEN_FRACTION = np.uint64(0x9E3779B97F4A7C15)  # of 2**64


def spread_order(count: int) -> np.ndarray[Any, np.dtype[np.intp]]:
    """Multiples of the golden ratio fall into no rhythm, as a stride would with files of equal length."""
    return np.argsort(np.arange(count, dtype=np.uint64) * _GOLDEN_FRACTION)
