"""Runs that the service is to put on the Hub once they are over. They outlive a restart."""

from typing import NamedTuple

from raytrain.store.history import History
from raytrain.types.runs import Quantization
from raytrain.utils.sqlite import Database


class Publication(NamedTuple):
    run: str
    repo: str
    private: bool
    tries: int
    gguf: Quantization | None


class Publications:
    def __init__(self, db: Database, history: History) -> None:
        self._db, self._history = db, history

    def add(self, run_id: str, repo: str, private: bool, gguf: Quantization | None = None) -> None:
        with self._db.transaction():
            self._db.write(
                "INSERT OR REPLACE INTO publications VALUES (?, ?, ?, 0, 0, ?)", run_id, repo, private, gguf
            )
            self._say(run_id, f"to be published as {repo}")

    def due(self, now: float) -> list[Publication]:
        """That of a failed or cancelled run waits for a retry."""
        rows = self._db.rows(
            "SELECT run_id, repo, private, tries, gguf FROM publications JOIN runs ON id = run_id "
            "WHERE publications.not_before <= ? AND state IN ('succeeded', 'stopped')",
            now,
        )
        return [Publication(row[0], row[1], bool(row[2]), *row[3:]) for row in rows]

    def put_off(self, run_id: str, until: float, trouble: str) -> None:
        with self._db.transaction():
            self._db.write(
                "UPDATE publications SET tries = tries + 1, not_before = ? WHERE run_id = ?", until, run_id
            )
            self._say(run_id, f"trying again after: {trouble}")

    def give_up(self, run_id: str, trouble: str) -> None:
        self._end(run_id, f"failed: {trouble}", f"failed, and `raytrain publish` tries again: {trouble}")

    def note_published(self, run_id: str, url: str) -> None:
        with self._db.transaction():
            self._db.write("UPDATE runs SET hub_url = ? WHERE id = ?", url, run_id)
            self._end(run_id, None, url)

    def _end(self, run_id: str, state: str | None, event: str) -> None:
        with self._db.transaction():
            self._db.write("DELETE FROM publications WHERE run_id = ?", run_id)
            if self._say(run_id, state):
                self._history.add_event(run_id, "publish", event)

    def _say(self, run_id: str, state: str | None) -> int:
        return self._db.write("UPDATE runs SET publishing = ? WHERE id = ?", state, run_id)
