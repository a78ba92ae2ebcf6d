"""One run, or the accounts, as a small store of its own. So migrations serve the archive too."""

from pathlib import Path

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
    "recipes": "id IN (SELECT recipe FROM token_needs WHERE needed_by = ?)",
    "token_needs": "needed_by = ?",
}
_OF_ACCOUNTS = {
    "users": "1",
    "tokens": "1",
    "invitations": "1",
    "identities": "1",
    "bundles": "1",
    "counters": "1",
    "settings": "name NOT IN ('stopping', 'webhook', 'devices', 'drained')",  # those are of one machine
}
_RENUMBERED = {"runs": "number", "events": "id", "log_lines": "id"}
_WITH_PATHS = {"runs": ("spec", "submitted"), "recipes": ("recipe",)}


class Extracts:
    def __init__(self, db: Database) -> None:
        self._db = db

    def write(self, entry: str, path: Path) -> None:
        with Database(path, MIGRATIONS) as extract, self._db.snapshot(), extract.transaction(durable=False):
            _copy(self._db, extract, entry, {})

    def take_in(self, entry: str, path: Path, old_folder: str, new_folder: str) -> None:
        """Rows that are here already stay. Paths under the old folder are now under the new."""
        renaming = {to_json(old_folder)[:-1]: to_json(new_folder)[:-1]}
        with Database(path, MIGRATIONS) as extract, self._db.transaction():
            _copy(extract, self._db, entry, renaming)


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
