"""Who uploaded what. A file counts for a user only if they sent it: knowing its digest is not enough."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from raytrain.store.columns import from_json, to_json
from raytrain.utils.sqlite import Database


@dataclass(frozen=True)
class Bundle:
    """Uploaded files under the names that they had."""

    id: str
    owner: str
    files: dict[str, str]  # each name's digest
    used_at: float


class Uploads:
    def __init__(self, db: Database) -> None:
        self._db = db

    def add_file(self, owner: str, digest: str, size: int) -> None:
        self._db.write("INSERT OR REPLACE INTO uploads VALUES (?, ?, ?, ?)", owner, digest, size, time.time())

    def files(self, owner: str) -> dict[str, int]:
        """Each digest's size."""
        return dict(map(tuple, self._db.rows("SELECT digest, size FROM uploads WHERE owner = ?", owner)))

    def files_before(self, at: float) -> list[tuple[str, str]]:
        """Each one's owner and digest."""
        return [tuple(row) for row in self._db.rows("SELECT owner, digest FROM uploads WHERE at < ?", at)]

    def owners_of(self, digest: str) -> list[str]:
        return [row[0] for row in self._db.rows("SELECT owner FROM uploads WHERE digest = ?", digest)]

    def remove_file(self, owner: str, digest: str) -> None:
        self._db.write("DELETE FROM uploads WHERE owner = ? AND digest = ?", owner, digest)

    def add_bundle(self, bundle_id: str, owner: str, files: dict[str, str]) -> None:
        values = bundle_id, owner, to_json(files), time.time()
        self._db.write("INSERT OR REPLACE INTO bundles VALUES (?, ?, ?, ?)", *values)

    def bundle_ids(self, owner: str) -> list[str]:
        return [row[0] for row in self._db.rows("SELECT id FROM bundles WHERE owner = ?", owner)]

    def bundles(self, ids: Sequence[str] | None = None) -> list[Bundle]:
        sql = "SELECT * FROM bundles WHERE ? IS NULL OR id IN (SELECT value FROM json_each(?))"
        rows = self._db.rows(sql, *[None if ids is None else to_json(ids)] * 2)
        return [Bundle(row["id"], row["owner"], from_json(row["files"]), row["used_at"]) for row in rows]

    def remove_bundle(self, bundle_id: str) -> None:
        self._db.write("DELETE FROM bundles WHERE id = ?", bundle_id)
