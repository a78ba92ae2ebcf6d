"""The runs as the scheduler reads them, and its answers about those that wait."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from raytrain.store.columns import STEPS_LEFT, TIME_LEFT, from_json
from raytrain.types.lifecycle import State
from raytrain.types.runs import TRAINING, Demand, Priority
from raytrain.utils.sqlite import Database

ENDLESS_STEPS = 10**8  # what is taken to be left of a run without an end
_WAITS_FOR_ITS_DATA = "state = ? AND kind = ? AND awaits IS NULL AND NOT is_blocked"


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
            "flops_per_step, tokens_per_step / tokens_per_second, parameters, queued_at, not_before, "
            f"full_nodes, is_preemptible, kind, nullif({STEPS_LEFT} * step_seconds, 0) "
            f"FROM runs WHERE {condition}",
            *values,
        )
        return [Scheduled(row[0], row[1], _PRIORITIES[row[2]], _demand(row[3]), *row[4:]) for row in rows]

    def waiting(self) -> list[Scheduled]:
        # A run that was cancelled and retried waits until its old worker has let go.
        return self._select(
            "state = ? AND id NOT IN (SELECT run_id FROM attempts WHERE ended_at IS NULL) ORDER BY number",
            State.QUEUED,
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
        since: float | None = self._db.value("SELECT min(queued_at) FROM runs WHERE state = 'queued'")
        return since

    def waiting_for_gpus(self) -> int:
        sql = "SELECT count(*) FROM runs WHERE state = 'queued' AND json_extract(demand, '$.gpu') > 0"
        return int(self._db.value(sql))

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
