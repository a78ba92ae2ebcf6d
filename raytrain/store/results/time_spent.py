"""Where a run's time went. A trigger times its states, and each attempt's worker its own activities."""

import sqlite3
import time
from collections import defaultdict

from raytrain.store.columns import from_json
from raytrain.types.runs import TRAINING
from raytrain.types.timings import PARTS, Throughput, TimeSpent
from raytrain.utils.sqlite import Database


def time_spent(db: Database, run_id: str) -> TimeSpent | None:
    (run,) = db.rows(
        "SELECT kind, timed_as, timed_since, timed_seconds, tokens_per_step, flops_per_step "
        "FROM runs WHERE id = ?",
        run_id,
    )
    if run["kind"] != TRAINING or run["timed_as"] is None:
        return None
    now = time.time()
    by_state = defaultdict[str, float](float, from_json(run["timed_seconds"]))
    by_state[run["timed_as"]] += max(0.0, now - run["timed_since"])
    attempts = db.rows("SELECT * FROM attempts WHERE run_id = ?", run_id)

    seconds = _seconds_on_workers(attempts, now)
    accounted = sum(seconds.values())
    # This is an attempt's ending, and the time between a worker's last report and the news of its death.
    seconds["other"] = max(0.0, by_state["running"] - accounted)
    on_workers = accounted + seconds["other"]
    for state in ("waiting", "paused", "preparing"):
        seconds[state] = by_state[state]

    rounded = {part: round(seconds[part], 3) for part in PARTS}
    return TimeSpent(
        total_seconds=round(sum(rounded.values()), 3),
        seconds={part: value for part, value in rounded.items() if value},
        in_steps=_throughput(run, attempts, seconds["steps"]),
        whole_run=_throughput(run, attempts, on_workers),
    )


def _seconds_on_workers(attempts: list[sqlite3.Row], now: float) -> defaultdict[str, float]:
    seconds = defaultdict[str, float](float)
    for attempt in attempts:
        # An attempt is starting while its worker's process loads, before that worker's clock begins.
        began_at = attempt["timed_since"] or attempt["ended_at"] or now
        seconds["starting"] += max(0.0, began_at - attempt["started_at"])
        for activity, spent in from_json(attempt["timesheet"] or "{}").items():
            seconds[activity] += spent
    return seconds


def _throughput(run: sqlite3.Row, attempts: list[sqlite3.Row], seconds: float) -> Throughput | None:
    """Steps that were taken again after a fault count twice, as their time does. Inherited ones do not."""
    training = [each for each in attempts if each["reached_step"] and each["first_step"] is not None]
    steps = [max(0, each["reached_step"] - each["first_step"]) for each in training]
    if not sum(steps) or not seconds:
        return None
    mfu = None
    if all(each["peak_flops"] for each in training):
        flops = (count * run["flops_per_step"] for count in steps)
        seconds_at_peak = sum(done / each["peak_flops"] for done, each in zip(flops, training, strict=True))
        mfu = seconds_at_peak / seconds
    return Throughput(round(seconds, 3), sum(steps) * run["tokens_per_step"] / seconds, mfu)
