"""What a run leaves behind: log lines, events and samples of its text."""

import time
from collections.abc import Sequence

from raytrain.types.runs import Event, LogLine, Sample
from raytrain.utils.formatting import storable
from raytrain.utils.sqlite import Database

MAX_LINE_CHARS = 10_000
KEPT_SAMPLES = 20
_LINES = "SELECT id, at, text, is_output FROM log_lines WHERE run_id = ? AND id > ?"


class History:
    def __init__(self, db: Database) -> None:
        self._db = db

    def add_event(self, run_id: str, kind: str, message: str) -> None:
        """Events are in the log too, so that the log tells the whole story."""
        now = time.time()
        message = storable(message[:MAX_LINE_CHARS])
        with self._db.transaction():
            self._db.write("INSERT INTO events VALUES (NULL, ?, ?, ?, ?)", run_id, now, kind, message)
            self.add_lines(run_id, [(now, f"{kind}: {message}")])

    def warn_once(self, run_id: str, message: str) -> None:
        """For a fault that is met again each time that the run is archived or read."""
        with self._db.transaction():
            is_wanted = self._db.value(
                "SELECT 1 FROM runs WHERE id = ?1 "
                "AND NOT EXISTS (SELECT 1 FROM events WHERE run_id = ?1 AND message = ?2)",
                run_id,
                message,
            )
            if is_wanted:
                self.add_event(run_id, "warning", message)

    def events(self, run_id: str) -> list[Event]:
        rows = self._db.rows("SELECT at, kind, message FROM events WHERE run_id = ? ORDER BY id", run_id)
        return [Event(*row) for row in rows]

    def add_lines(self, run_id: str, lines: Sequence[tuple[float, str]], *, is_output: bool = False) -> None:
        rows = [(run_id, at, storable(text[:MAX_LINE_CHARS]), is_output) for at, text in lines]
        self._db.write_many("INSERT INTO log_lines VALUES (NULL, ?, ?, ?, ?)", rows)

    def lines(self, run_id: str, after: int = 0, limit: int = -1) -> list[LogLine]:
        sql = f"{_LINES} ORDER BY id LIMIT ?"
        return [
            LogLine(row[0], row[1], row[2], bool(row[3])) for row in self._db.rows(sql, run_id, after, limit)
        ]

    def last_lines(self, run_id: str, after: int, limit: int) -> list[LogLine]:
        sql = f"{_LINES} ORDER BY id DESC LIMIT ?"
        return [
            LogLine(row[0], row[1], row[2], bool(row[3])) for row in self._db.rows(sql, run_id, after, limit)
        ][::-1]

    def add_samples(self, run_id: str, samples: Sequence[Sample]) -> None:
        for sample in samples:
            self._db.write(
                "INSERT OR REPLACE INTO samples VALUES (?, ?, ?)", run_id, sample.step, sample.text
            )
            oldest = self.samples(run_id)[-1].step
            self._db.write("DELETE FROM samples WHERE run_id = ? AND step < ?", run_id, oldest)

    def samples(self, run_id: str) -> list[Sample]:
        sql = "SELECT step, text FROM samples WHERE run_id = ? ORDER BY step DESC LIMIT ?"
        return [Sample(*row) for row in self._db.rows(sql, run_id, KEPT_SAMPLES)]

    def drop_samples_after(self, run_id: str, step: int) -> None:
        self._db.write("DELETE FROM samples WHERE run_id = ? AND step > ?", run_id, step)
