"""Ends runs whose kill switch is thrown or whose time is up. The loop itself keeps the limits on steps."""

import os

from raytrain import words
from raytrain.runs import Stop
from raytrain.store import Store


def end_runs_at_their_limits(store: Store, now: float) -> None:
    for attempt in store.attempts.open():
        run_id = attempt.id.run
        stop = attempt.has_begun and not attempt.stop and store.runs.setting(run_id, "stop")
        if not stop:
            continue
        if "file" in stop and os.path.lexists(stop["file"]):
            store.attempts.ask_to_stop(run_id, Stop.END, f"its kill switch {stop['file']} exists")
        elif "time" in stop and store.attempts.seconds_since_last_end(run_id, now) >= stop["time"]:
            store.attempts.ask_to_stop(
                run_id, Stop.END, f"it reached its limit of {words.duration(stop['time'])}"
            )
