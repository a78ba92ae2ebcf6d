"""Stops runs whose kill switch is thrown or whose time is up. The loop itself keeps the limits on steps."""

import os
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import lru_cache

from raytrain.control.isolation import Isolation
from raytrain.control.kinds import kind_of
from raytrain.store import Store
from raytrain.store.attempts import AttemptId, OpenAttempt, StaleAttempt
from raytrain.types.lifecycle import Phase, Trigger
from raytrain.utils import formatting as fmt
from raytrain.utils.threads import in_thread

GLANCE_SECONDS, PATIENCE_SECONDS = 0.01, 5.0


class StopConditions:
    def __init__(self, store: Store, isolation: Isolation) -> None:
        self._store, self._isolation = store, isolation
        self._limits_of = lru_cache(4096)(self._read_limits)
        self._looks: dict[AttemptId, tuple[Future[bool], float]] = {}  # at kill switches, with their starts

    def enforce(self) -> None:
        attempts = [
            each
            for each in self._store.attempts.open()
            if each.has_begun and each.phase is Phase.RUNNING and not each.holding
        ]
        self._looks = {each.id: self._looks[each.id] for each in attempts if each.id in self._looks}
        for attempt in attempts:
            with self._isolation.of("checking its limits", attempt.id.run), suppress(StaleAttempt):
                if reason := self._reason_to_stop(attempt):
                    with self._store.attempts.fenced(attempt.id):
                        self._store.runs.transition(attempt.id.run, Trigger.STOP, reason)

    def _reason_to_stop(self, attempt: OpenAttempt) -> str | None:
        store, run_id = self._store, attempt.id.run
        switch, limit = self._limits_of(attempt.id)
        if switch and self._exists(attempt.id, switch):
            return f"its kill switch {switch} exists"
        if limit and store.attempts.seconds_since_last_end(run_id, time.time()) >= limit:
            return f"it reached its limit of {fmt.duration(limit)}"
        return None

    def _read_limits(self, attempt: AttemptId) -> tuple[str | None, float | None]:
        store, run_id = self._store, attempt.run
        return kind_of(store, run_id).kill_switch(store, run_id), store.runs.size(run_id).max_seconds

    def _exists(self, attempt: AttemptId, path: str) -> bool:
        """The path may be on a share that hangs, so a later cycle may have to take the answer."""
        if attempt not in self._looks:
            self._looks[attempt] = in_thread(os.path.lexists, path), time.monotonic()
            wait([self._looks[attempt][0]], GLANCE_SECONDS)
        look, since = self._looks[attempt]
        if look.done():
            del self._looks[attempt]
            self._store.attempts.set_warning(attempt, None)
            return look.result()
        if time.monotonic() > since + PATIENCE_SECONDS:
            warning = f"its kill switch {path} cannot be checked, because that disk does not answer"
            self._store.attempts.set_warning(attempt, warning)
        return False
