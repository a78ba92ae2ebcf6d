"""What a run leaves behind: metric records, log lines and events."""

import time
from collections.abc import Sequence

from raytrain.database import Database
from raytrain.metrics import Record
from raytrain.runs import Event, LogLine
from raytrain.store.columns import from_json, to_json

MAX_LINE_CHARS = 10_000


class History:
    def __init__(self, db: Database) -> None:
        self._db = db

    def add_event(self, run_id: str, kind: str, message: str) -> None:
        """Events are in the log too, so that the log tells the whole story."""
        now, message = time.time(), message[:MAX_LINE_CHARS]
        with self._db.transaction():
            self._db.write("INSERT INTO events VALUES (NULL, ?, ?, ?, ?)", run_id, now, kind, message)
            self.add_lines(run_id, [(now, f"{kind}: {message}")])

    def events(self, run_id: str) -> list[Event]:
        rows = self._db.rows("SELECT at, kind, message FROM events WHERE run_id = ? ORDER BY id", run_id)
        return [Event(*row) for row in rows]

    def add_lines(self, run_id: str, lines: Sequence[tuple[float, str]]) -> None:
        rows = [(run_id, at, text[:MAX_LINE_CHARS].encode(errors="replace").decode()) for at, text in lines]
        self._db.write_many("INSERT INTO log_lines VALUES (NULL, ?, ?, ?)", rows)

    def lines(self, run_id: str, after: int = 0, limit: int = -1) -> list[LogLine]:
        sql = "SELECT id, at, text FROM log_lines WHERE run_id = ? AND id > ? ORDER BY id LIMIT ?"
        return [LogLine(*row) for row in self._db.rows(sql, run_id, after, limit)]

    def add_records(self, run_id: str, records: Sequence[Record]) -> None:
        rows = [(run_id, record["step"], to_json(record)) for record in records]
        self._db.write_many("INSERT OR REPLACE INTO metrics VALUES (?, ?, ?)", rows)

    def drop_records_after(self, run_id: str, step: int) -> None:
        self._db.write("DELETE FROM metrics WHERE run_id = ? AND step > ?", run_id, step)

    def records_as_json(self, run_id: str, after: int = 0) -> str:
        sql = "SELECT record FROM metrics WHERE run_id = ? AND step > ? ORDER BY step"
        return f"[{','.join(row[0] for row in self._db.rows(sql, run_id, after))}]"

    def last_record(self, run_id: str, having: str = "step") -> Record:
        text = self._db.value(
            "SELECT record FROM metrics WHERE run_id = ? AND json_type(record, ?) IS NOT NULL "
            "ORDER BY step DESC LIMIT 1",
            *(run_id, f"$.{having}"),
        )
        record: Record = from_json(text) if text else {}
        return record
