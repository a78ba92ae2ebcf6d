"""The attempts that keepers have: hands each its grant, and ends one whose keeper and processes are gone."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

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
from raytrain.runtime.cluster.view import describe
from raytrain.runtime.scheduler.command_output import OutputCollector, copy_of
from raytrain.runtime.worker.sent_commands import KeeperRequest, KeeperState, look_after
from raytrain.scheduling.snapshot import Start
from raytrain.store import Store
from raytrain.store.attempts import AttemptId, OpenAttempt
from raytrain.types.commands import Holding, KeeperOrders, StatusReport
from raytrain.types.runs import Outcome
from raytrain.utils import formatting as fmt

log = logging.getLogger(__name__)

QUIET_SECONDS = 2.0  # after which its processes are looked for
START_SECONDS, WARN_SECONDS, PATIENCE_SECONDS = 120.0, 60.0, 900.0
NOTHING_KNOWN = KeeperState(None, "unknown", False)


class KeptAttempts:
    def __init__(self, home: Home, store: Store, home_node: str, isolation: Isolation) -> None:
        self._store, self._home_node, self._isolation = store, home_node, isolation
        self._home = home
        self._keepers = CommandActions(home, store)
        self._collector = OutputCollector(home, store, home_node)
        self._born_at = time.time()
        self._asked: dict[AttemptId, tuple[Any, float]] = {}  # each node's answer, and when it was asked
        self._undelivered: dict[AttemptId, tuple[int, KeeperOrders]] = {}

    def start(self, start: Start, machines: Sequence[Machine]) -> None:
        store, where = self._store, describe(start.slots, machines)
        machine = next(each for each in machines if each.node.id == start.slots[0].node)
        labels = {device.index: device.label or str(device.index) for device in machine.node.devices}
        devices = [labels[slot.device] for slot in start.slots if slot.device is not None]
        with store.transaction():
            if attempt := store.attempts.start(
                start.run, "", start.slots, where, start.borrowed_from, start.was_overdue
            ):
                holding = Holding(store.keepers.of(start.run), machine.host, devices, space=machine.space)
                store.keepers.hold(attempt, holding)

    def reconcile(self, machines: Sequence[Machine]) -> None:
        attempts = {each.id: each for each in self._store.attempts.open() if each.holding}
        self._asked = {key: value for key, value in self._asked.items() if key in attempts}
        self._undelivered = {key: value for key, value in self._undelivered.items() if key in attempts}
        for attempt in attempts.values():
            with self._isolation.of("following its keeper", attempt.id.run):
                try:
                    if any(each.node.id == attempt.slots[0].node for each in machines):
                        self._follow(attempt)
                    elif not self._move_to_new_node(attempt, machines):
                        self._judge(attempt, NOTHING_KNOWN)
                except Exception:
                    self._judge(
                        attempt, NOTHING_KNOWN
                    )  # or an error that lasts would keep its grant for good
                    raise
        self._note_node_names(machines)
        self._collector.advance(machines)

    def _note_node_names(self, machines: Sequence[Machine]) -> None:
        """Several nodes in one space, as in one pod, are told apart only by their names."""
        hosts = defaultdict[str, set[str]](set)
        for machine in machines:
            if machine.space:
                hosts[machine.space].add(machine.host)
        names = {space: min(each) for space, each in hosts.items() if len(each) == 1}
        if names != self._store.keepers.node_names():
            self._store.keepers.set_node_names(names)
        self._store.keepers.follow_renamed_nodes()

    def _move_to_new_node(self, attempt: OpenAttempt, machines: Sequence[Machine]) -> bool:
        """A node that starts again has a new id and perhaps a new name, and its commands still run."""
        holding = attempt.holding
        assert holding
        space = holding.space or (holding.keeper.space if holding.keeper else None)
        machine = find_machine(machines, space, holding.host)
        if not machine:
            return False
        indexes = {device.label: device.index for device in machine.node.devices}
        slots = [
            replace(slot, node=machine.node.id, device=indexes.get(label, slot.device))
            for slot, label in zip(attempt.slots, holding.devices or [""], strict=True)
        ]
        self._store.keepers.move(attempt.id, slots, machine.host)
        return True

    def _silence(self, attempt: OpenAttempt) -> float:
        return time.time() - max(attempt.seen_at, self._born_at)

    def _follow(self, attempt: OpenAttempt) -> None:
        is_sent = self._store.keepers.of(attempt.id.run) is None
        if attempt.id in self._asked:
            answer, asked_at = self._asked[attempt.id]
            if not ray.wait([answer], timeout=0)[0]:
                if time.monotonic() > asked_at + START_SECONDS:
                    self._judge(attempt, NOTHING_KNOWN)
                return
            del self._asked[attempt.id]
            try:
                self._take(attempt, ray.get(answer))
            except ray.exceptions.RayError as error:
                log.warning("cannot look after run %s: %s", attempt.id.run, actors.own_error(error))
                self._judge(attempt, NOTHING_KNOWN)
            if not (still_open := self._store.attempts.open(attempt.id.run)):
                return
            attempt = still_open[0]
        assert attempt.holding
        if is_sent or self._silence(attempt) > QUIET_SECONDS:
            errand, node = self._errand(attempt) if is_sent else None, attempt.slots[0].node
            if node == self._home_node and not is_sent:
                self._take(attempt, look_after(attempt.holding, None))
            else:
                answer = actors.start_task(node, look_after, attempt.holding, errand)
                self._asked[attempt.id] = answer, time.monotonic()

    def _errand(self, attempt: OpenAttempt) -> KeeperRequest:
        assert attempt.holding
        run_id = attempt.id.run
        spec = command_of(self._store, run_id)
        snapshot = None
        if attempt.holding.keeper is None:
            # The spec has the path that the home had when the command was submitted.
            bundle, name = Path(str(spec.snapshot)).parts[-2:]
            try:
                snapshot = (self._home.bundles / bundle / name).read_bytes()
            except OSError as error:
                log.warning("cannot read the folder of run %s: %s", run_id, error)
        copy = copy_of(self._home, *attempt.id, self._stored_folder(attempt))
        return KeeperRequest(copy, run_id, spec.command, snapshot, self._undelivered.pop(attempt.id, None))

    def _stored_folder(self, attempt: OpenAttempt) -> str | None:
        outputs = self._store.command_outputs.of(attempt.id.run)
        return next((each.folder for each in outputs if each.attempt == attempt.id.number), None)

    def _note_folder(self, attempt: OpenAttempt, path: Path) -> None:
        assert attempt.holding
        is_in_the_home = attempt.slots[0].node == self._home_node and path.is_relative_to(self._home.root)
        folder = str(path.relative_to(self._home.root) if is_in_the_home else path)
        if folder != self._stored_folder(attempt):
            self._store.command_outputs.note_folder(
                attempt.id, attempt.holding.host, attempt.holding.space, folder
            )

    def _take(self, attempt: OpenAttempt, found: KeeperState) -> None:
        if found.why_unstarted:
            self._close(attempt, found.why_unstarted)
            return
        if found.folder:
            self._note_folder(attempt, Path(found.folder))
        if found.news:
            try:
                news = msgspec.json.decode(found.news, type=StatusReport)
                self._undelivered[attempt.id] = news.number, self._keepers.hear(attempt.id.run, news)
            except (msgspec.DecodeError, BadInput) as error:
                # Its processes still tell whether it runs.
                log.warning("cannot read the news of run %s: %s", attempt.id.run, error)
            else:
                if news.number > attempt.last_report or news.exit:
                    return
        self._judge(attempt, found)

    def _judge(self, attempt: OpenAttempt, found: KeeperState) -> None:
        """Its grant is kept for as long as any of its processes is known to live, up to its time limit."""
        store, silent = self._store, self._silence(attempt)
        is_overdue = time.time() > attempt.started_at + (store.runs.size(attempt.id.run).max_seconds or 0)
        if silent < QUIET_SECONDS:
            return
        is_unwanted = not attempt.is_current and not found.has_processes
        if found.keeper in ("gone", "stopped") and not found.has_processes:
            what = "so its exit code is not known" if attempt.has_begun else "so it never started"
            cause = "was stopped" if found.keeper == "stopped" else "was killed, or its machine restarted"
            self._close(attempt, f"its keeper {cause}, {what}")
        elif not attempt.has_begun and silent > START_SECONDS:
            self._close(attempt, f"its keeper did not start it within {fmt.duration(START_SECONDS)}")
        elif silent > PATIENCE_SECONDS and (found.keeper == "unknown" or is_overdue or is_unwanted):
            self._close(attempt, f"its keeper has been silent for {fmt.duration(silent)}")
        elif silent > WARN_SECONDS:
            store.attempts.set_warning(
                attempt.id, "its keeper is silent, so its log and its curve are behind"
            )

    def _close(self, attempt: OpenAttempt, reason: str) -> None:
        """Unless its keeper has been heard meanwhile."""
        store = self._store
        with store.transaction():
            if any(
                now.id == attempt.id and now.seen_at == attempt.seen_at
                for now in store.attempts.open(attempt.id.run)
            ):
                record_ending(store, attempt.id, Ending(Outcome.FAILED, reason), time.time())
