"""The service's side of a command or a lease: admitting it, answering its keeper, and recording its end."""

import signal
import socket
import time
from collections.abc import Sequence
from pathlib import Path

from raytrain.control.accounts.quotas import Quotas
from raytrain.control.assignments import Ending
from raytrain.control.kinds.command import CommandSpec, command_of, not_a_node, require_trust, size_of
from raytrain.control.runs import dependencies
from raytrain.control.runs.admission import Admission
from raytrain.control.runs.endings import record_ending
from raytrain.errors import BadInput, ServiceUnreachable
from raytrain.home import Home
from raytrain.store import Store
from raytrain.store.attempts import OpenAttempt
from raytrain.store.runs import RequestKey
from raytrain.types.commands import Exit, Grant, Keeper, KeeperOrders, StatusReport, Turns, WaitingKeepers
from raytrain.types.lifecycle import State, WrongState
from raytrain.types.runs import KEPT, LEASE, Outcome
from raytrain.types.users import Caller
from raytrain.utils import formatting as fmt
from raytrain.utils.processes import is_this_boot


class CommandActions:
    def __init__(self, home: Home, store: Store) -> None:
        self._home, self._store = home, store

    def submit(
        self,
        kind: str,
        spec: CommandSpec,
        keeper: Keeper | None,
        after: Sequence[str],
        owner: str,
        caller: Caller,
        request_key: str | None = None,
    ) -> str:
        store, quotas = self._store, Quotas(self._home, self._store, owner)
        request = RequestKey.of(f"{owner}/{request_key}", spec.model_dump()) if request_key else None
        self._check_place(kind, spec, keeper, caller)
        if keeper:  # Ray knows a machine that was renamed by its old name, until it starts again there.
            spec.host = store.keepers.node_names().get(keeper.space, spec.host)
        if (view := store.cluster.view()) is None:
            raise ServiceUnreachable("the service has not seen its cluster yet; try again in a moment")
        spec.time = spec.time or min(store.cluster.settings().default_time_seconds, quotas.max_seconds)
        quotas.check_time(spec.time)
        size, admission = size_of(spec, view), Admission(self._home, store, owner, caller)
        admission.measure()
        with store.transaction():
            if earlier := store.runs.made_by(request):
                return earlier
            admission.check_new([size], [spec.priority])
            earlier_runs = dependencies.resolve(store, after, caller)
            run_id = store.runs.create(size.spec, size, owner, request, kind)
            store.keepers.appoint(run_id, keeper)
            dependencies.line_up(store, run_id, earlier_runs)
        return run_id

    def _check_place(self, kind: str, spec: CommandSpec, keeper: Keeper | None, caller: Caller) -> None:
        if (keeper is None) != (spec.host is None):
            raise BadInput("a command that names its host comes with its keeper, and no other does")
        if kind == LEASE and (spec.snapshot or spec.preemptible):
            raise BadInput("a lease is on its submitter's machine, and is never preempted")
        if keeper and spec.host == socket.gethostname() and not is_this_boot(keeper.space):
            raise not_a_node(f"this {spec.host}, which only has the name of the service's machine,")
        require_trust(self._store, spec, caller)
        if spec.snapshot:
            own = [self._home.bundles / name for name in self._store.uploads.bundle_ids(caller.name or "")]
            if (path := Path(spec.snapshot)).parent not in own or not path.is_file():
                raise BadInput("its snapshot is none of your uploads")

    def extend(self, run_id: str, seconds: float, caller: Caller) -> None:
        store = self._store
        with store.transaction():
            run = store.views.get(run_id)
            if run.kind not in KEPT:
                raise BadInput(f"run {run_id} is neither a command nor a lease, so it has no time to extend")
            if run.state.is_final:
                raise WrongState(f"run {run_id} is over ({run.state}), so it cannot be extended")
            total = (command_of(store, run_id).time or 0) + seconds
            if not caller.is_admin:
                Quotas(self._home, store, run.owner).check_time(total)
                self._check_no_reservation_is_delayed(run_id)
            store.keepers.set_time(run_id, total)
            store.history.add_event(run_id, "time", f"extended to {fmt.duration(total)}")

    def _check_no_reservation_is_delayed(self, run_id: str) -> None:
        for lender in filter(None, (each.borrowed_from for each in self._store.attempts.open(run_id))):
            if self._store.runs.exists(lender) and self._store.runs.state(lender) is State.QUEUED:
                raise WrongState(
                    f"run {run_id} went ahead of run {lender} because it would end in time, "
                    "so only an admin can extend it while that one waits"
                )

    def hear(self, run_id: str, news: StatusReport) -> KeeperOrders:
        store = self._store
        if any((step := record.get("step")) is None or not 0 <= step < 2**53 for record in news.records):
            raise BadInput("each record needs a step")
        if news.attempt:
            with store.transaction(durable=news.number == 1 or news.exit is not None):
                if not (attempt := self._held(run_id, news.keeper)) or attempt.id.number != news.attempt:
                    return KeeperOrders(must_end=True)
                if news.number > attempt.last_report:
                    self._take(attempt, news)
                if news.exit:
                    self._end(attempt, news.exit)
                    return KeeperOrders()
        return self.orders(run_id, news.keeper)

    def turns(self, waiting: WaitingKeepers, caller: Caller) -> Turns:
        standings = self._store.keepers.standings([run_id for run_id, _ in waiting.keepers])
        turns = Turns()
        for run_id, keeper_id in waiting.keepers:
            standing = standings.get(run_id)
            if not standing or not caller.owns(standing.owner):
                turns.unknown.append(keeper_id)
            elif keeper_id == standing.holder:
                turns.due.append(keeper_id)
            elif keeper_id != standing.keeper:
                turns.over.append(keeper_id)
        return turns

    def _held(self, run_id: str, keeper: Keeper) -> OpenAttempt | None:
        """After a retry, an old keeper may still be ending its command while the new one waits."""
        for attempt in self._store.attempts.open(run_id):
            if attempt.holding and attempt.holding.keeper in (keeper, None):
                return attempt
        return None

    def _take(self, attempt: OpenAttempt, news: StatusReport) -> None:
        store = self._store
        store.keepers.take(attempt, news)
        store.attempts.set_warning(attempt.id, news.warning)
        if peak := max(news.use.gpu_bytes, default=0) or news.use.host_bytes:
            store.runs.note_peak(attempt.id.run, peak)
        if attempt.is_current and not attempt.has_begun:
            store.attempts.set_doing(attempt.id, None)

    def orders(self, run_id: str, keeper: Keeper) -> KeeperOrders:
        store = self._store
        with store.snapshot():
            if not (attempt := self._held(run_id, keeper)):
                return KeeperOrders(
                    is_over=store.keepers.of(run_id) != keeper or store.runs.state(run_id).is_final
                )
            assert attempt.holding
            settings, is_lease = store.cluster.settings(), store.runs.kind(run_id) == LEASE
            grant = Grant(
                attempt=attempt.id.number,
                devices=attempt.holding.devices,
                gpu_bytes=[slot.gpu_bytes for slot in attempt.slots if slot.device is not None],
                cpus=attempt.slots[0].cpus,
                memory_bytes=attempt.slots[0].memory_bytes,
                seconds=store.runs.size(run_id).max_seconds or 0,
                grace_seconds=settings.grace_seconds,
                idle_seconds=settings.idle_lease_seconds if is_lease and attempt.holding.devices else 0,
            )
            return KeeperOrders(grant, must_end=attempt.is_yielding or not attempt.is_current)

    def _end(self, attempt: OpenAttempt, ending: Exit) -> None:
        store, run_id = self._store, attempt.id.run
        at = min(max(ending.at, attempt.started_at), time.time())
        outcome = _outcome(ending, store.runs.kind(run_id) == LEASE, store.runs.size(run_id).max_seconds)
        never_started = ending.code is None and not attempt.has_begun
        if outcome.outcome is Outcome.YIELDED and not (
            store.runs.size(run_id).is_preemptible or never_started
        ):
            outcome = Ending(Outcome.FAILED, f"it was ended, because {attempt.yield_reason}")
        if ending.code is not None:
            store.history.add_event(run_id, "ended", f"with exit code {ending.code}")
        record_ending(store, attempt.id, outcome, at)
        store.keepers.note_exit(attempt.id, ending, at)


def _outcome(ending: Exit, is_lease: bool, limit: float | None) -> Ending:
    if ending.ended_by == "service":
        return Ending(Outcome.YIELDED)
    if ending.ended_by:
        why = (
            f"it reached its time limit of {fmt.duration(limit)}"
            if ending.ended_by == "time"
            else ending.cause
        )
        return Ending(Outcome.STOPPED if is_lease else Outcome.FAILED, why)
    if ending.code == 0:
        return Ending(Outcome.FINISHED)
    if ending.code is None:
        return Ending(Outcome.FAILED, ending.cause)
    names = [each.name for each in signal.Signals if each + 128 == ending.code]
    code = f"exit code {ending.code}" + (f" ({names[0]})" if names else "")
    return Ending(Outcome.FAILED, f"{code}: {ending.cause}" if ending.cause else code)
