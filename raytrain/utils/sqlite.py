"""SQLite in WAL mode, with numbered migrations and a connection for each thread."""

import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Self

from filelock import FileLock

from raytrain.errors import NewerFormat, RaytrainError

BUSY_SECONDS = 60


class Database:
    """`migrations[n]` is the SQL that takes the file from version n to n + 1."""

    def __init__(self, path: Path, migrations: Sequence[str]) -> None:
        self.path = path
        self._local = threading.local()
        self.before_commit: Callable[[], None] = lambda: None  # in each transaction that changed a row
        if self._version(len(migrations)) != len(migrations):
            with FileLock(f"{path}.lock"):
                self._migrate(migrations)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Once its last connection is closed, the file holds everything."""
        self._connection.close()
        del self._local.connection

    @property
    def _connection(self) -> sqlite3.Connection:
        if not hasattr(self._local, "connection"):
            opened = sqlite3.connect(self.path, timeout=BUSY_SECONDS, isolation_level=None)
            opened.row_factory = sqlite3.Row
            # SQLite's own lower() knows only ASCII.
            opened.create_function("casefold", 1, str.casefold, deterministic=True)
            opened.execute("PRAGMA foreign_keys = ON")
            self._local.connection = opened
        connection: sqlite3.Connection = self._local.connection
        return connection

    def _version(self, newest: int) -> int:
        try:
            version = int(self.value("PRAGMA user_version"))
        except sqlite3.DatabaseError as error:
            raise RaytrainError(f"{self.path} cannot be opened: {error}") from None
        if version > newest:
            raise NewerFormat(self.path, version, newest)
        return version

    def _migrate(self, migrations: Sequence[str]) -> None:
        if not self.value("SELECT count(*) FROM sqlite_schema"):
            with closing(sqlite3.connect(":memory:")) as empty:
                empty.deserialize(_empty_database(tuple(migrations)))
                empty.backup(self._connection)
        self._connection.execute("PRAGMA journal_mode = WAL")
        _apply(self._connection, migrations, self._version(len(migrations)))

    @contextmanager
    def transaction(self, *, durable: bool = True) -> Iterator[None]:
        """A durable one survives a power cut, and so does everything committed before it."""
        connection = self._connection
        if connection.in_transaction:
            yield
            return
        connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        connection.execute("BEGIN IMMEDIATE")
        changes = connection.total_changes
        try:
            yield
            if connection.total_changes != changes:
                self.before_commit()
            connection.commit()
        finally:
            connection.rollback()

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Reads inside it see one moment, and block no writer."""
        connection = self._connection
        if connection.in_transaction:
            yield
            return
        connection.execute("BEGIN")
        try:
            yield
        finally:
            connection.rollback()

    def define(self, name: str, function: Callable[..., Any]) -> None:
        """For this thread's queries, until the name is defined again."""
        self._connection.create_function(name, -1, function, deterministic=True)

    def write(self, sql: str, *values: Any) -> int:
        with self.transaction():
            return self._connection.execute(sql, values).rowcount

    def write_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        with self.transaction():
            self._connection.executemany(sql, rows)

    def rows(self, sql: str, *values: Any) -> list[sqlite3.Row]:
        return self._connection.execute(sql, values).fetchall()

    def each(self, sql: str, *values: Any) -> Iterator[sqlite3.Row]:
        """For more rows than memory should hold."""
        return self._connection.execute(sql, values)

    def value(self, sql: str, *values: Any) -> Any:
        """The first column of the first row, or None."""
        rows = self.rows(sql, *values)
        return rows[0][0] if rows else None


def _apply(connection: sqlite3.Connection, migrations: Sequence[str], version: int) -> None:
    for number, script in enumerate(migrations[version:], start=version + 1):
        try:
            connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")
        finally:
            connection.rollback()


@cache
def _empty_database(migrations: tuple[str, ...]) -> bytes:
    """Each entry of the archive is a new database, and the migrations would be most of the work on it."""
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as connection:
        connection.execute("PRAGMA foreign_keys = ON")
        _apply(connection, migrations, 0)
        return connection.serialize()
