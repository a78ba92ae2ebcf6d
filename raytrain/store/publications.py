"""Runs that the service is to put on the Hub once they are over. They outlive a restart."""

from typing import NamedTuple

from raytrain.store.history import History
from raytrain.types.runs import Quantization
from raytrain.utils.sqlite import Database


class Publication(NamedTuple):
    run: str
    id: str
    owner: str
    repo: str
    private: bool
    tries: int
    gguf: Quantization | None


class Publications:
    def __init__(self, db: Database, history: History) -> None:
        self._db, self._history = db, history

    def add(self, run_id: str, order: str, repo: str, private: bool, gguf: Quantization | None) -> str | None:
        """It takes the place of the run's last order, whose id it returns."""
        with self._db.transaction():
            replaced = self._order_of(run_id)
            values = run_id, repo, private, gguf, order
            self._db.write("INSERT OR REPLACE INTO publications VALUES (?, ?, ?, 0, 0, ?, ?)", *values)
            self._say(run_id, f"to be published as {repo}")
        return replaced

    def due(self, now: float) -> list[Publication]:
        """That of a failed or cancelled run waits for a retry."""
        rows = self._db.rows(
            "SELECT run_id, publications.id, owner, repo, private, tries, gguf "
            "FROM publications JOIN runs ON runs.id = run_id "
            "WHERE publications.not_before <= ? AND state IN ('succeeded', 'stopped')",
            now,
        )
        return [Publication(row[0], row[1], row[2], row[3], bool(row[4]), *row[5:]) for row in rows]

    def stands(self, order: Publication) -> bool:
        """Not once a later order or a later try has taken its place."""
        sql = "SELECT 1 FROM publications WHERE run_id = ? AND id = ? AND tries = ?"
        return bool(self._db.value(sql, order.run, order.id, order.tries))

    def put_off(self, order: Publication, until: float, trouble: str) -> None:
        with self._db.transaction():
            if self.stands(order):
                sql = "UPDATE publications SET tries = tries + 1, not_before = ? WHERE run_id = ?"
                self._db.write(sql, until, order.run)
                self._say(order.run, f"trying again after: {trouble}")

    def give_up(self, order: Publication, trouble: str) -> None:
        with self._db.transaction():
            if self.stands(order):
                event = f"failed, and `raytrain publish` tries again: {trouble}"
                self._end(order.run, f"failed: {trouble}", event)

    def note_published(
        self, run_id: str, url: str, step: int | None, order: Publication | None = None
    ) -> None:
        """An order that came during the upload stays."""
        with self._db.transaction():
            self._db.write("UPDATE runs SET hub_url = ?, hub_step = ? WHERE id = ?", url, step, run_id)
            if order is None or self._order_of(run_id) == order.id:
                self._end(run_id, None, url)
            elif self._db.value("SELECT 1 FROM runs WHERE id = ?", run_id):
                self._history.add_event(run_id, "publish", url)

    def is_open(self, order: Publication) -> bool:
        return self._order_of(order.run) == order.id

    def _order_of(self, run_id: str) -> str | None:
        order: str | None = self._db.value("SELECT id FROM publications WHERE run_id = ?", run_id)
        return order

    def _end(self, run_id: str, state: str | None, event: str) -> None:
        with self._db.transaction():
            self._db.write("DELETE FROM publications WHERE run_id = ?", run_id)
            if self._say(run_id, state):
                self._history.add_event(run_id, "publish", event)

    def _say(self, run_id: str, state: str | None) -> int:
        return self._db.write("UPDATE runs SET publishing = ? WHERE id = ?", state, run_id)
