"""Stops runs whose kill switch exists or whose time is up. The training loop enforces the limits on steps."""

import os
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from raytrain.control.isolation import Isolation
from raytrain.control.kinds import kind_of
from raytrain.store import Store
from raytrain.store.attempts import AttemptId, OpenAttempt, StaleAttempt
from raytrain.types.lifecycle import Phase, Trigger
from raytrain.utils import formatting as fmt
from raytrain.utils.threads import in_thread

WAIT_SECONDS = 0.01  # that a scheduler's cycle waits for a check of a kill switch
WARN_AFTER_SECONDS = 5.0  # without an answer


class _PathCheck(NamedTuple):
    exists: Future[bool]
    started_at: float


class StopConditions:
    def __init__(self, store: Store, isolation: Isolation) -> None:
        self._store = store
        self._isolation = isolation
        self._limits_of = lru_cache(4096)(self._read_limits)
        self._checks: dict[AttemptId, _PathCheck] = {}

    def enforce(self) -> None:
        # A command's attempt has a `holding`, and its keeper enforces its time limit.
        attempts = [
            attempt
            for attempt in self._store.attempts.open()
            if attempt.has_begun and attempt.phase is Phase.RUNNING and not attempt.holding
        ]
        self._checks = {each.id: self._checks[each.id] for each in attempts if each.id in self._checks}
        for attempt in attempts:
            with self._isolation.of("checking its limits", attempt.id.run), suppress(StaleAttempt):
                reason = self._reason_to_stop(attempt)
                if reason:
                    with self._store.attempts.fenced(attempt.id):
                        self._store.runs.transition(attempt.id.run, Trigger.STOP, reason)

    def _reason_to_stop(self, attempt: OpenAttempt) -> str | None:
        kill_switch, limit = self._limits_of(attempt.id)
        if kill_switch and self._kill_switch_exists(attempt.id, kill_switch):
            return f"its kill switch {kill_switch} exists"
        if limit and self._store.attempts.seconds_since_last_end(attempt.id.run, time.time()) >= limit:
            return f"it reached its limit of {fmt.duration(limit)}"
        return None

    def _read_limits(self, attempt: AttemptId) -> tuple[str | None, float | None]:
        kill_switch = kind_of(self._store, attempt.run).kill_switch(self._store, attempt.run)
        return kill_switch, self._store.runs.size(attempt.run).max_seconds

    def _kill_switch_exists(self, attempt: AttemptId, path: str) -> bool:
        """The path may be on a share that hangs, so a thread checks it, and a later cycle may collect."""
        check = self._checks.get(attempt)
        if check is None:
            check = _PathCheck(in_thread(os.path.lexists, path), started_at=time.monotonic())
            self._checks[attempt] = check
            wait([check.exists], WAIT_SECONDS)
        if check.exists.done():
            del self._checks[attempt]
            self._store.attempts.set_warning(attempt, None)
            return check.exists.result()
        if time.monotonic() > check.started_at + WARN_AFTER_SECONDS:
            warning = f"its kill switch {path} cannot be checked, because that disk does not answer"
            self._store.attempts.set_warning(attempt, warning)
        return False
