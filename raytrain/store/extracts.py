"""One run, or the accounts, as a small store of its own. So migrations serve the archive too."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from raytrain.store.archiving import ACCOUNTS
from raytrain.store.columns import to_json
from raytrain.store.migrations import MIGRATIONS
from raytrain.utils.sqlite import Database

# Each table's rows, parents first.
_OF_A_RUN = {
    "sweeps": "id IN (SELECT sweep FROM runs WHERE id = ?)",
    "runs": "id = ?",
    **dict.fromkeys(("attempts", "events", "log_lines", "metrics", "samples", "publications"), "run_id = ?"),
    "scores": "run_id = ?",
    "stages": "run_id = ?",
    "stage_metrics": "run_id = ?",
    "metric_names": "run_id = ?",
    "command_outputs": "run_id = ?",
    "command_records": "run_id = ?",
    "recipes": "id IN (SELECT recipe FROM token_needs WHERE needed_by = ?)",
    "token_needs": "needed_by = ?",
}
_OF_ACCOUNTS = {
    "users": "1",
    "tokens": "1",
    "invitations": "1",
    "identities": "1",
    "reserved_names": "1",
    "bundles": "1",
    "counters": "1",
    "settings": "name NOT IN ('stopping', 'webhook', 'devices', 'drained')",  # those are of one machine
}
_RENUMBERED = {"runs": "number", "events": "id", "log_lines": "id"}
_WITH_PATHS = {"runs": ("spec", "submitted"), "recipes": ("recipe",)}
_REPLACED_BY_KEY = {
    "users": ["name"],
    "identities": ["issuer", "subject"],
    "counters": ["name"],
    "settings": ["name"],
}


class Story(NamedTuple):
    """What has happened to a run. Every change but that of a label makes an event."""

    events: set[tuple[Any, ...]]
    labels: list[tuple[Any, ...]]


class Extracts:
    def __init__(self, db: Database) -> None:
        self._db = db

    def write(self, entry: str, path: Path) -> None:
        with Database(path, MIGRATIONS) as extract, self._db.snapshot(), extract.transaction(durable=False):
            _copy(self._db, extract, entry, {})

    def rename_folder(self, old_folder: str, new_folder: str) -> None:
        """In the paths that this store's own rows have, as `take_in` does it for an extract's."""
        old = to_json(old_folder)[:-1]
        new = to_json(new_folder)[:-1]
        with self._db.transaction():
            for table, columns in _WITH_PATHS.items():
                for column in columns:
                    sql = f"UPDATE {table} SET {column} = replace({column}, ?1, ?2) WHERE instr({column}, ?1)"
                    self._db.write(sql, old, new)

    def stories(self, run_id: str, path: Path) -> tuple[Story, Story]:
        """The run's in this store, and in that extract."""
        with Database(path, MIGRATIONS) as extract:
            return _story(self._db, run_id), _story(extract, run_id)

    def take_in(
        self,
        entry: str,
        path: Path,
        *,
        old_folder: str,
        new_folder: str,
        replaces: bool,
        changed_since: float | None,
    ) -> None:
        """Paths under the old folder are now under the new.

        Rows that are here already stay, unless it `replaces` them.
        `changed_since` is when the two were last the same, if this store's have changed as well.
        """
        renaming = {to_json(old_folder)[:-1]: to_json(new_folder)[:-1]}
        with Database(path, MIGRATIONS) as extract, self._db.transaction():
            if replaces and entry == ACCOUNTS:
                _make_way_for_accounts(self._db, extract, changed_since)
            elif replaces:
                self._db.write("DELETE FROM token_needs WHERE needed_by = ?", entry)
                self._db.write("DELETE FROM runs WHERE id = ?", entry)
            _copy(extract, self._db, entry, renaming)


def _story(db: Database, run_id: str) -> Story:
    events = db.rows("SELECT at, kind FROM events WHERE run_id = ?", run_id)
    labels = db.rows("SELECT tags, note, project FROM runs WHERE id = ?", run_id)
    return Story({tuple(row) for row in events}, [tuple(row) for row in labels])


def _make_way_for_accounts(db: Database, extract: Database, changed_since: float | None) -> None:
    """The extract's are the newer, but what was revoked or removed on either side stays so."""
    db.write("PRAGMA defer_foreign_keys = ON")
    if changed_since is not None:
        own_tokens = to_json([row[0] for row in db.rows("SELECT id FROM tokens")])
        own_invitations = to_json([row[0] for row in db.rows("SELECT id FROM invitations")])
        removed = to_json([row[0] for row in db.rows("SELECT name FROM users WHERE was_removed")])
        listed = "(SELECT value FROM json_each(?))"
        extract.write(
            f"DELETE FROM tokens WHERE created_at < ? AND id NOT IN {listed}", changed_since, own_tokens
        )
        extract.write(f"DELETE FROM invitations WHERE id NOT IN {listed}", own_invitations)
        extract.write(f"DELETE FROM tokens WHERE user IN {listed}", removed)
        extract.write(f"UPDATE identities SET user = NULL, token = NULL WHERE user IN {listed}", removed)
        extract.write(f"DELETE FROM users WHERE name IN {listed}", removed)
    db.write("DELETE FROM tokens WHERE created_at < ?", math.inf if changed_since is None else changed_since)
    db.write("DELETE FROM invitations")
    for table, key in _REPLACED_BY_KEY.items():
        condition = " AND ".join(f"{column} = ?" for column in key)
        db.write_many(
            f"DELETE FROM {table} WHERE {condition}", extract.rows(f"SELECT {', '.join(key)} FROM {table}")
        )


def _copy(source: Database, target: Database, entry: str, renaming: dict[str, str]) -> None:
    for table, condition in (_OF_ACCOUNTS if entry == ACCOUNTS else _OF_A_RUN).items():
        names = [row["name"] for row in source.rows(f"PRAGMA table_info({table})")]
        names = [name for name in names if name != _RENUMBERED.get(table)]
        values: list[str] = []
        selected = []
        for name in names:
            is_renamed = bool(renaming) and name in _WITH_PATHS.get(table, ())
            selected.append(f"replace({name}, ?, ?)" if is_renamed else name)
            values += next(iter(renaming.items())) if is_renamed else ()
        rows = source.each(
            f"SELECT {', '.join(selected)} FROM {table} WHERE {condition} ORDER BY rowid",
            *values,
            *[entry] * condition.count("?"),
        )
        target.write_many(
            f"INSERT OR IGNORE INTO {table} ({', '.join(names)}) VALUES ({', '.join('?' * len(names))})", rows
        )
