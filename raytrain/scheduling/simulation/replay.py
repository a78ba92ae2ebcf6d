"""The simulated cluster: time jumps from event to event, and a policy decides at each."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from msgspec import structs

from raytrain.scheduling.estimates import START_SECONDS
from raytrain.scheduling.ledger import Ledger
from raytrain.scheduling.simulation.workload import SimulatedRun
from raytrain.scheduling.snapshot import Node, Plan, Running, Snapshot, Start, UserShare, Waiting
from raytrain.scheduling.usage import accrued, decayed, rate_of

Decide = Callable[[Snapshot, float], Plan]
TICK_SECONDS = 60.0  # the longest between two decisions while something waits


@dataclass(frozen=True)
class Assumptions:
    packing: bool = True  # without it, every worker takes a whole GPU
    sharing_slowdown: float = 1.25  # of any run on a part of a GPU, whether or not it has neighbours
    checkpoint_seconds: float = 10.0  # from being preempted to letting go


@dataclass
class ReplayResult:
    waits: dict[str, float] = field(
        default_factory=dict
    )  # each run's time in the queue, after preemption too
    preemptions: int = 0
    makespan: float = 0.0
    contended_seconds: float = 0.0  # while something waited
    contended_gpu_seconds: float = 0.0
    # Each user's GPU time, up to the moment at which the first of them has nothing left to start.
    contested_use: dict[str, float] = field(default_factory=dict)


def first_come_first_served(snapshot: Snapshot, now: float) -> Plan:
    free, starts = Ledger(snapshot.nodes), []
    for running in snapshot.running:
        free.take(running.slots)
    for run in sorted(snapshot.waiting, key=lambda run: run.queued_at):
        if not (slots := free.find(run.demand)):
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
    finishes_at: float
    leaves_at: float
    left_when_stopped: float = 0.0


class _Cluster:
    def __init__(self, runs: Sequence[SimulatedRun], nodes: Sequence[Node], assume: Assumptions) -> None:
        self._nodes, self._assume = nodes, assume
        self.arriving, self.now = deque(runs), 0.0
        self.waiting: dict[str, Waiting] = {}
        self.running: dict[str, _Active] = {}
        self.outcome = ReplayResult(waits={run.id: 0.0 for run in runs})
        self._seconds_left: dict[str, float] = {}
        self._queued_since: dict[str, float] = {}
        self._users = {run.user: UserShare() for run in runs}
        self._use = dict.fromkeys(self._users, 0.0)
        self._unstarted = Counter(run.user for run in runs)
        self._reserved: frozenset[str] = frozenset()

    def pass_time(self) -> None:
        events = [active.leaves_at for active in self.running.values()]
        events += [self.arriving[0].arrives_at] if self.arriving else []
        events += [self.now + TICK_SECONDS] if self.waiting else []
        self._account(min(events) - self.now)
        self.now = self.outcome.makespan = min(events)
        for active in [each for each in self.running.values() if each.leaves_at <= self.now]:
            del self.running[active.run.id]
            if active.left_when_stopped:
                self._enqueue(replace(active.run, seconds=active.left_when_stopped), active.left_when_stopped)
        while self.arriving and self.arriving[0].arrives_at <= self.now:
            self._admit(self.arriving.popleft())

    def _account(self, seconds: float) -> None:
        rates = dict.fromkeys(self._users, 0.0)
        for active in self.running.values():
            rates[active.run.user] += rate_of(active.seen.slots)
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
        self.waiting[run.id], self._seconds_left[run.id], self._queued_since[run.id] = run, seconds, self.now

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
            active.left_when_stopped = min(active.finishes_at - self.now, self._seconds_left[preemption.run])
            active.leaves_at = self.now + self._assume.checkpoint_seconds
            self._unstarted[active.run.user] += 1
            self.outcome.preemptions += 1
        for start in plan.starts:
            self._start(start)
        if not self.outcome.contested_use and not all(self._unstarted.values()):
            self.outcome.contested_use = dict(self._use)

    def _start(self, start: Start) -> None:
        run = self.waiting.pop(start.run)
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
        )
        self.running[run.id] = _Active(seen, run, ends, ends)
        self.outcome.waits[run.id] += self.now - self._queued_since[run.id]
        self._unstarted[run.user] -= 1
        if start.was_overdue:
            self._users[run.user] = replace(self._users[run.user], last_overdue_start=self.now)
