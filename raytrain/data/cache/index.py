"""What the cache holds. A shard exists once it has a row here; its file is written first."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from raytrain.data.cache.cutting import Cursor, Cut
from raytrain.data.cache.shards import EncodedShard, ShardInfo, ShardReport
from raytrain.data.loading.loader import Layout
from raytrain.data.sources.recipes import Corpus
from raytrain.utils.files import write_atomically
from raytrain.utils.sqlite import Database

MIGRATIONS = [
    """
    CREATE TABLE entries (
        key TEXT PRIMARY KEY,
        source TEXT NOT NULL,
        tokenizer TEXT,
        source_bytes INTEGER,  -- of text; NULL where the files' sizes do not tell
        next_shard_at TEXT,  -- a cursor; NULL once the entry is complete
        used_at REAL NOT NULL,
        hits INTEGER NOT NULL DEFAULT 0,
        shards_built INTEGER NOT NULL DEFAULT 0,
        transfers INTEGER NOT NULL DEFAULT 0,
        trouble TEXT
    );
    CREATE TABLE shards (
        key TEXT NOT NULL REFERENCES entries ON DELETE CASCADE,
        number INTEGER NOT NULL,
        begins_at TEXT NOT NULL,
        train_tokens INTEGER NOT NULL,
        validation_tokens INTEGER NOT NULL,
        text_bytes INTEGER NOT NULL,
        file_bytes INTEGER NOT NULL,
        max_id INTEGER NOT NULL,
        checksum TEXT NOT NULL,
        cut_examples INTEGER NOT NULL,
        PRIMARY KEY (key, number)
    ) WITHOUT ROWID;
    -- Results that are slow to work out: file digests, tokenizer ids, sizes of corpora.
    CREATE TABLE memos (name TEXT PRIMARY KEY, stamp TEXT NOT NULL, value TEXT NOT NULL) WITHOUT ROWID
    """,
    "ALTER TABLE shards ADD COLUMN report TEXT",
]


@dataclass(frozen=True)
class EntrySummary:
    key: str
    source: str
    tokenizer: str | None
    complete: bool
    used_at: float
    hits: int
    shards_built: int
    transfers: int
    trouble: str | None
    shards: int
    tokens: int
    text_bytes: int
    file_bytes: int
    source_bytes: int | None

    @property
    def expected_tokens(self) -> int | None:
        """Of the whole source, going by the part that is done."""
        if not (self.source_bytes and self.text_bytes):
            return None
        return max(self.tokens, self.tokens * self.source_bytes // self.text_bytes)


class EntryRemoved(Exception):
    """The entry went away while it was being built."""


def shard_path(cache: Path, key: str, number: int) -> Path:
    return cache / "entries" / key / f"{number:06d}.arrow"


class CacheIndex:
    def __init__(self, root: Path) -> None:
        self.root = root
        (root / "entries").mkdir(parents=True, exist_ok=True)
        self._db = Database(root / "index.db", MIGRATIONS)

    def open_entry(self, key: str, corpus: Corpus, tokenizer: str | None, *, new_user: bool) -> None:
        """Make the entry if it is not there. A new user of one that is there counts as a hit."""
        self._db.write(
            "INSERT INTO entries (key, source, tokenizer, source_bytes, next_shard_at, used_at) "
            "VALUES (?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (key) DO UPDATE SET used_at = excluded.used_at, hits = hits + ?",
            key,
            corpus.location,
            tokenizer,
            corpus.plain_bytes,
            _encode(Cursor()),
            time.time(),
            new_user,
        )

    def layout(self, key: str) -> Layout:
        with self._db.snapshot():
            rows = self._db.rows("SELECT * FROM shards WHERE key = ? ORDER BY number", key)
            complete = self._db.value("SELECT next_shard_at IS NULL FROM entries WHERE key = ?", key)
        return Layout([_shard_info(row[3:-1], row[-1]) for row in rows], bool(complete))

    def cursor(self, key: str, number: int) -> Cursor:
        """Where a finished shard, or the next one to be built, begins."""
        text = self._db.value(
            "SELECT coalesce((SELECT begins_at FROM shards WHERE key = entries.key AND number = ?), "
            "next_shard_at) FROM entries WHERE key = ?",
            number,
            key,
        )
        if text is None:
            raise EntryRemoved(key)
        return msgspec.json.decode(text, type=Cursor)

    def add_shard(self, key: str, cut: Cut, shard: EncodedShard) -> None:
        self.write_shard_file(key, cut.number, shard)
        with self._db.transaction():
            moved_on = self._db.write(
                "UPDATE entries SET next_shard_at = ?, trouble = NULL WHERE key = ? AND next_shard_at = ?",
                cut.following and _encode(cut.following),
                key,
                _encode(cut.start),
            )
            if not moved_on:
                raise EntryRemoved(key)
            self._db.write(
                "INSERT INTO shards VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                key,
                cut.number,
                _encode(cut.start),
                *astuple(shard.info)[:-1],
                None if shard.info.report == ShardReport() else _encode(shard.info.report),
            )

    def write_shard_file(self, key: str, number: int, shard: EncodedShard) -> None:
        path = shard_path(self.root, key, number)
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, shard.content)
        with self._db.transaction(durable=False):
            self._db.write("UPDATE entries SET shards_built = shards_built + 1 WHERE key = ?", key)

    def count_transfer(self, key: str) -> None:
        with self._db.transaction(durable=False):
            self._db.write("UPDATE entries SET transfers = transfers + 1 WHERE key = ?", key)

    def set_trouble(self, key: str, trouble: str | None) -> None:
        self._db.write("UPDATE entries SET trouble = ? WHERE key = ?", trouble, key)

    def touch(self, keys: set[str]) -> None:
        self._db.write_many(
            "UPDATE entries SET used_at = ? WHERE key = ?", [(time.time(), key) for key in keys]
        )

    def summaries(self) -> list[EntrySummary]:
        """Most recently used first."""
        rows = self._db.rows(
            "SELECT key, source, tokenizer, next_shard_at IS NULL, used_at, hits, shards_built, transfers,"
            " trouble, count(number), coalesce(sum(train_tokens), 0), coalesce(sum(text_bytes), 0),"
            " coalesce(sum(file_bytes), 0), source_bytes "
            "FROM entries LEFT JOIN shards USING (key) GROUP BY key ORDER BY used_at DESC"
        )
        return [EntrySummary(*row) for row in rows]

    def remove(self, key: str) -> None:
        folder = shard_path(self.root, key, 0).parent
        self._db.write("DELETE FROM entries WHERE key = ?", key)
        shutil.rmtree(folder, ignore_errors=True)

    def remove_strays(self) -> None:
        """Files that a killed build left without a row."""
        counts = {entry.key: entry.shards for entry in self.summaries()}
        for folder in (self.root / "entries").iterdir():
            if folder.name not in counts:
                shutil.rmtree(folder, ignore_errors=True)
                continue
            for file in folder.iterdir():
                if not file.stem.isdecimal() or int(file.stem) >= counts[folder.name]:
                    file.unlink(missing_ok=True)

    def recall(self, name: str, stamp: str = "") -> str | None:
        value: str | None = self._db.value(
            "SELECT value FROM memos WHERE name = ? AND stamp = ?", name, stamp
        )
        return value

    def remember(self, name: str, value: str, stamp: str = "") -> None:
        with self._db.transaction(durable=False):
            self._db.write("INSERT OR REPLACE INTO memos VALUES (?, ?, ?)", name, stamp, value)


def _encode(value: Cursor | ShardReport) -> str:
    return msgspec.json.encode(value).decode()


def _shard_info(numbers: Sequence[Any], report: str | None) -> ShardInfo:
    info = ShardInfo(*numbers)
    return replace(info, report=msgspec.json.decode(report, type=ShardReport)) if report else info
