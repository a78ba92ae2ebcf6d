"""Expected start times: the queue played forward over pooled capacity."""

import heapq
from collections.abc import Iterable


class Forecast:
    """One pool, GPUs or cores. It ignores packing, later arrivals and preemption."""

    def __init__(self, free: float, ends: Iterable[tuple[float, float]], now: float) -> None:
        self._free, self._clock = free, now
        self._ends = sorted(ends)  # when each amount comes back

    def next_start(self, amount: float, seconds: float, earliest: float) -> float:
        while self._free < amount - 1e-6 and self._ends:
            ends_at, freed = heapq.heappop(self._ends)
            self._free += freed
            if ends_at > self._clock:
                self._clock = ends_at
        start = earliest if earliest > self._clock else self._clock
        self._free -= amount
        heapq.heappush(self._ends, (start + seconds, amount))
        return start
