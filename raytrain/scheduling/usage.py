"""What a user has had of the cluster. Old use counts for less and less."""

import math
from collections.abc import Iterable

from raytrain.types.runs import Demand, Slot

HALF_LIFE_SECONDS = 24 * 3600.0
CORES_PER_GPU = 16  # so that runs on the CPU are shared fairly too
_MEAN_LIFE = HALF_LIFE_SECONDS / math.log(2)


def rate_of(slots: Iterable[Slot]) -> float:
    """GPU-seconds charged for each second."""
    return sum(slot.share or slot.cpus / CORES_PER_GPU for slot in slots)


def rate_asked(demand: Demand) -> float:
    return demand.gpus or demand.workers * demand.cpus / CORES_PER_GPU


def decayed(usage: float, seconds: float) -> float:
    return usage * math.exp(-max(0.0, seconds) / _MEAN_LIFE)


def accrued(rate: float, seconds: float) -> float:
    """The usage at the end of a stretch of use; its early part has decayed already."""
    return -rate * _MEAN_LIFE * math.expm1(-max(0.0, seconds) / _MEAN_LIFE)
