"""What gangs have shown on these machines: their speed at each size, and the sizes at which they failed."""

import time
from typing import NamedTuple

from raytrain.store.columns import from_json, to_json
from raytrain.types.runs import Place
from raytrain.utils.sqlite import Database

FAULT_MEMORY_SECONDS = 30 * 86400


class SizeSpeed(NamedTuple):
    place: Place
    workers: int
    step_seconds: float
    at: float


class SizeFaults(NamedTuple):
    place: Place
    workers: int
    faults: int
    last_at: float


class Gangs:
    def __init__(self, db: Database) -> None:
        self._db = db

    def note_speed(self, shape: str, place: Place, workers: int, step_seconds: float) -> None:
        with self._db.transaction(durable=False):
            sql = "INSERT OR REPLACE INTO gang_speeds VALUES (?, ?, ?, ?, ?)"
            self._db.write(sql, shape, to_json(place), workers, step_seconds, time.time())

    def speeds(self, shape: str) -> list[SizeSpeed]:
        rows = self._db.rows(
            "SELECT place, workers, step_seconds, at FROM gang_speeds WHERE shape = ?", shape
        )
        return [SizeSpeed(from_json(row[0], type=Place), *row[1:]) for row in rows]

    def note_fault(self, shape: str | None, place: Place, workers: int) -> None:
        """Without a shape it is the machine's fault, and holds for every run."""
        now = time.time()
        with self._db.transaction():
            self._db.write("DELETE FROM gang_faults WHERE at < ?", now - FAULT_MEMORY_SECONDS)
            self._db.write("INSERT INTO gang_faults VALUES (?, ?, ?, ?)", shape, to_json(place), workers, now)

    def faults(self, shape: str) -> list[SizeFaults]:
        rows = self._db.rows(
            "SELECT place, workers, count(*), max(at) FROM gang_faults WHERE shape IS NULL OR shape = ? "
            "GROUP BY place, workers",
            shape,
        )
        return [SizeFaults(from_json(row[0], type=Place), *row[1:]) for row in rows]

    def forget(self, host: str) -> None:
        """The faults on that host, and the speeds that might keep a run there from trying a size again."""
        is_there = "EXISTS (SELECT 1 FROM json_each(place, '$[1]') WHERE value = ?)"
        with self._db.transaction():
            self._db.write(f"DELETE FROM gang_faults WHERE {is_there}", host)
            self._db.write(f"DELETE FROM gang_speeds WHERE workers > 1 AND {is_there}", host)
