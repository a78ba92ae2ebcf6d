"""The simulated cluster: time jumps from event to event, and a policy decides at each."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import structs

from raytrain.scheduling.estimates import START_SECONDS
from raytrain.scheduling.ledger import Ledger
from raytrain.scheduling.simulation.workload import SimulatedRun
from raytrain.scheduling.snapshot import (
    Elastic,
    Node,
    Plan,
    Resize,
    Running,
    Snapshot,
    Start,
    UserShare,
    Waiting,
)
from raytrain.scheduling.speedups import place_of, useful_sizes
from raytrain.scheduling.usage import accrued, decayed, rate_of
from raytrain.types.runs import Place, Slot

Decide = Callable[[Snapshot, float], Plan]
TICK_SECONDS = 60.0  # the longest between two decisions while something waits or settles
SETTLING_SECONDS = 150.0  # After this time at one size, only another event can make a run grow.
BATCH_SIZE = 840  # Any number of workers up to 8 shares it evenly.
STEP_SECONDS = 1.0  # at a run's least size


@dataclass(frozen=True)
class Assumptions:
    packing: bool = True  # without it, every worker takes a whole GPU
    sharing_slowdown: float = 1.25  # of any run on a part of a GPU, whether or not it has neighbours
    checkpoint_seconds: float = 10.0  # from being preempted or resized to letting go
    efficiency: float = 0.9  # Any gang has this share of the speed that its workers have alone.
    serial_share: float = 0.0  # of a step, which more workers do not shorten, as in Amdahl's law
    gang_start_seconds: float = 30.0  # in which new ranks start, while the old ones train
    measuring_seconds: float = 30.0  # until the speed at a new size is known

    def speed(self, workers: int) -> float:
        """In workers."""
        if workers == 1:
            return 1.0
        return self.efficiency / (self.serial_share + (1 - self.serial_share) / workers)


@dataclass
class ReplayResult:
    # Each run's time in the queue, after preemption too.
    waits: dict[str, float] = field(default_factory=dict)
    ended_at: dict[str, float] = field(default_factory=dict)
    resizes: Counter[str] = field(default_factory=Counter)
    preemptions: int = 0
    makespan: float = 0.0
    contended_seconds: float = 0.0  # while something waited
    contended_gpu_seconds: float = 0.0
    # Each user's GPU time, up to the moment at which the first of them has nothing left to start.
    contested_use: dict[str, float] = field(default_factory=dict)


def first_come_first_served(snapshot: Snapshot, now: float) -> Plan:
    free = Ledger(snapshot.nodes)
    starts = []
    for running in snapshot.running:
        free.take(running.slots)
    for run in sorted(snapshot.waiting, key=lambda run: run.queued_at):
        slots = free.find(run.demand)
        if not slots:
            break
        free.take(slots)
        starts.append(Start(run.id, slots))
    return Plan(starts, [], [], [], frozenset())


def replay(
    runs: Sequence[SimulatedRun], nodes: Sequence[Node], decide: Decide, assume: Assumptions | None = None
) -> ReplayResult:
    """`runs` are in the order of their arrival."""
    cluster = _Cluster(runs, nodes, assume or Assumptions())
    while cluster.arriving or cluster.waiting or cluster.running:
        cluster.pass_time()
        cluster.carry_out(decide(cluster.snapshot(), cluster.now))
    return cluster.outcome


@dataclass
class _Active:
    seen: Running
    run: Waiting
    trains_from: float
    finishes_at: float
    leaves_at: float  # At that time it ends, queues again, or takes its next size.
    left_when_stopped: float = 0.0  # in seconds at its least size
    pace: float = 1.0  # Its speed over that at its least size.
    grows_at: float = math.inf  # when its new ranks are ready

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (*self.seen.slots, *(self.seen.elastic.borrowed if self.seen.elastic else ()))

    def stop(self, now: float, checkpoint_seconds: float) -> None:
        """A run that is already writing its checkpoint goes on with that."""
        self.grows_at = math.inf
        if not self.left_when_stopped:
            self.left_when_stopped = (self.finishes_at - max(now, self.trains_from)) * self.pace
            self.leaves_at = now + checkpoint_seconds

    def change(self, **changes: Any) -> None:
        assert self.seen.elastic
        self.seen = replace(self.seen, elastic=replace(self.seen.elastic, **changes))


class _Cluster:
    def __init__(self, runs: Sequence[SimulatedRun], nodes: Sequence[Node], assume: Assumptions) -> None:
        self._nodes = nodes
        self._assume = assume
        self.arriving = deque(runs)
        self.now = 0.0
        self.waiting: dict[str, Waiting] = {}
        self.running: dict[str, _Active] = {}
        self.outcome = ReplayResult(waits={run.id: 0.0 for run in runs})
        self._seconds_left: dict[str, float] = {}
        self._queued_since: dict[str, float] = {}
        self._users = {run.user: UserShare() for run in runs}
        self._use = dict.fromkeys(self._users, 0.0)
        self._unstarted = Counter(run.user for run in runs)
        self._reserved: frozenset[str] = frozenset()
        self._most_workers = {run.id: run.most_workers for run in runs}
        # Each run has a shape of its own, so it learns nothing from the speeds of others.
        self._step_seconds = defaultdict[str, dict[Place, dict[int, float]]](dict)

    def pass_time(self) -> None:
        events = [min(active.leaves_at, active.grows_at) for active in self.running.values()]
        elastic = [(each, each.seen.elastic) for each in self.running.values() if each.seen.elastic]
        unmeasured = [active for active, state in elastic if not state.is_measured]
        is_settling = any(self.now < state.sized_at + SETTLING_SECONDS for _, state in elastic)
        events += [each.trains_from + self._assume.measuring_seconds for each in unmeasured]
        events += [self.arriving[0].arrives_at] if self.arriving else []
        events += [self.now + TICK_SECONDS] if self.waiting or is_settling else []
        self._account(min(events) - self.now)
        self.now = self.outcome.makespan = min(events)
        for active in unmeasured:
            if self.now >= active.trains_from + self._assume.measuring_seconds:
                self._measure(active)
        for active in list(self.running.values()):
            if active.leaves_at <= self.now:
                self._leave(active)
            elif active.grows_at <= self.now:
                active.stop(self.now, self._assume.checkpoint_seconds)
        while self.arriving and self.arriving[0].arrives_at <= self.now:
            self._admit(self.arriving.popleft())

    def _measure(self, active: _Active) -> None:
        place = place_of(active.slots, {node.id: node for node in self._nodes})
        assert place
        measured = self._step_seconds[active.run.id]
        measured[place] = measured.get(place, {}) | {len(active.slots): STEP_SECONDS / active.pace}
        active.change(step_seconds=dict(measured), is_measured=True)

    def _leave(self, active: _Active) -> None:
        run = active.run
        elastic = active.seen.elastic
        if active.left_when_stopped and elastic and elastic.next_borrowed is not None:
            self._take_next_size(active, elastic, elastic.next_borrowed)
            return
        del self.running[run.id]
        if active.left_when_stopped:
            self._enqueue(replace(run, seconds=active.left_when_stopped), active.left_when_stopped)
        else:
            self.outcome.ended_at[run.id] = self.now

    def _take_next_size(self, active: _Active, elastic: Elastic, borrowed: tuple[Slot, ...]) -> None:
        has_shrunk = len(borrowed) <= len(elastic.borrowed)
        active.change(
            borrowed=borrowed, next_borrowed=None, sized_at=self.now, has_shrunk=has_shrunk, is_measured=False
        )
        active.pace = self._assume.speed(len(active.slots)) / self._assume.speed(len(active.seen.slots))
        active.trains_from = self.now + START_SECONDS
        active.finishes_at = active.trains_from + active.left_when_stopped / active.pace
        active.leaves_at = active.finishes_at
        active.left_when_stopped = 0.0
        self.outcome.resizes[active.run.id] += 1

    def _account(self, seconds: float) -> None:
        rates = dict.fromkeys(self._users, 0.0)
        for active in self.running.values():
            rates[active.run.user] += rate_of(active.slots)
        for name, user in self._users.items():
            self._users[name] = replace(
                user, usage=decayed(user.usage, seconds) + accrued(rates[name], seconds)
            )
            self._use[name] += rates[name] * seconds
        if self.waiting:
            self.outcome.contended_seconds += seconds
            self.outcome.contended_gpu_seconds += seconds * sum(rates.values())

    def _admit(self, run: SimulatedRun) -> None:
        demand = (
            run.demand if self._assume.packing or not run.demand.gpu else structs.replace(run.demand, gpu=1.0)
        )
        seconds = run.seconds * (self._assume.sharing_slowdown if 0 < demand.gpu < 1 else 1)
        self._enqueue(
            Waiting(run.id, run.user, demand, seconds * run.estimate_error, self.now, run.priority), seconds
        )

    def _enqueue(self, run: Waiting, seconds: float) -> None:
        self.waiting[run.id] = run
        self._seconds_left[run.id] = seconds
        self._queued_since[run.id] = self.now

    def snapshot(self) -> Snapshot:
        running = [
            replace(each.seen, seconds_left=each.finishes_at - self.now) for each in self.running.values()
        ]
        return Snapshot(self._nodes, list(self.waiting.values()), running, dict(self._users), self._reserved)

    def carry_out(self, plan: Plan) -> None:
        self._reserved = plan.reserved
        for preemption in plan.preemptions:
            active = self.running[preemption.run]
            active.seen = replace(active.seen, stopping=True)
            if active.seen.elastic:
                active.change(next_borrowed=None)
            active.stop(self.now, self._assume.checkpoint_seconds)
            self._unstarted[active.run.user] += 1
            self.outcome.preemptions += 1
        for resize in plan.resizes:
            self._resize(resize)
        for start in plan.starts:
            self._start(start)
        if not self.outcome.contested_use and not all(self._unstarted.values()):
            self.outcome.contested_use = dict(self._use)

    def _resize(self, resize: Resize) -> None:
        active = self.running[resize.run]
        borrowed = resize.slots[len(active.seen.slots) :]
        if resize.slots == active.slots and not active.left_when_stopped:
            active.change(next_borrowed=None)
            active.grows_at = math.inf
            return
        active.change(next_borrowed=borrowed)
        if set(resize.slots) <= set(active.slots):
            active.stop(self.now, self._assume.checkpoint_seconds)
        elif not active.left_when_stopped:
            active.grows_at = self.now + self._assume.gang_start_seconds

    def _start(self, start: Start) -> None:
        run = self.waiting.pop(start.run)
        sizes = useful_sizes(run.demand.workers, self._most_workers[run.id], BATCH_SIZE)
        elastic = None
        if len(sizes) > 1 and run.demand.gpu == 1:
            elastic = Elastic(run.demand, sizes, BATCH_SIZE, sized_at=self.now)
        ends = self.now + START_SECONDS + self._seconds_left[run.id]
        seen = Running(
            id=run.id,
            user=run.user,
            slots=start.slots,
            started_at=self.now,
            seconds_left=0.0,
            priority=run.priority,
            borrowed_from=start.borrowed_from,
            was_overdue=start.was_overdue,
            elastic=elastic,
        )
        self.running[run.id] = _Active(seen, run, self.now + START_SECONDS, ends, ends)
        self.outcome.waits[run.id] += self.now - self._queued_since[run.id]
        self._unstarted[run.user] -= 1
        if start.was_overdue:
            self._users[run.user] = replace(self._users[run.user], last_overdue_start=self.now)
