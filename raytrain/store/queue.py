"""The runs as the scheduler reads them, and its answers about those that wait."""

import time
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from raytrain.store.columns import DUE_AT, STEPS_LEFT, TIME_LEFT, from_json
from raytrain.types.lifecycle import State
from raytrain.types.runs import TRAINING, Demand, Priority
from raytrain.utils.sqlite import Database

ENDLESS_STEPS = 10**8  # what is taken to be left of a run without an end
_WAITS_FOR_ITS_DATA = "state = ? AND kind = ? AND awaits IS NULL AND NOT is_blocked"
_IS_DUE = "state = 'queued' AND coalesce(start_at, 0) <= ?"


class Scheduled(NamedTuple):
    id: str
    owner: str
    priority: Priority
    demand: Demand
    steps_left: int
    time_left: float | None  # under its limit on time
    flops_per_step: float
    step_seconds: float | None  # as last measured
    parameters: int
    queued_at: float
    not_before: float
    full_nodes: str | None  # a JSON list
    is_preemptible: bool = True
    kind: str = TRAINING
    reported_seconds_left: float | None = None  # by the steps that a command's output tells of
    speed_workers: int | None = None  # on which `step_seconds` was measured; None: those of its demand


@lru_cache(maxsize=4096)
def _demand(text: str) -> Demand:
    return from_json(text, type=Demand)


_PRIORITIES = {priority.value: priority for priority in Priority}


class Queue:
    def __init__(self, db: Database) -> None:
        self._db = db

    def _select(self, condition: str, *values: object) -> list[Scheduled]:
        rows = self._db.rows(
            f"SELECT id, owner, priority, demand, coalesce({STEPS_LEFT}, {ENDLESS_STEPS}), {TIME_LEFT}, "
            f"flops_per_step, tokens_per_step / tokens_per_second, parameters, {DUE_AT}, not_before, "
            f"full_nodes, is_preemptible, kind, nullif({STEPS_LEFT} * step_seconds, 0), speed_workers "
            f"FROM runs WHERE {condition}",
            *values,
        )
        return [Scheduled(row[0], row[1], _PRIORITIES[row[2]], _demand(row[3]), *row[4:]) for row in rows]

    def waiting(self) -> list[Scheduled]:
        """Without those whose start time has yet to come."""
        # A run that was cancelled and retried waits until its old worker has let go.
        return self._select(
            f"{_IS_DUE} AND id NOT IN (SELECT run_id FROM attempts WHERE ended_at IS NULL) ORDER BY number",
            time.time(),
        )

    def on_workers(self) -> list[Scheduled]:
        return self._select("id IN (SELECT run_id FROM attempts WHERE ended_at IS NULL)")

    def recently_measured(self) -> list[Scheduled]:
        """Oldest first."""
        return self._select(
            "finished_at IS NOT NULL AND tokens_per_second > 0 ORDER BY finished_at DESC LIMIT 200"
        )[::-1]

    def unstarted_like(self, run_id: str) -> list[str]:
        """The waiting runs that have its size."""
        sql = (
            "SELECT other.id FROM runs JOIN runs AS other USING (parameters, flops_per_step) "
            "WHERE runs.id = ? AND other.state = 'queued' AND other.attempts = 0"
        )
        return [row[0] for row in self._db.rows(sql, run_id)]

    def count_alike_in_sweep(self, run_id: str) -> int:
        """The runs of its size, itself included."""
        sql = (
            "SELECT count(*) FROM runs JOIN runs AS other USING (sweep, parameters, flops_per_step) "
            "WHERE runs.id = ?"
        )
        return max(1, int(self._db.value(sql, run_id)))

    def oldest_wait(self) -> float | None:
        since: float | None = self._db.value(f"SELECT min({DUE_AT}) FROM runs WHERE {_IS_DUE}", time.time())
        return since

    def waiting_for_gpus(self) -> int:
        sql = f"SELECT count(*) FROM runs WHERE {_IS_DUE} AND json_extract(demand, '$.gpu') > 0"
        return int(self._db.value(sql, time.time()))

    def is_anything_preparing(self) -> bool:
        sql = f"SELECT 1 FROM runs WHERE {_WAITS_FOR_ITS_DATA} LIMIT 1"
        return bool(self._db.value(sql, State.PREPARING, TRAINING))

    def longest_preparing(self) -> Scheduled | None:
        """Of the training runs that want a GPU, have never had one, and wait for nothing but their data."""
        runs = self._select(
            f"{_WAITS_FOR_ITS_DATA} AND attempts = 0 "
            "AND json_extract(demand, '$.gpu') > 0 ORDER BY number LIMIT 1",
            State.PREPARING,
            TRAINING,
        )
        return runs[0] if runs else None

    def set_waits(self, waits: Sequence[tuple[str, int, str, float | None, bool]]) -> None:
        with self._db.transaction(durable=False):
            self._db.write("DELETE FROM waits")
            self._db.write_many("INSERT INTO waits VALUES (?, ?, ?, ?, ?)", waits)
