"""Sweeps, and where each member waits: for a step of another member, or at a rung for the others."""

import secrets
import time
from typing import Any, NamedTuple

from raytrain.errors import BadInput, NotFound
from raytrain.store.columns import UNFINISHED_STATES, from_json, to_json
from raytrain.store.runs import RequestKey
from raytrain.utils.sqlite import Database

_BRANCHES = f"FROM runs INDEXED BY branches WHERE awaits = 'parent' AND state IN {UNFINISHED_STATES}"


class SweepRow(NamedTuple):
    id: str
    name: str
    owner: str
    created_at: float
    halving: bool
    metric: str | None


class Branch(NamedTuple):
    run: str
    sweep: str
    parent: str
    step: int


class Sweeps:
    def __init__(self, db: Database) -> None:
        self._db = db

    def create(
        self, name: str, owner: str, halving: bool, request: RequestKey | None, metric: str | None = None
    ) -> str:
        sweep_id = f"s{secrets.token_hex(4)}"
        values = sweep_id, name, owner, time.time(), halving, *(request or (None, None)), metric
        self._db.write("INSERT INTO sweeps VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *values)
        return sweep_id

    def made_by(self, request: RequestKey | None) -> str | None:
        sql = "SELECT id, request_digest FROM sweeps WHERE request_key = ?"
        for sweep_id, digest in self._db.rows(sql, request and request.key):
            if request and digest != request.digest:
                raise BadInput(f"this request key made sweep {sweep_id}, which has other members")
            return str(sweep_id)
        return None

    def add_member(self, sweep_id: str, run_id: str, overrides: dict[str, Any]) -> None:
        self._db.write(
            "UPDATE runs SET sweep = ?, overrides = ? WHERE id = ?", sweep_id, to_json(overrides), run_id
        )

    def resolve(self, reference: str, asker: str | None = None) -> str:
        """Its id; or its name or the start of its id, where no run has that name."""
        sql = (
            "SELECT id FROM sweeps WHERE id = ? OR (NOT EXISTS (SELECT 1 FROM runs WHERE name = ?) "
            "AND (name = ? OR (length(?) > 3 AND instr(id, ?) = 1))) "
            "ORDER BY owner IS ? DESC, created_at DESC LIMIT 1"
        )
        found = self._db.value(sql, *[reference] * 5, asker)
        if found:
            return str(found)
        raise NotFound(f'no sweep has the id or name "{reference}"; `raytrain sweeps` lists them')

    def _rows(self, clauses: str, *values: object) -> list[SweepRow]:
        rows = self._db.rows(
            f"SELECT id, name, owner, created_at, halving, metric FROM sweeps {clauses}", *values
        )
        return [SweepRow(row[0], row[1], row[2], row[3], bool(row[4]), row[5]) for row in rows]

    def get(self, sweep_id: str) -> SweepRow:
        for row in self._rows("WHERE id = ?", sweep_id):
            return row
        raise NotFound(f"sweep {sweep_id} has been removed")

    def newest(self, limit: int) -> list[SweepRow]:
        return self._rows("ORDER BY created_at DESC LIMIT ?", limit)

    def counts(self, sweep_id: str) -> dict[str, int]:
        """Of its members, by state."""
        return dict(
            map(tuple, self._db.rows("SELECT state, count(*) FROM runs WHERE sweep = ? GROUP BY 1", sweep_id))
        )

    def members(self, sweep_id: str) -> list[str]:
        return [
            row[0] for row in self._db.rows("SELECT id FROM runs WHERE sweep = ? ORDER BY number", sweep_id)
        ]

    def overrides_of(self, run_id: str) -> dict[str, Any]:
        return dict(from_json(self._db.value("SELECT overrides FROM runs WHERE id = ?", run_id) or "{}"))

    def wait_for(self, run_id: str, parent: str | None, step: int | None) -> None:
        """With None it trains from the start."""
        sql = "UPDATE runs SET parent = ?, parent_step = ?, awaits = ? WHERE id = ?"
        self._db.write(sql, parent, step, parent and "parent", run_id)

    def branches(self) -> list[Branch]:
        """Those that wait, with their data pinned."""
        sql = f"SELECT id, sweep, parent, parent_step {_BRANCHES} AND data NOT NULL ORDER BY number"
        return [Branch(*row) for row in self._db.rows(sql)]

    def awaited_steps(self, parent: str) -> list[int]:
        return [row[0] for row in self._db.rows(f"SELECT parent_step {_BRANCHES} AND parent = ?", parent)]

    def is_waiting(self, run_id: str) -> bool:
        return bool(self._db.value("SELECT awaits NOT NULL FROM runs WHERE id = ?", run_id))

    def is_held(self, run_id: str) -> bool:
        """At a rung, where it has been scored and saved."""
        return bool(self._db.value("SELECT awaits = 'rung' FROM runs WHERE id = ?", run_id))

    def rung_of(self, run_id: str) -> int | None:
        """The step at which it is next held against the others."""
        step: int | None = self._db.value("SELECT rung FROM runs WHERE id = ?", run_id)
        return step

    def hold(self, run_id: str) -> None:
        self._db.write("UPDATE runs SET awaits = 'rung' WHERE id = ?", run_id)

    def release(self, run_id: str, rung: int | None = None) -> None:
        self._db.write("UPDATE runs SET awaits = NULL, rung = ? WHERE id = ?", rung, run_id)

    def full_rungs(self) -> dict[str, list[str]]:
        """The members of each sweep in which all that are still in the race have reached their rung."""
        rows = self._db.rows(
            "SELECT sweep, json_group_array(id) FROM runs INDEXED BY racing WHERE rung NOT NULL "
            f"AND state IN {UNFINISHED_STATES} GROUP BY sweep HAVING min(awaits IS 'rung')"
        )
        return {row[0]: from_json(row[1]) for row in rows}
