"""Expected start times: the queue played forward over pooled capacity."""

import heapq
from collections.abc import Iterable

from raytrain.scheduling.ledger import Ledger
from raytrain.types.runs import Demand, Slot


class Forecast:
    """For the runs that want one kind of device, in order. It ignores packing, backfill and preemption."""

    def __init__(self, free: Ledger, holding: Iterable[tuple[float, tuple[Slot, ...]]], now: float) -> None:
        self._gpus, self._cpus, self._memory = free.free_gpus, free.free_cpus, free.free_memory
        # When each amount comes back.
        self._ends = sorted(
            (at, sum(s.share for s in slots), sum(s.cpus for s in slots), sum(s.memory_bytes for s in slots))
            for at, slots in holding
        )
        self._clock, self._first_end = now, self._ends[0][0] if self._ends else now

    def wait_for_room(self, until: float) -> None:
        """The next run does not fit now, even if the sums allow it. No run behind it starts sooner."""
        self._clock = max(self._clock, self._first_end, until)

    def next_start(self, demand: Demand, seconds: float, not_before: float) -> float:
        gpus, cpus = demand.gpus, demand.workers * demand.cpus
        memory = demand.workers * demand.memory_bytes
        while self._ends and (self._gpus < gpus - 1e-6 or self._cpus < cpus or self._memory < memory):
            ends_at, freed_gpus, freed_cpus, freed_memory = heapq.heappop(self._ends)
            self._gpus += freed_gpus
            self._cpus += freed_cpus
            self._memory += freed_memory
            if ends_at > self._clock:
                self._clock = ends_at
        start = not_before if not_before > self._clock else self._clock
        self._gpus -= gpus
        self._cpus -= cpus
        self._memory -= memory
        heapq.heappush(self._ends, (start + seconds, gpus, cpus, memory))
        return start
