"""The service's side of a command or a lease: admitting it, answering its keeper, and recording its end."""

import signal
import socket
import time
from collections.abc import Sequence
from pathlib import Path

from raytrain.control.accounts.quotas import Quotas, bundle_folders
from raytrain.control.assignments import Ending
from raytrain.control.fitting.resources import known_cluster
from raytrain.control.kinds.command import CommandSpec, command_of, not_a_node, require_trust, size_of
from raytrain.control.runs import dependencies
from raytrain.control.runs.admission import Admission
from raytrain.control.runs.endings import record_ending
from raytrain.errors import BadInput
from raytrain.home import Home
from raytrain.store import Store
from raytrain.store.attempts import OpenAttempt
from raytrain.store.runs import JobSize, RequestKey
from raytrain.types.commands import (
    CodeRecord,
    Exit,
    Grant,
    Keeper,
    KeeperOrders,
    StatusReport,
    Turns,
    WaitingKeepers,
)
from raytrain.types.lifecycle import State, WrongState
from raytrain.types.provenance import Environment
from raytrain.types.runs import KEPT, LEASE, Outcome
from raytrain.types.users import Caller
from raytrain.utils import formatting as fmt
from raytrain.utils.processes import is_this_boot

_MAIN_LIBRARIES = (
    *("python", "torch", "transformers", "tokenizers", "numpy", "datasets", "accelerate", "peft", "trl"),
    *("deepspeed", "lightning", "jax", "tensorflow"),
)


class CommandActions:
    def __init__(self, home: Home, store: Store) -> None:
        self._home = home
        self._store = store

    # What users ask for

    def submit(
        self,
        kind: str,
        spec: CommandSpec,
        keeper: Keeper | None,
        after: Sequence[str],
        owner: str,
        caller: Caller,
        request_key: str | None = None,
        code: CodeRecord | None = None,
        at: float | None = None,
    ) -> str:
        store = self._store
        request = RequestKey.of(f"{owner}/{request_key}", spec.model_dump()) if request_key else None
        size = self.checked_size(kind, spec, keeper, owner, caller)
        admission = Admission.measured(self._home, store, owner, caller)

        with store.transaction():
            existing = store.runs.made_by(request)
            if existing:
                return existing
            admission.check_new([size], [spec.priority])
            earlier_runs = dependencies.resolve(store, after, caller)
            run_id = store.runs.create(size.spec, size, owner, request, kind)
            store.runs.set_start_time([run_id], at)
            self.line_up(run_id, keeper, code, earlier_runs)
        return run_id

    def checked_size(
        self, kind: str, spec: CommandSpec, keeper: Keeper | None, owner: str, caller: Caller
    ) -> JobSize:
        """Refuses a command that may not or cannot run, and gives its spec the default time."""
        store = self._store
        quotas = Quotas(self._home, store, owner)
        self._check_placement(kind, spec, keeper, caller)
        if keeper:  # Ray knows a renamed machine by its old name, until Ray is started again there.
            spec.host = store.keepers.node_names().get(keeper.space, spec.host)
        view = known_cluster(store)
        spec.time = spec.time or min(store.cluster.settings().default_time_seconds, quotas.max_seconds)
        quotas.check_time(spec.time)
        return size_of(spec, view)

    def line_up(
        self, run_id: str, keeper: Keeper | None, code: CodeRecord | None, after: Sequence[str]
    ) -> None:
        """Call it in the transaction that creates the run. Only a sent command's code is known by then."""
        self._store.keepers.appoint(run_id, keeper)
        if code:
            self._store.command_records.set_code(run_id, code)
        dependencies.line_up(self._store, run_id, after)

    def _check_placement(self, kind: str, spec: CommandSpec, keeper: Keeper | None, caller: Caller) -> None:
        if (keeper is None) != (spec.host is None):
            raise BadInput("a command that names its host comes with its keeper, and no other does")
        if kind == LEASE and (spec.snapshot or spec.preemptible):
            raise BadInput("a lease is on its submitter's machine, and is never preempted")
        if keeper and spec.host == socket.gethostname() and not is_this_boot(keeper.space):
            raise not_a_node(f"this {spec.host}, which only has the name of the service's machine,")
        require_trust(self._store, spec, caller)
        if spec.snapshot:
            own_bundles = bundle_folders(self._home, self._store, caller.name or "")
            snapshot = Path(spec.snapshot)
            if snapshot.parent not in own_bundles or not snapshot.is_file():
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
        """A backfilled run must end in time for the run whose reservation it borrowed."""
        runs = self._store.runs
        for attempt in self._store.attempts.open(run_id):
            lender = attempt.borrowed_from
            if lender and runs.exists(lender) and runs.state(lender) is State.QUEUED:
                raise WrongState(
                    f"run {run_id} went ahead of run {lender} because it would end in time, "
                    "so only an admin can extend it while that one waits"
                )

    # What keepers ask for

    def handle_report(self, run_id: str, report: StatusReport) -> KeeperOrders:
        """Stores a keeper's status report, once however often it is sent, and returns the keeper's orders."""
        for record in report.records:
            step = record.get("step")
            if step is None or not 0 <= step < 2**53:
                raise BadInput("each record needs a step")
        if report.attempt:
            is_first_or_last = report.number == 1 or report.exit is not None
            with self._store.transaction(durable=is_first_or_last):
                attempt = self._attempt_held_by(run_id, report.keeper)
                if not attempt or attempt.id.number != report.attempt:
                    return KeeperOrders(must_end=True)
                if report.number > attempt.last_report:
                    self._record_report(attempt, report)
                if report.exit:
                    self._record_exit(attempt, report.exit)
                    return KeeperOrders()
        return self.orders(run_id, report.keeper)

    def poll_waiting(self, waiting: WaitingKeepers, caller: Caller) -> Turns:
        """Tells which of the waiting keepers may start, and which are no longer needed."""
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

    def orders(self, run_id: str, keeper: Keeper) -> KeeperOrders:
        store = self._store
        with store.snapshot():
            attempt = self._attempt_held_by(run_id, keeper)
            if not attempt:
                is_replaced = store.keepers.of(run_id) != keeper
                return KeeperOrders(is_over=is_replaced or store.runs.state(run_id).is_final)
            return KeeperOrders(self._grant(attempt), must_end=attempt.is_yielding or not attempt.is_current)

    def _grant(self, attempt: OpenAttempt) -> Grant:
        assert attempt.holding
        settings = self._store.cluster.settings()
        is_lease = self._store.runs.kind(attempt.id.run) == LEASE
        return Grant(
            attempt=attempt.id.number,
            devices=attempt.holding.devices,
            gpu_bytes=[slot.gpu_bytes for slot in attempt.slots if slot.device is not None],
            cpus=attempt.slots[0].cpus,
            memory_bytes=attempt.slots[0].memory_bytes,
            seconds=self._store.runs.size(attempt.id.run).max_seconds or 0,
            grace_seconds=settings.grace_seconds,
            idle_seconds=settings.idle_lease_seconds if is_lease and attempt.holding.devices else 0,
        )

    def _attempt_held_by(self, run_id: str, keeper: Keeper) -> OpenAttempt | None:
        """After a retry, an old keeper may still be ending its command while the new one waits."""
        for attempt in self._store.attempts.open(run_id):
            if attempt.holding and attempt.holding.keeper in (keeper, None):
                return attempt
        return None

    def _record_report(self, attempt: OpenAttempt, report: StatusReport) -> None:
        store = self._store
        store.keepers.take(attempt, report)
        store.attempts.set_warning(attempt.id, report.warning)
        if report.code:
            store.command_records.set_code(attempt.id.run, report.code)
        if report.libraries is not None:
            self._record_libraries(attempt, report.libraries)
        peak_bytes = max(report.use.gpu_bytes, default=0) or report.use.host_bytes
        if peak_bytes:
            store.runs.note_peak(attempt.id.run, peak_bytes)
        if attempt.is_current and not attempt.has_begun:
            store.attempts.set_doing(attempt.id, None)

    def _record_libraries(self, attempt: OpenAttempt, libraries: dict[str, str]) -> None:
        """Other members see an environment, so it has only the libraries that everybody knows."""
        assert attempt.holding
        self._store.command_records.set_libraries(attempt.id.run, libraries)
        versions = {name: libraries[name] for name in _MAIN_LIBRARIES if name in libraries}
        device = ", ".join(f"gpu:{slot.device}" for slot in attempt.slots if slot.device is not None)
        environment = Environment(attempt.id.number, attempt.holding.host, device or "cpu", versions)
        self._store.keepers.set_environment(attempt.id, environment)

    def _record_exit(self, attempt: OpenAttempt, exited: Exit) -> None:
        store = self._store
        run_id = attempt.id.run
        at = min(max(exited.at, attempt.started_at), time.time())  # The keeper's clock may be off.
        size = store.runs.size(run_id)
        ending = _ending_of(exited, is_lease=store.runs.kind(run_id) == LEASE, time_limit=size.max_seconds)
        never_started = exited.code is None and not attempt.has_begun
        may_run_again = size.is_preemptible or never_started
        if ending.outcome is Outcome.YIELDED and not may_run_again:
            ending = Ending(Outcome.FAILED, f"it was ended, because {attempt.yield_reason}")
        if exited.code is not None:
            store.history.add_event(run_id, "ended", f"with exit code {exited.code}")
        record_ending(store, attempt.id, ending, at)
        store.keepers.note_exit(attempt.id, exited, at)


def _ending_of(exited: Exit, *, is_lease: bool, time_limit: float | None) -> Ending:
    if exited.ended_by == "service":
        return Ending(Outcome.YIELDED)
    if exited.ended_by:
        outcome = Outcome.STOPPED if is_lease else Outcome.FAILED
        if exited.ended_by == "time":
            return Ending(outcome, f"it reached its time limit of {fmt.duration(time_limit)}")
        return Ending(outcome, exited.cause)
    if exited.code == 0:
        # A script may go on after one of its parts has failed.
        return Ending(Outcome.FINISHED, exited.cause and f"exit code 0 after an error: {exited.cause}")
    if exited.code is None:
        return Ending(Outcome.FAILED, exited.cause)
    detail = _describe_exit_code(exited.code)
    if exited.cause:
        detail += f": {exited.cause}"
    return Ending(Outcome.FAILED, detail)


def _describe_exit_code(code: int) -> str:
    """A process that a signal killed has the exit code 128 plus the signal's number, as in a shell."""
    for signum in signal.Signals:
        if code == 128 + signum:
            return f"exit code {code} ({signum.name})"
    return f"exit code {code}"
