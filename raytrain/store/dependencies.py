"""Runs that start only after others. Until then they are blocked, and their data is not read."""

from collections.abc import Sequence
from typing import NamedTuple

from raytrain.store.columns import to_json
from raytrain.types.lifecycle import State
from raytrain.utils.sqlite import Database


class Awaited(NamedTuple):
    id: str
    state: State | None  # None: it has been removed, and had not ended well
    reason: str | None


class Dependencies:
    def __init__(self, db: Database) -> None:
        self._db = db

    def set(self, run_id: str, earlier: Sequence[str]) -> None:
        self._db.write("UPDATE runs SET follows = ? WHERE id = ?", to_json(earlier), run_id)

    def block(self, run_id: str) -> bool:
        """False if it follows none, or has started before."""
        sql = "UPDATE runs SET is_blocked = 1 WHERE id = ? AND follows IS NOT NULL AND attempts = 0"
        return bool(self._db.write(sql, run_id))

    def release(self, run_id: str, reason: str) -> None:
        self._db.write("UPDATE runs SET is_blocked = 0, reason = ? WHERE id = ?", reason, run_id)

    def keep_success_of(self, earlier: str) -> list[str]:
        """Lets the runs that follow one that ended well do without it, and returns them."""
        rows = self._db.rows(
            "UPDATE runs SET removed_well = json_insert(coalesce(removed_well, '[]'), '$[#]', ?1) "
            "WHERE follows NOT NULL AND ?1 IN (SELECT value FROM json_each(follows)) RETURNING id",
            earlier,
        )
        return [row[0] for row in rows]

    def held_up_by(self, run_id: str) -> list[str]:
        """Those that failed, or will, because it did not end well, and those behind them. Oldest first."""
        sql = """
            WITH RECURSIVE held (id, number) AS (
                VALUES (?, NULL) UNION
                SELECT runs.id, runs.number FROM held, runs INDEXED BY blocked_runs
                WHERE is_blocked AND state IN ('failed', 'preparing', 'paused')
                    AND instr(follows, json_quote(held.id))
            )
            SELECT id FROM held WHERE number NOT NULL ORDER BY number
        """
        return [row[0] for row in self._db.rows(sql, run_id)]

    def about_to_take(self, run_id: str) -> list[str]:
        """The runs that have waited for their parents, and have yet to take this one's model."""
        sql = (
            "SELECT id FROM runs WHERE state IN ('preparing', 'paused') AND follows NOT NULL "
            "AND data IS NULL AND attempts = 0 AND instr(submitted, '\"run:' || ?)"
        )
        return [row[0] for row in self._db.rows(sql, run_id)]

    def blocked(self, run_id: str | None = None) -> dict[str, list[Awaited]]:
        """Of all that are preparing, or of that one."""
        rows = self._db.rows(
            "SELECT runs.id, value, "
            "iif(instr(runs.removed_well, json_quote(value)), 'succeeded', other.state), "
            "iif(other.owner = runs.owner, other.reason, NULL) "  # it may quote its owner's data or output
            "FROM runs INDEXED BY blocked_runs, "
            "json_each(runs.follows) LEFT JOIN runs AS other ON other.id = value "
            "WHERE runs.is_blocked AND runs.state = 'preparing' AND runs.id = coalesce(?, runs.id)",
            run_id,
        )
        found: dict[str, list[Awaited]] = {}
        for waiter, other, state, reason in rows:
            found.setdefault(waiter, []).append(Awaited(other, state and State(state), reason))
        return found
