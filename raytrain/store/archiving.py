"""What the archive holds, and what it lacks. Triggers note each change, also while it is off."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from raytrain.store.columns import from_json, to_json
from raytrain.utils.sqlite import Database

ACCOUNTS = "accounts"  # the one entry that is no run


class Stored(NamedTuple):
    """A file in the archive."""

    size: int
    sha256: str
    stamp: str = ""  # of the local file that it was made from, or fetched to


@dataclass(frozen=True)
class ArchiveState:
    url: str | None = None
    id: str | None = None  # of the archive that `archived` is about
    restored_runs: int = 0
    damaged: list[str] = field(default_factory=list)
    trouble: str | None = None
    tried_at: float = 0.0  # when the last pass that has ended began


class Archiving:
    def __init__(self, db: Database) -> None:
        self._db = db

    def state(self) -> ArchiveState:
        return from_json(
            self._db.value("SELECT value FROM views WHERE name = 'archive'") or "{}", type=ArchiveState
        )

    def change_state(self, **changes: Any) -> None:
        with self._db.transaction():
            state = replace(self.state(), **changes)
            self._db.write("INSERT OR REPLACE INTO views VALUES ('archive', ?)", to_json(state))

    def note_change(self, entry: str) -> None:
        sql = "INSERT INTO unarchived (entry) VALUES (?) ON CONFLICT (entry) DO UPDATE"
        self._db.write(f"{sql} SET changes = changes + 1", entry)

    def due(self, now: float) -> list[tuple[str, int]]:
        """Each entry, with a count of its changes."""
        sql = (
            "SELECT entry, changes FROM unarchived WHERE not_before <= ? ORDER BY entry != 'accounts', rowid"
        )
        return [tuple(row) for row in self._db.rows(sql, now)]

    def pending(self) -> int:
        return int(self._db.value("SELECT count(*) FROM unarchived"))

    def pending_runs(self) -> int:
        return int(self._db.value("SELECT count(*) FROM unarchived WHERE entry != ?", ACCOUNTS))

    def is_pending(self, entry: str) -> bool:
        return bool(self._db.value("SELECT 1 FROM unarchived WHERE entry = ?", entry))

    def note_sent(self, entry: str, changes: int | None = None, pause: float = 0.0) -> None:
        """It stays pending, after the pause, if it has changed since that count."""
        with self._db.transaction():
            self._db.write(
                "DELETE FROM unarchived WHERE entry = ? AND changes = coalesce(?, changes)", entry, changes
            )
            self.put_off(entry, pause)

    def put_off(self, entry: str, pause: float) -> None:
        self._db.write("UPDATE unarchived SET not_before = ? WHERE entry = ?", time.time() + pause, entry)

    def files(self, entry: str) -> dict[str, Stored]:
        sql = "SELECT path, size, sha256, stamp FROM archived WHERE entry = ?"
        return {row[0]: Stored(*row[1:]) for row in self._db.rows(sql, entry)}

    def file(self, path: str) -> Stored | None:
        sql = "SELECT size, sha256, stamp FROM archived WHERE path = ? LIMIT 1"
        return next((Stored(*row) for row in self._db.rows(sql, path)), None)

    def all_paths(self) -> list[str]:
        return [row[0] for row in self._db.rows("SELECT DISTINCT path FROM archived")]

    def add_files(self, entry: str, files: Mapping[str, Stored]) -> None:
        rows = [(entry, path, *stored) for path, stored in files.items()]
        self._db.write_many("INSERT OR REPLACE INTO archived VALUES (?, ?, ?, ?, ?)", rows)

    def set_stamp(self, path: str, stamp: str) -> None:
        self._db.write("UPDATE archived SET stamp = ? WHERE path = ?", stamp, path)

    def is_shared(self, entry: str, path: str) -> bool:
        return bool(self._db.value("SELECT 1 FROM archived WHERE path = ? AND entry != ?", path, entry))

    def forget_file(self, entry: str, path: str) -> None:
        self._db.write("DELETE FROM archived WHERE entry = ? AND path = ?", entry, path)

    def start_over(self) -> None:
        """For an archive that has nothing of this home."""
        with self._db.transaction():
            self._db.write("DELETE FROM archived")
            self._db.write("DELETE FROM unarchived")
            self._db.write("INSERT INTO unarchived (entry) SELECT id FROM runs UNION ALL SELECT ?", ACCOUNTS)
