"""Ended runs that the webhook has yet to hear of. They outlive a restart."""

from typing import NamedTuple

from raytrain.utils.sqlite import Database


class Notice(NamedTuple):
    run: str
    tries: int


class Notices:
    def __init__(self, db: Database) -> None:
        self._db = db

    def add(self, run_id: str) -> None:
        is_set = "EXISTS (SELECT 1 FROM settings WHERE name = 'webhook' AND value != 'null')"
        self._db.write(f"INSERT OR REPLACE INTO notices SELECT ?, 0, 0 WHERE {is_set}", run_id)

    def remove(self, run_id: str) -> None:
        self._db.write("DELETE FROM notices WHERE run_id = ?", run_id)

    def due(self, now: float) -> list[Notice]:
        sql = "SELECT run_id, tries FROM notices WHERE not_before <= ? ORDER BY rowid LIMIT 20"
        return [Notice(*row) for row in self._db.rows(sql, now)]

    def put_off(self, run_id: str, until: float) -> None:
        self._db.write("UPDATE notices SET tries = tries + 1, not_before = ? WHERE run_id = ?", until, run_id)
