"""Expected start times: the queue played forward over pooled capacity."""

import heapq
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from raytrain.scheduling.ledger import Ledger
from raytrain.scheduling.snapshot import Running, Waiting
from raytrain.types.runs import Slot


# A cycle makes one for each waiting run, and a Struct is quicker to make than a NamedTuple.
class Moment(Struct, frozen=True, gc=False):
    at: float
    is_limit: bool = False  # It goes by a time limit, so it may come sooner.


class Release(NamedTuple):
    """When a run is expected to give its slots back."""

    moment: Moment
    slots: tuple[Slot, ...]


def latest_release_of(run: Running, now: float) -> Release:
    return Release(Moment(now + run.seconds_left, run.has_only_a_limit), run.slots)


def release_of(run: Running, now: float) -> Release:
    if run.measured_seconds_left is None:
        return latest_release_of(run, now)
    return Release(Moment(now + min(run.seconds_left, run.measured_seconds_left)), run.slots)


class Forecast:
    """For the runs that want one kind of device, in order. It ignores packing, backfill and preemption."""

    def __init__(self, free: Ledger, releases: Iterable[Release], now: float) -> None:
        self._gpus = free.free_gpus
        self._cpus = free.free_cpus
        self._memory = free.free_memory
        # When each amount comes back. The queue may be long, so these are plain tuples, which sort quickest.
        self._ends = sorted(
            (
                moment.at,
                moment.is_limit,
                sum(slot.share for slot in slots),
                sum(slot.cpus for slot in slots),
                sum(slot.memory_bytes for slot in slots),
            )
            for moment, slots in releases
        )
        self._clock = Moment(now)
        self._first_end = Moment(*self._ends[0][:2]) if self._ends else self._clock

    def wait_for_room(self, until: Moment) -> None:
        """The next run does not fit now, even if the sums allow it. No run behind it starts sooner."""
        if self._first_end.at > self._clock.at:
            self._clock = self._first_end
        if until.at > self._clock.at:
            self._clock = until

    def next_start(self, run: Waiting) -> Moment:
        demand = run.demand
        gpus = demand.gpus
        cpus = demand.workers * demand.cpus
        memory = demand.workers * demand.memory_bytes
        while self._ends and (self._gpus < gpus - 1e-6 or self._cpus < cpus or self._memory < memory):
            ends_at, is_limit, freed_gpus, freed_cpus, freed_memory = heapq.heappop(self._ends)
            self._gpus += freed_gpus
            self._cpus += freed_cpus
            self._memory += freed_memory
            if ends_at > self._clock.at:
                self._clock = Moment(ends_at, is_limit)
        start = Moment(run.not_before) if run.not_before > self._clock.at else self._clock
        self._gpus -= gpus
        self._cpus -= cpus
        self._memory -= memory
        is_limit = start.is_limit or run.has_only_a_limit
        heapq.heappush(self._ends, (start.at + run.seconds, is_limit, gpus, cpus, memory))
        return start
