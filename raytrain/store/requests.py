"""Requests that a client may send again: whether each has changed anything, and what it was answered."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from raytrain.utils.sqlite import Database

KEPT_SECONDS = 3600  # A client gives up after about ten minutes.
_serving: ContextVar[str | None] = ContextVar("serving", default=None)


class Earlier(NamedTuple):
    answer: bytes | None  # None if the API ended between the change and the answer


class Requests:
    def __init__(self, db: Database) -> None:
        self._db = db
        db.before_commit = self._note_change

    @contextmanager
    def serving(self, key: str) -> Iterator[None]:
        """Each transaction inside also records this request, so that no crash can part the two."""
        previous = _serving.set(key)
        try:
            yield
        finally:
            _serving.reset(previous)

    def _note_change(self) -> None:
        key = _serving.get()
        if key:
            self._db.write("INSERT OR IGNORE INTO requests VALUES (?, ?, NULL)", key, time.time())

    def earlier(self, key: str) -> Earlier | None:
        rows = self._db.rows("SELECT answer FROM requests WHERE key = ?", key)
        return Earlier(rows[0][0]) if rows else None

    def keep_answer(self, key: str, answer: bytes) -> None:
        now = time.time()
        with self._db.transaction(durable=False):
            self._db.write("DELETE FROM requests WHERE at < ?", now - KEPT_SECONDS)
            self._db.write("INSERT OR REPLACE INTO requests VALUES (?, ?, ?)", key, now, answer)

    def forget(self, key: str) -> None:
        if self.earlier(key):
            self._db.write("DELETE FROM requests WHERE key = ?", key)
