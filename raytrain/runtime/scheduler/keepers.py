"""The attempts that keepers have: hands each its grant, and ends one whose keeper and processes are gone."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import ray

from raytrain.control.assignments import Ending
from raytrain.control.endings import record_ending
from raytrain.control.isolation import Isolation
from raytrain.control.keepers import Keepers
from raytrain.control.kinds.command import command_of
from raytrain.home import Home
from raytrain.runtime import actors
from raytrain.runtime.cluster.machines import Machine
from raytrain.runtime.cluster.view import describe
from raytrain.runtime.worker.sent_commands import Errand, Findings, look_after
from raytrain.scheduling.snapshot import Start
from raytrain.store import Store
from raytrain.store.attempts import AttemptId, OpenAttempt
from raytrain.types.commands import Holding, News, Orders
from raytrain.types.runs import Outcome
from raytrain.utils import formatting as fmt

log = logging.getLogger(__name__)

QUIET_SECONDS = 2.0  # after which its processes are looked for
START_SECONDS, WARN_SECONDS, PATIENCE_SECONDS = 120.0, 60.0, 900.0


class KeptAttempts:
    def __init__(self, home: Home, store: Store, home_node: str, isolation: Isolation) -> None:
        self._store, self._home_node, self._isolation = store, home_node, isolation
        self._keepers, self._home_id = Keepers(home, store), home.id
        self._born_at = time.time()
        self._asked: dict[AttemptId, Any] = {}
        self._undelivered: dict[AttemptId, tuple[int, Orders]] = {}

    def start(self, start: Start, machines: Sequence[Machine]) -> None:
        store, where = self._store, describe(start.slots, machines)
        machine = next(each for each in machines if each.node.id == start.slots[0].node)
        labels = {device.index: device.label or str(device.index) for device in machine.node.devices}
        devices = [labels[slot.device] for slot in start.slots if slot.device is not None]
        with store.transaction():
            if attempt := store.attempts.start(
                start.run, "", start.slots, where, start.borrowed_from, start.was_overdue
            ):
                store.keepers.hold(attempt, Holding(store.keepers.of(start.run), machine.host, devices))

    def reconcile(self, machines: Sequence[Machine]) -> None:
        attempts = {each.id: each for each in self._store.attempts.open() if each.holding}
        self._asked = {key: value for key, value in self._asked.items() if key in attempts}
        self._undelivered = {key: value for key, value in self._undelivered.items() if key in attempts}
        for attempt in attempts.values():
            with self._isolation.of("following its keeper", attempt.id.run):
                if any(each.node.id == attempt.slots[0].node for each in machines):
                    self._follow(attempt)
                elif not self._move_to_new_node(attempt, machines):
                    self._judge(attempt, Findings(None, "unknown", False))

    def _move_to_new_node(self, attempt: OpenAttempt, machines: Sequence[Machine]) -> bool:
        """A node that starts again has a new id, and its commands still run."""
        assert attempt.holding
        if not (machine := next((each for each in machines if each.host == attempt.holding.host), None)):
            return False
        indexes = {device.label: device.index for device in machine.node.devices}
        slots = [
            replace(slot, node=machine.node.id, device=indexes.get(label, slot.device))
            for slot, label in zip(attempt.slots, attempt.holding.devices or [""], strict=True)
        ]
        self._store.keepers.move(attempt.id, slots)
        return True

    def _silence(self, attempt: OpenAttempt) -> float:
        return time.time() - max(attempt.seen_at, self._born_at)

    def _follow(self, attempt: OpenAttempt) -> None:
        is_sent = self._store.keepers.of(attempt.id.run) is None
        if answer := self._asked.get(attempt.id):
            if not ray.wait([answer], timeout=0)[0]:
                return
            del self._asked[attempt.id]
            try:
                self._take(attempt, ray.get(answer))
            except ray.exceptions.RayError as error:
                log.warning("cannot look after run %s: %s", attempt.id.run, actors.own_error(error))
                self._judge(attempt, Findings(None, "unknown", False))
            if not (still_open := self._store.attempts.open(attempt.id.run)):
                return
            attempt = still_open[0]
        assert attempt.holding
        if is_sent or self._silence(attempt) > QUIET_SECONDS:
            errand, node = self._errand(attempt) if is_sent else None, attempt.slots[0].node
            if node == self._home_node and not is_sent:
                self._take(attempt, look_after(attempt.holding, None))
            else:
                self._asked[attempt.id] = actors.start_task(node, look_after, attempt.holding, errand)

    def _errand(self, attempt: OpenAttempt) -> Errand:
        assert attempt.holding
        spec, name = (
            command_of(self._store, attempt.id.run),
            f"{self._home_id}-{attempt.id.run}-{attempt.id.number}",
        )
        is_new = attempt.holding.keeper is None
        snapshot = Path(str(spec.snapshot)).read_bytes() if is_new else None
        return Errand(name, attempt.id.run, spec.command, snapshot, self._undelivered.pop(attempt.id, None))

    def _take(self, attempt: OpenAttempt, found: Findings) -> None:
        news = msgspec.json.decode(found.news, type=News) if found.news else None
        if news:
            self._undelivered[attempt.id] = news.number, self._keepers.hear(attempt.id.run, news)
        if not news or (news.number <= attempt.last_report and not news.exit):
            self._judge(attempt, found)

    def _judge(self, attempt: OpenAttempt, found: Findings) -> None:
        """Its grant is kept for as long as any of its processes is known to live."""
        store, silent = self._store, self._silence(attempt)
        is_overdue = time.time() > attempt.started_at + (store.runs.size(attempt.id.run).max_seconds or 0)
        if silent < QUIET_SECONDS:
            return
        if found.keeper in ("gone", "stopped") and not found.has_processes:
            what = "so its exit code is not known" if attempt.has_begun else "so it never started"
            cause = "was stopped" if found.keeper == "stopped" else "was killed, or its machine restarted"
            reason = f"its keeper {cause}, {what}"
        elif not attempt.has_begun and silent > START_SECONDS:
            reason = f"its keeper did not start it within {fmt.duration(START_SECONDS)}"
        elif silent > PATIENCE_SECONDS and (
            found.keeper == "unknown" or is_overdue or not attempt.is_current
        ):
            reason = f"its keeper has been silent for {fmt.duration(silent)}"
        else:
            if silent > WARN_SECONDS:
                store.attempts.set_warning(
                    attempt.id, "its keeper is silent, so its log and its curve are behind"
                )
            return
        with store.transaction():
            if any(
                now.id == attempt.id and now.seen_at == attempt.seen_at
                for now in store.attempts.open(attempt.id.run)
            ):
                record_ending(store, attempt.id, Ending(Outcome.FAILED, reason), time.time())
