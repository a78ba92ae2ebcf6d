"""Gets a worker its shards: in place beside the cache, or copied once to each other node."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from filelock import FileLock

from raytrain.data.cache.index import shard_path
from raytrain.data.cache.shards import DamagedShard, Shard, ShardInfo, map_shard
from raytrain.data.loading.loader import Layout
from raytrain.utils.files import make_private_folder, write_atomically

POLL_SECONDS = 0.1
_LOCKS = 16


class CacheAccess(Protocol):
    def layout(self, key: str, tokens: int, shards: int) -> Layout: ...

    def repair(self, key: str, number: int) -> None: ...

    def fetch(self, key: str, number: int) -> bytes: ...


class InPlaceSupply:
    """For a worker on the cache's own node. `waiting` is called while tokens are missing."""

    def __init__(self, access: CacheAccess, root: Path, waiting: Callable[[], None]) -> None:
        self._access = access
        self._root = root
        self._waiting = waiting

    def layout(self, key: str, tokens: int, shards: int) -> Layout:
        while not (layout := self._access.layout(key, tokens, shards)).meets(tokens, shards):
            self._waiting()
            time.sleep(POLL_SECONDS)
        return layout

    def shard(self, key: str, number: int, info: ShardInfo) -> Shard:
        path = shard_path(self._root, key, number)
        with suppress(DamagedShard):
            return map_shard(path, info.checksum)
        self._access.repair(key, number)
        return map_shard(path, info.checksum)


class CopyingSupply(InPlaceSupply):
    """For other nodes. Copies are named by checksum, and the oldest go when they pass the budget."""

    def __init__(
        self, access: CacheAccess, root: Path, waiting: Callable[[], None], budget_bytes: int
    ) -> None:
        super().__init__(access, root, waiting)
        self._budget_bytes = budget_bytes
        self._copied_bytes = budget_bytes  # so that the first copy looks at the folder
        make_private_folder(root)

    def shard(self, key: str, number: int, info: ShardInfo) -> Shard:
        path = self._root / f"{info.checksum}.arrow"
        # The lock makes a node's other workers wait for one copy instead of fetching their own.
        with FileLock(self._root / f"{int(info.checksum, 16) % _LOCKS}.lock"):
            with suppress(DamagedShard, FileNotFoundError):
                os.utime(path)
                return map_shard(path, info.checksum)
            self._make_room(info.file_bytes)
            write_atomically(path, self._access.fetch(key, number))
            return map_shard(path, info.checksum)

    def _make_room(self, size: int) -> None:
        self._copied_bytes += size
        if self._copied_bytes < self._budget_bytes // 50:
            return
        self._copied_bytes = 0
        copies = []
        for path in self._root.glob("*.arrow"):
            with suppress(FileNotFoundError):
                copies.append((path.stat().st_mtime, path.stat().st_size, path))
        excess = sum(size for _, size, _ in copies) + size - self._budget_bytes
        for _, size, path in sorted(copies):
            if excess > 0:
                path.unlink(missing_ok=True)  # a worker that has it mapped keeps its pages
                excess -= size
