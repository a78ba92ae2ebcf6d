"""How long a step takes, from the speeds that earlier runs were measured at."""

import math
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from raytrain.types.runs import Demand

# Used only until a run of the kind has been measured.
ASSUMED_CORE_FLOPS = 3e10
ASSUMED_GPU_FLOPS = 5e13
ASSUMED_MIN_STEP_SECONDS = 0.01
START_SECONDS = 2.0


class Work(NamedTuple):
    """One step's arithmetic for each GPU, or for each core."""

    on_gpu: bool
    flops: float

    @classmethod
    def of(cls, flops_per_step: float, demand: Demand) -> "Work":
        return cls(
            demand.gpu > 0, flops_per_step / demand.workers / (1 if demand.gpu else max(1, demand.cpus))
        )

    @property
    def assumed_seconds(self) -> float:
        return ASSUMED_MIN_STEP_SECONDS + self.flops / (
            ASSUMED_GPU_FLOPS if self.on_gpu else ASSUMED_CORE_FLOPS
        )


class Speeds:
    """`measured` pairs work with the seconds that it took, oldest first."""

    def __init__(self, measured: Iterable[tuple[Work, float]]) -> None:
        self._measured = {work: seconds for work, seconds in measured if work.flops}
        self.step_seconds = cache(self._step_seconds)

    def measured_like(self, work: Work) -> list[Work]:
        return [other for other in self._measured if other.on_gpu == work.on_gpu]

    def _step_seconds(self, work: Work) -> float:
        if not work.flops or not (alike := self.measured_like(work)):
            return work.assumed_seconds
        nearest = min(alike, key=lambda other: abs(math.log(other.flops / work.flops)))
        return self._measured[nearest] * work.assumed_seconds / nearest.assumed_seconds
