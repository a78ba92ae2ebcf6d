"""What the archive holds, and what it lacks. Triggers note each change, also while it is off."""

import time
from collections.abc import Iterable, Mapping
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
    lease: str | None = None  # the id under which this home last took the archive's lease
    restored_runs: int = 0
    damaged: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # the entries that could not be taken in
    trouble: str | None = None
    tried_at: float = 0.0  # when the last pass that has ended began


class KnownEntry(NamedTuple):
    """The entry that this home last wrote or took in."""

    generation: int
    at: float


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

    def add_files(self, entry: str, files: Mapping[str, Stored]) -> None:
        rows = [(entry, path, *stored) for path, stored in files.items()]
        self._db.write_many("INSERT OR REPLACE INTO archived VALUES (?, ?, ?, ?, ?)", rows)

    def set_stamp(self, path: str, stamp: str) -> None:
        self._db.write("UPDATE archived SET stamp = ? WHERE path = ?", stamp, path)

    def files_under(self, folder: str) -> dict[str, Stored]:
        """Of whichever entry. The path of a file gives that file."""
        sql = "SELECT path, size, sha256, stamp FROM archived WHERE path = ?1 OR path BETWEEN ?2 AND ?3"
        rows = self._db.rows(sql, folder, f"{folder}/", f"{folder}/\U0010ffff")
        return {row[0]: Stored(*row[1:]) for row in rows}

    def sizes(self) -> dict[str, int]:
        return {row[0]: row[1] for row in self._db.rows("SELECT DISTINCT path, size FROM archived")}

    def is_shared(self, entry: str, path: str) -> bool:
        return bool(self._db.value("SELECT 1 FROM archived WHERE path = ? AND entry != ?", path, entry))

    def note_writes(self, entry: str, paths: Iterable[str]) -> None:
        self._db.write_many("INSERT OR IGNORE INTO archive_writes VALUES (?, ?)", [(entry, p) for p in paths])

    def own_paths(self, entry: str) -> list[str]:
        """All that this home has written or taken in for the entry, and so may remove."""
        rows = self._db.rows(
            "SELECT path FROM archive_writes WHERE entry = ?1 "
            "UNION SELECT path FROM archived WHERE entry = ?1",
            entry,
        )
        return [row[0] for row in rows]

    def forget_file(self, entry: str, path: str) -> None:
        with self._db.transaction():
            self._db.write("DELETE FROM archived WHERE entry = ? AND path = ?", entry, path)
            self._db.write("DELETE FROM archive_writes WHERE entry = ? AND path = ?", entry, path)

    def distrust(self, path: str) -> None:
        """The archive's copy no longer counts, so the home's is sent again if it is still wanted."""
        with self._db.transaction():
            for (entry,) in self._db.rows("SELECT entry FROM archived WHERE path = ?", path):
                self.note_writes(entry, [path])
                self.note_change(entry)
            self._db.write("DELETE FROM archived WHERE path = ?", path)

    def known_entry(self, entry: str) -> KnownEntry | None:
        rows = self._db.rows("SELECT generation, at FROM archived_entries WHERE entry = ?", entry)
        return KnownEntry(*rows[0]) if rows else None

    def known_entries(self) -> list[str]:
        return [row[0] for row in self._db.rows("SELECT entry FROM archived_entries")]

    def note_entry(self, entry: str, generation: int, at: float) -> None:
        self._db.write("INSERT OR REPLACE INTO archived_entries VALUES (?, ?, ?)", entry, generation, at)

    def forget_entry(self, entry: str) -> None:
        with self._db.transaction():
            for table in ("archived", "archive_writes", "archived_entries"):
                self._db.write(f"DELETE FROM {table} WHERE entry = ?", entry)

    def start_over(self) -> None:
        """For an archive that has nothing of this home."""
        with self._db.transaction():
            for table in ("archived", "archive_writes", "archived_entries", "unarchived"):
                self._db.write(f"DELETE FROM {table}")
            self._db.write("INSERT INTO unarchived (entry) SELECT id FROM runs UNION ALL SELECT ?", ACCOUNTS)
