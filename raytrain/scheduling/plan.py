"""One scheduling cycle: go down the queue in order, and start, preempt for or reserve for each run.

What the queue leaves idle is then lent to the elastic runs.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from raytrain.scheduling.forecast import Forecast, Moment, Release, latest_release_of, release_of
from raytrain.scheduling.growth import Growth
from raytrain.scheduling.ledger import Ledger
from raytrain.scheduling.loans import Loans, is_drained
from raytrain.scheduling.ordering import Turn, fair_order
from raytrain.scheduling.preemption import Entitlements, choose_victims, grounds
from raytrain.scheduling.scaling import demand_for
from raytrain.scheduling.snapshot import Plan, Preemption, Running, Snapshot, Start, Wait, Waiting
from raytrain.scheduling.usage import rate_asked, rate_of
from raytrain.types.runs import Demand, Slot
from raytrain.utils.formatting import gibibytes, plural

MAX_SEARCHES = 16  # for victims, in one cycle: the runs behind those get theirs in a later one


def plan(snapshot: Snapshot, now: float) -> Plan:
    cycle = _Cycle(snapshot, now)
    cycle.move_runs_off_drained_places()
    for turn in fair_order(snapshot, now):
        cycle.consider(turn)
    cycle.resize_elastic_runs()
    return cycle.result()


@dataclass(frozen=True, eq=False)
class _Reservation:
    holder: str
    at: float
    for_gpus: bool
    left_over: Ledger  # what is free at that time, once the holder has started


class _Place(NamedTuple):
    slots: tuple[Slot, ...]
    outlasts: tuple[_Reservation, ...]  # it is still there when these start, in space that they leave
    borrowed_from: str | None


class _Blocked(Struct, frozen=True, gc=False):
    run: Waiting
    reason: str
    lacks_room: bool = True
    is_predictable: bool = True
    earliest: Moment = Moment(0.0)


@dataclass
class _DemandState:
    """What this cycle has learnt about one demand. Free space only shrinks, so a miss stays one."""

    impossible: str | None
    lacks: str | None = None
    no_room: bool = False
    no_room_beside: tuple[_Reservation, ...] | None = None
    nobody_is_leaving: bool = False
    hopeless: str | None = None  # the reason for all its other runs, once nothing can change for them


def _what_is_lacking(demand: Demand, free: Ledger) -> str:
    """Its device, unless that is free and the host's cores or memory hold it up."""
    each = "" if demand.workers == 1 else f" for each of {demand.workers} workers"
    cores = plural(demand.cpus, "core")
    memory = f"{gibibytes(demand.memory_bytes)} of memory"
    if free.find(demand):
        return str(demand)
    if demand.gpu and free.with_idle_cores().find(demand):
        return f"a core{each}: every one feeds a GPU's run"
    if free.find(replace(demand, memory_bytes=0)):
        return f"{memory}{each}"
    if demand.gpu and free.find(replace(demand, cpus=0)):
        return f"{cores}{each}"
    if demand.gpu and free.find(replace(demand, cpus=0, memory_bytes=0)):
        return f"{cores} and {memory}{each}"
    return str(demand)


class _Cycle:
    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self.snapshot = snapshot
        self.policy = snapshot.policy
        self.now = now
        self.empty = Ledger(snapshot.nodes)
        self.free = self.empty.copy()
        self.soon = self.empty.copy()  # free once the runs that are leaving have gone, if nothing is lent
        self.staying: dict[str, Running] = {}
        self.gpus_held: defaultdict[str, float] = defaultdict(float)  # without what is lent
        self.gpus_lent = Counter[str]()  # as the cycle began
        self.runs_held = Counter(run.user for run in snapshot.running)
        for run in snapshot.running:
            self.free.take(run.slots)
            if run.elastic:
                self.free.take(run.lent_slots)
                self.gpus_lent[run.user] += len(run.lent_slots)
            self.gpus_held[run.user] += sum(slot.share for slot in run.slots)
            if not run.stopping and run.seconds_left > self.policy.leaving_seconds:
                self.soon.take(run.slots)
                self.staying[run.id] = run
        self.loans = Loans(self.staying.values(), snapshot.nodes, self.soon)
        self.size_reasons: dict[str, str] = {}
        self.started: list[Release] = []  # by this cycle
        self.shares = Entitlements(snapshot)
        self.demands: dict[Demand, _DemandState] = {}
        self.reservations: dict[object, _Reservation] = {}
        self.fruitless: set[object] = set()
        self.searches_left = MAX_SEARCHES
        self.limited = {
            name for name, user in snapshot.users.items() if (user.max_gpus, user.max_running) != (None, None)
        }
        self.lenders = {run.borrowed_from for run in snapshot.running}
        self.reserved_gangs: set[str] = set()
        self.starts: list[Start] = []
        self.preemptions: list[Preemption] = []
        self.blocked: list[_Blocked] = []

    def move_runs_off_drained_places(self) -> None:
        drained: set[tuple[str, int | None]] = {
            (node.id, None) for node in self.snapshot.nodes if node.drained
        }
        drained |= {(n.id, d.index) for n in self.snapshot.nodes for d in n.devices if d.drained}
        if not drained:
            return
        for run in self.snapshot.running:
            can_move = run.is_preemptible and not run.stopping
            if can_move and any(is_drained(slot, drained) for slot in run.slots):
                if run.id in self.staying:
                    self.soon.give_back(run.slots)
                self._preempt(run, "moved, because the place where it ran is drained")
        self.loans.leave_drained(drained)

    def consider(self, turn: Turn) -> None:
        run = turn.run
        known = self.demands.get(run.demand) or self._new_demand(run.demand)
        if run.not_before > self.now:
            self.blocked.append(_Blocked(run, "waiting to try again after a fault", lacks_room=False))
        elif run.user in self.limited and (limit := self._limit_reached(run)):
            self.blocked.append(_Blocked(run, limit, lacks_room=False, is_predictable=False))
        elif known.impossible:
            self.blocked.append(_Blocked(run, known.impossible, is_predictable=False))
        elif known.hopeless:
            self.blocked.append(_Blocked(run, known.hopeless))
        elif run.user in self.limited and self._loans_fill_the_limit(run):
            self.blocked.append(self._make_room(turn, known) or self._wait_in_line(run, known))
        elif place := self._place_now(run, known):
            self._start(turn, place)
        else:
            self.blocked.append(self._make_room(turn, known) or self._wait_in_line(run, known))

    def _new_demand(self, demand: Demand) -> _DemandState:
        impossible = None
        if not self.empty.find(demand):
            lacks = _what_is_lacking(demand, self.empty)
            if not Ledger(self.snapshot.nodes, count_foreign=False).find(demand):
                impossible = f"needs {lacks}, and no node that is up and not drained has that"
            elif self.empty.find(replace(demand, memory_bytes=0)):
                impossible = f"needs {lacks}, which other programs hold"
            else:
                impossible = f"needs {gibibytes(demand.gpu_bytes)} of GPU memory, which other programs hold"
        known = self.demands[demand] = _DemandState(impossible)
        return known

    def _limit_reached(self, run: Waiting) -> str | None:
        user = self.snapshot.user(run.user)
        if user.max_running is not None and self.runs_held[run.user] >= user.max_running:
            return f"its owner's limit on runs at once is {user.max_running}"
        gpus = run.demand.gpus
        if gpus and user.max_gpus is not None and self.gpus_held[run.user] + gpus > user.max_gpus + 1e-6:
            return f"its owner's limit on GPUs at once is {user.max_gpus:g}"
        return None

    def _loans_fill_the_limit(self, run: Waiting) -> bool:
        """Its owner's runs must then give some GPUs back before it starts, even if others are free."""
        room = self._room_under_the_limit(run.user) - self.gpus_lent[run.user]
        return run.demand.gpus > max(0.0, room) + 1e-6

    def _room_under_the_limit(self, name: str) -> float:
        """For the GPUs that the user's runs borrow."""
        limit = self.snapshot.user(name).max_gpus
        return math.inf if limit is None else limit - self.gpus_held[name]

    def _in_the_way_of(self, run: Waiting) -> tuple[_Reservation, ...]:
        """The reservations that could want this run's space."""
        demand = run.demand
        uses_the_host = demand.cpus or demand.memory_bytes
        return tuple(r for r in self.reservations.values() if uses_the_host or r.for_gpus == (demand.gpu > 0))

    def _place_now(self, run: Waiting, known: _DemandState) -> _Place | None:
        if known.no_room:
            return None
        if known.no_room_beside is None and not self.free.find(run.demand):
            known.no_room = True
            return None
        strict = tuple(r for r in self._in_the_way_of(run) if not self._may_borrow(run, r))
        if strict and strict == known.no_room_beside:
            return None
        place = self._place(run, self.free)
        if not place:
            known.no_room_beside = strict
            known.no_room = not self.free.find(run.demand)
        return place

    def _may_borrow(self, run: Waiting, reservation: _Reservation) -> bool:
        """It ends in time, or there is so long to go that stopping it then beats idling."""
        needs = min(run.seconds, self.policy.lend_seconds) if run.is_preemptible else run.seconds
        return reservation.at - self.now >= needs

    def _place(self, run: Waiting, ledger: Ledger) -> _Place | None:
        reservations = self._in_the_way_of(run)
        left_over = [r.left_over for r in reservations]
        elsewhere = run.avoid and ledger.find(run.demand, [*left_over, ledger.without(run.avoid)])
        slots = elsewhere or ledger.find(run.demand, left_over)
        if slots:
            return _Place(slots, reservations, None)
        lenders = [r for r in reservations if self._may_borrow(run, r)]
        strict = tuple(r for r in reservations if r not in lenders)
        if lenders and (slots := ledger.find(run.demand, [r.left_over for r in strict])):
            return _Place(slots, strict, lenders[0].holder)
        return None

    def _hold(self, run: Waiting, place: _Place) -> None:
        left_over = (reservation.left_over for reservation in place.outlasts)
        for ledger in {self.soon, self.loans.beside, *left_over}:
            ledger.take(place.slots)
        self.runs_held[run.user] += 1
        self.gpus_held[run.user] += sum(slot.share for slot in place.slots)
        self.shares.held[run.user] += rate_asked(run.demand)

    def _start(self, turn: Turn, place: _Place) -> None:
        self.free.take(place.slots)
        self._hold(turn.run, place)
        self.started.append(
            Release(Moment(self.now + turn.run.seconds, turn.run.has_only_a_limit), place.slots)
        )
        self.starts.append(Start(turn.run.id, place.slots, place.borrowed_from, turn.is_overdue))

    def _preempt(self, victim: Running, reason: str) -> None:
        if self.staying.pop(victim.id, None):
            self.loans.note_leaving(victim)
        self.shares.held[victim.user] -= rate_of(victim.slots)
        self.preemptions.append(Preemption(victim.id, reason))

    def _make_room(self, turn: Turn, known: _DemandState) -> _Blocked | None:
        """Claim the space that is about to be free or is only lent, preempting for it where the run may."""
        run = turn.run
        place = None if known.nobody_is_leaving else self._place(run, self.soon)
        if not place:
            known.nobody_is_leaving = True
            if not self._preempt_for(turn):
                return None
            place = self._place(run, self.soon)
        if self.loans.by_run:
            self.loans.make_room(run.id, lambda ledger: self._place(run, ledger))
            place = self._place(run, self.loans.beside)
        assert place
        self._hold(run, place)
        # One entry guards every claim, because all of them are taken out of `soon`.
        self.reservations.setdefault(
            ("soon", run.demand.gpu > 0), _Reservation(run.id, self.now, run.demand.gpu > 0, self.soon)
        )
        if run.demand.workers * run.demand.cards > 1:
            self.reserved_gangs.add(run.id)
        reason = f"about to start: another run {self._how_it_is_freed(run, place)}"
        return _Blocked(run, reason, lacks_room=False)

    def _how_it_is_freed(self, waiting: Waiting, place: _Place) -> str:
        devices = {(slot.node, slot.device) for slot in place.slots}
        preempted = {preemption.run for preemption in self.preemptions}
        for run in self.snapshot.running:
            is_stopped_early = run.stopping or run.id in preempted
            if is_stopped_early and any((slot.node, slot.device) in devices for slot in run.slots):
                return "is making room"
            if run.elastic and any((slot.node, slot.device) in devices for slot in run.lent_slots):
                return "is giving back what it borrowed"
        return "is giving back what it borrowed" if self.gpus_lent[waiting.user] else "is about to end"

    def _preempt_for(self, turn: Turn) -> bool:
        run = turn.run
        search = run.id if run.id in self.lenders else (run.demand, run.priority, run.user)
        if not self.searches_left or search in self.fruitless:
            return False
        self.searches_left -= 1
        reasons = {
            victim.id: reason
            for victim in self.staying.values()
            if (reason := grounds(turn, victim, self.snapshot, self.shares, self.now))
        }
        candidates = [self.staying[victim] for victim in reasons]
        victims = choose_victims(candidates, self.soon, lambda: self._place(run, self.soon) is not None)
        for victim in victims:
            self._preempt(victim, reasons[victim.id])
        if victims:
            for known in self.demands.values():
                known.nobody_is_leaving = False
        else:
            self.fruitless.add(search)
        return bool(victims)

    def _wait_in_line(self, run: Waiting, known: _DemandState) -> _Blocked:
        pool = run.demand.gpu > 0, run.demand.gpu_type, run.demand.host
        known.lacks = known.lacks or _what_is_lacking(run.demand, self.free)
        if pool not in self.reservations:
            self.reservations[pool], expected = self._reserve(run)
            if run.demand.workers * run.demand.cards > 1:
                self.reserved_gangs.add(run.id)
            return _Blocked(run, f"next in line: waiting for {known.lacks}", earliest=expected)
        if known.no_room:
            reason = f"waiting for {known.lacks}"
            known.hopeless = None if self.searches_left else reason
            return _Blocked(run, reason)
        holder = self.reservations[pool].holder
        return _Blocked(run, f"waiting for {known.lacks}: what is free is reserved for run {holder}")

    def _reserve(self, run: Waiting) -> tuple[_Reservation, Moment]:
        """Returns a reservation, which goes by commands' limits, and when the room is expected."""
        latest, ledger = self._play_until_it_fits(run, latest_release_of)
        is_measured = any(other.measured_seconds_left is not None for other in self.staying.values())
        expected = self._play_until_it_fits(run, release_of)[0] if is_measured else latest
        return _Reservation(run.id, latest.at, run.demand.gpu > 0, ledger), expected

    def _play_until_it_fits(
        self, run: Waiting, release: Callable[[Running, float], Release]
    ) -> tuple[Moment, Ledger]:
        """Plays the running runs to their ends. Returns when this one fits, and what it leaves free then."""
        ledger = self.soon.copy()
        moment = Moment(self.now)
        releases = []
        for other in self.staying.values():
            gives_way = other.borrowed_from == run.id and other.is_preemptible
            releases.append(Release(moment, other.slots) if gives_way else release(other, self.now))
        slots = ledger.find(run.demand)
        for freed in sorted([*releases, *self.started], key=lambda each: each.moment.at):
            if slots:
                break
            ledger.give_back(freed.slots)
            moment = freed.moment
            slots = ledger.find(run.demand)
        ledger.take(slots or ())
        return moment, ledger

    def resize_elastic_runs(self) -> None:
        loans = self.loans
        if not loans.by_run:
            return
        for name in self.limited:
            loans.keep_within(name, self._room_under_the_limit(name))
        loans.drop_the_useless()
        # A GPU that is given back is held until its run has shrunk, and counts towards its owner's limit.
        returning = {name: self.gpus_lent[name] - loans.gpus_of(name) for name in self.limited}

        def headroom(name: str) -> float:
            if name not in self.limited:
                return math.inf
            return self._room_under_the_limit(name) - returning[name] - loans.gpus_of(name)

        left_over = [each.left_over for each in self.reservations.values() if each.left_over is not self.soon]
        ledgers = [self.free.copy(), loans.beside, *left_over]
        growth = Growth(self.snapshot, self.now, loans, ledgers, headroom)
        growth.lend()
        self.size_reasons = {run: growth.reason_for_its_size(loan) for run, loan in loans.by_run.items()}

    def result(self) -> Plan:
        forecasts: dict[tuple[bool, str | None], Forecast] = {}
        releases = [*(release_of(run, self.now) for run in self.snapshot.running), *self.started]
        unlent = self.free.copy()
        unlent.give_back(slot for run in self.snapshot.running for slot in run.lent_slots)
        waits = []
        for place, blocked in enumerate(self.blocked, start=1):
            run = blocked.run
            if not blocked.is_predictable:
                waits.append(Wait(run.id, place, blocked.reason, None))
                continue
            pool = (run.demand.gpu > 0, run.demand.gpu_type)
            if pool not in forecasts:
                forecasts[pool] = Forecast(unlent, releases, self.now)
            if blocked.lacks_room:
                forecasts[pool].wait_for_room(blocked.earliest)
            start = forecasts[pool].next_start(run)
            waits.append(Wait(run.id, place, blocked.reason, start.at, start.is_limit))
        taken = (slot for release in releases for slot in release.slots)
        unplaced = [blocked.run.demand for blocked in self.blocked if blocked.lacks_room]
        demand_now = demand_for(self.snapshot.nodes, taken, unplaced)
        return Plan(
            starts=self.starts,
            preemptions=self.preemptions,
            waits=waits,
            demand=demand_now,
            reserved=frozenset(self.reserved_gangs),
            resizes=self.loans.resizes(),
            size_reasons=self.size_reasons,
        )
