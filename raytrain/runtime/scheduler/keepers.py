"""Follows the attempts of commands and leases, which run under keepers.

A keeper that its submitter started reports to the API, and is polled only when it falls silent. The keeper
of a sent command (`--anywhere`) is started by the first poll, and all of its reports come through polls.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import ray

from raytrain.control.assignments import Ending
from raytrain.control.isolation import Isolation
from raytrain.control.kinds.command import command_of
from raytrain.control.runs.endings import record_ending
from raytrain.control.runs.keepers import CommandActions
from raytrain.errors import BadInput
from raytrain.home import Home
from raytrain.runtime import actors
from raytrain.runtime.cluster.machines import Machine, find_machine
from raytrain.runtime.cluster.view import describe_slots
from raytrain.runtime.scheduler.command_output import OutputCollector, node_copy_of
from raytrain.runtime.worker.sent_commands import KeeperRequest, KeeperState, poll_keeper
from raytrain.scheduling.snapshot import Start
from raytrain.store import Store
from raytrain.store.attempts import AttemptId, OpenAttempt
from raytrain.types.commands import Holding, KeeperOrders, StatusReport
from raytrain.types.runs import Outcome
from raytrain.utils import formatting as fmt

log = logging.getLogger(__name__)

# What follows from a keeper's silence, by its length:
QUIET_SECONDS = 2.0  # Its processes are checked.
WARN_SECONDS = 60.0  # Its run gets a warning.
START_SECONDS = 120.0  # Its attempt fails, if the command has not started.
GIVE_UP_SECONDS = 900.0  # Its attempt fails, unless the command may still need its grant.

UNKNOWN_STATE = KeeperState(keeper="unknown", has_processes=False)


class _Poll(NamedTuple):
    state_ref: Any  # Ray's reference to the `KeeperState` that the node returns.
    started_at: float


class KeeperAttempts:
    """Gives each keeper its grant, and fails an attempt whose keeper and processes are gone."""

    def __init__(self, home: Home, store: Store, home_node: str, isolation: Isolation) -> None:
        self._home = home
        self._store = store
        self._home_node = home_node
        self._isolation = isolation
        self._commands = CommandActions(home, store)
        self._collector = OutputCollector(home, store, home_node)
        self._started_at = time.time()
        self._polls: dict[AttemptId, _Poll] = {}
        # The next poll carries these orders, each with the number of the report that it answers.
        self._unsent_orders: dict[AttemptId, tuple[int, KeeperOrders]] = {}

    def start(self, start: Start, machines: Sequence[Machine]) -> None:
        """Records the grant. The keeper starts the command when it learns of it."""
        store = self._store
        where = describe_slots(start.slots, machines)
        machine = next(machine for machine in machines if machine.node.id == start.slots[0].node)
        labels = {device.index: device.label or str(device.index) for device in machine.node.devices}
        devices = [labels[slot.device] for slot in start.slots if slot.device is not None]
        with store.transaction():
            attempt_id = store.attempts.start(
                start.run,
                actor="",
                slots=start.slots,
                where=where,
                borrowed_from=start.borrowed_from,
                was_overdue=start.was_overdue,
            )
            if attempt_id:  # The run may have left the queue since the plan was made.
                keeper = store.keepers.of(start.run)
                holding = Holding(keeper=keeper, host=machine.host, devices=devices, space=machine.space)
                store.keepers.hold(attempt_id, holding)

    def reconcile(self, machines: Sequence[Machine]) -> None:
        attempts = {attempt.id: attempt for attempt in self._store.attempts.open() if attempt.holding}
        self._polls = {key: poll for key, poll in self._polls.items() if key in attempts}
        self._unsent_orders = {key: orders for key, orders in self._unsent_orders.items() if key in attempts}
        for attempt in attempts.values():
            with self._isolation.of("following its keeper", attempt.id.run):
                self._reconcile_attempt(attempt, machines)
        self._record_node_names(machines)
        self._collector.advance(machines)

    def _reconcile_attempt(self, attempt: OpenAttempt, machines: Sequence[Machine]) -> None:
        try:
            if any(machine.node.id == attempt.slots[0].node for machine in machines):
                self._follow(attempt)
            elif not self._move_to_restarted_node(attempt, machines):
                self._handle_silence(attempt, UNKNOWN_STATE)
        except Exception:
            # The timeouts must still apply, or an error that lasts would keep the grant for good.
            self._handle_silence(attempt, UNKNOWN_STATE)
            raise

    def _record_node_names(self, machines: Sequence[Machine]) -> None:
        """Maps each pid space to its node's name. A space with several names, as in a pod, is left out."""
        hosts_by_space = defaultdict[str, set[str]](set)
        for machine in machines:
            if machine.space:
                hosts_by_space[machine.space].add(machine.host)
        names = {space: min(hosts) for space, hosts in hosts_by_space.items() if len(hosts) == 1}
        if names != self._store.keepers.node_names():
            self._store.keepers.set_node_names(names)
        self._store.keepers.follow_renamed_nodes()

    def _move_to_restarted_node(self, attempt: OpenAttempt, machines: Sequence[Machine]) -> bool:
        """Returns whether the attempt's machine was found.

        A Ray node that starts again has a new id, and perhaps a new name, while its commands still run.
        """
        holding = attempt.holding
        assert holding
        space = holding.space
        if not space and holding.keeper:
            space = holding.keeper.space
        machine = find_machine(machines, space, holding.host)
        if not machine:
            return False

        index_by_label = {device.label: device.index for device in machine.node.devices}
        labels = holding.devices or [""]  # An attempt without a GPU has one slot.
        slots = [
            replace(slot, node=machine.node.id, device=index_by_label.get(label, slot.device))
            for slot, label in zip(attempt.slots, labels, strict=True)
        ]
        self._store.keepers.move(attempt.id, slots, machine.host)
        return True

    def _silent_seconds(self, attempt: OpenAttempt) -> float:
        """The time before this scheduler started does not count, since the service may have been down."""
        return time.time() - max(attempt.seen_at, self._started_at)

    def _follow(self, attempt: OpenAttempt) -> None:
        is_sent = self._store.keepers.of(attempt.id.run) is None
        if attempt.id in self._polls:
            if not self._try_to_finish_poll(attempt):
                return
            still_open = self._store.attempts.open(attempt.id.run)
            if not still_open:
                return
            attempt = still_open[0]

        assert attempt.holding
        if is_sent:
            self._start_poll(attempt, self._request_for(attempt))
        elif self._silent_seconds(attempt) > QUIET_SECONDS:
            if attempt.slots[0].node == self._home_node:
                self._handle_state(attempt, poll_keeper(attempt.holding, None))
            else:
                self._start_poll(attempt, None)

    def _start_poll(self, attempt: OpenAttempt, request: KeeperRequest | None) -> None:
        state_ref = actors.start_task(attempt.slots[0].node, poll_keeper, attempt.holding, request)
        self._polls[attempt.id] = _Poll(state_ref, time.monotonic())

    def _try_to_finish_poll(self, attempt: OpenAttempt) -> bool:
        """Returns False while the node has not answered."""
        poll = self._polls[attempt.id]
        ready, _ = ray.wait([poll.state_ref], timeout=0)
        if not ready:
            if time.monotonic() > poll.started_at + START_SECONDS:
                self._handle_silence(attempt, UNKNOWN_STATE)
            return False

        del self._polls[attempt.id]
        try:
            self._handle_state(attempt, ray.get(poll.state_ref))
        except ray.exceptions.RayError as error:
            log.warning("cannot poll the keeper of run %s: %s", attempt.id.run, actors.own_error(error))
            self._handle_silence(attempt, UNKNOWN_STATE)
        return True

    def _request_for(self, attempt: OpenAttempt) -> KeeperRequest:
        assert attempt.holding
        run_id = attempt.id.run
        spec = command_of(self._store, run_id)
        snapshot = None
        if attempt.holding.keeper is None:
            snapshot = self._read_snapshot(run_id, Path(str(spec.snapshot)))
        return KeeperRequest(
            copy=node_copy_of(self._home, run_id, attempt.id.number, self._stored_folder(attempt)),
            run=run_id,
            command=spec.command,
            snapshot=snapshot,
            orders=self._unsent_orders.pop(attempt.id, None),
        )

    def _read_snapshot(self, run_id: str, path_at_submission: Path) -> bytes | None:
        # The home may have moved since the command was submitted, so only the end of the path holds.
        bundle, name = path_at_submission.parts[-2:]
        try:
            return (self._home.bundles / bundle / name).read_bytes()
        except OSError as error:
            log.warning("cannot read the folder of run %s: %s", run_id, error)
            return None

    def _stored_folder(self, attempt: OpenAttempt) -> str | None:
        for output in self._store.command_outputs.of(attempt.id.run):
            if output.attempt == attempt.id.number:
                return output.folder
        return None

    def _record_folder(self, attempt: OpenAttempt, path: Path) -> None:
        holding = attempt.holding
        assert holding
        if attempt.slots[0].node == self._home_node and path.is_relative_to(self._home.root):
            path = path.relative_to(self._home.root)  # A relative path moves with the home.
        if str(path) != self._stored_folder(attempt):
            self._store.command_outputs.note_folder(attempt.id, holding.host, holding.space, str(path))

    def _handle_state(self, attempt: OpenAttempt, state: KeeperState) -> None:
        if state.start_error:
            self._fail(attempt, state.start_error)
            return
        if state.folder:
            self._record_folder(attempt, Path(state.folder))
        if state.report and self._handle_report(attempt, state.report):
            return
        self._handle_silence(attempt, state)

    def _handle_report(self, attempt: OpenAttempt, encoded: bytes) -> bool:
        """Stores a report and queues the answer. Returns whether the report is a new or the final one."""
        try:
            report = msgspec.json.decode(encoded, type=StatusReport)
            orders = self._commands.handle_report(attempt.id.run, report)
        except (msgspec.DecodeError, BadInput) as error:
            # The attempt goes on, since its processes still tell whether the command runs.
            log.warning("cannot read the status report of run %s: %s", attempt.id.run, error)
            return False
        self._unsent_orders[attempt.id] = (report.number, orders)
        return report.number > attempt.last_report or report.exit is not None

    def _handle_silence(self, attempt: OpenAttempt, state: KeeperState) -> None:
        """An attempt keeps its grant while any of its processes is known to live, up to its time limit."""
        silent_seconds = self._silent_seconds(attempt)
        time_limit = self._store.runs.size(attempt.id.run).max_seconds or 0
        is_past_time_limit = time.time() > attempt.started_at + time_limit
        if silent_seconds < QUIET_SECONDS:
            return

        is_unwanted = not attempt.is_current and not state.has_processes
        may_give_up = state.keeper == "unknown" or is_past_time_limit or is_unwanted
        if state.keeper in ("gone", "stopped") and not state.has_processes:
            self._fail(attempt, _describe_lost_keeper(attempt, state))
        elif not attempt.has_begun and silent_seconds > START_SECONDS:
            self._fail(attempt, f"its keeper did not start it within {fmt.duration(START_SECONDS)}")
        elif may_give_up and silent_seconds > GIVE_UP_SECONDS:
            self._fail(attempt, f"its keeper has been silent for {fmt.duration(silent_seconds)}")
        elif silent_seconds > WARN_SECONDS:
            warning = "its keeper is silent, so its log and its curve are behind"
            self._store.attempts.set_warning(attempt.id, warning)

    def _fail(self, attempt: OpenAttempt, reason: str) -> None:
        """Fails the attempt, unless its keeper has reported since the attempt was read from the store."""
        store = self._store
        with store.transaction():
            is_unchanged = any(
                current.id == attempt.id and current.seen_at == attempt.seen_at
                for current in store.attempts.open(attempt.id.run)
            )
            if is_unchanged:
                record_ending(store, attempt.id, Ending(Outcome.FAILED, reason), time.time())


def _describe_lost_keeper(attempt: OpenAttempt, state: KeeperState) -> str:
    cause = "was stopped" if state.keeper == "stopped" else "was killed, or its machine restarted"
    result = "its exit code is not known" if attempt.has_begun else "it never started"
    return f"its keeper {cause}, so {result}"
