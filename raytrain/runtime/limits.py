"""Ends runs whose kill switch is thrown or whose time is up. The loop itself keeps the limits on steps."""

import os
from contextlib import suppress

from raytrain import words
from raytrain.lifecycle import Phase, Trigger
from raytrain.store import Store
from raytrain.store.attempts import OpenAttempt, StaleAttempt


def end_runs_at_their_limits(store: Store, now: float) -> None:
    for attempt in store.attempts.open():
        run_id = attempt.id.run
        stop = attempt.has_begun and attempt.phase is Phase.RUNNING and store.runs.setting(run_id, "stop")
        if not stop:
            continue
        if "file" in stop and os.path.lexists(stop["file"]):
            _stop(store, attempt, f"its kill switch {stop['file']} exists")
        elif "time" in stop and store.attempts.seconds_since_last_end(run_id, now) >= stop["time"]:
            _stop(store, attempt, f"it reached its limit of {words.duration(stop['time'])}")


def _stop(store: Store, attempt: OpenAttempt, reason: str) -> None:
    with suppress(StaleAttempt), store.attempts.fenced(attempt.id):
        store.runs.transition(attempt.id.run, Trigger.STOP, reason)
