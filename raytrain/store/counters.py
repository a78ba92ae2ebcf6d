"""Numbers that only grow, for /metrics. They outlive the service, and the runs that they count."""

from raytrain.utils.sqlite import Database


class Counters:
    def __init__(self, db: Database) -> None:
        self._db = db

    def add(self, name: str, amount: float = 1) -> None:
        sql = "INSERT INTO counters VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = value + ?"
        self._db.write(sql, name, amount, amount)

    def all(self) -> dict[str, float]:
        return dict(map(tuple, self._db.rows("SELECT name, value FROM counters")))
