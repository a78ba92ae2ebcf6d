"""Slow work is done once, also when several runs ask at the same moment."""

import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from weakref import WeakValueDictionary

from raytrain.data.cache.index import CacheIndex
from raytrain.data.sources.listing import find
from raytrain.data.sources.recipes import digest_file
from raytrain.errors import DataError


class Memos:
    def __init__(self, index: CacheIndex) -> None:
        self._index = index
        self._locks: WeakValueDictionary[str, threading.Condition] = WeakValueDictionary()
        self._locks_guard = threading.Lock()

    def lock_of(self, name: str) -> threading.Condition:
        with self._locks_guard:
            return self._locks.setdefault(name, threading.Condition())

    def once(
        self,
        name: str,
        work: Callable[[], str],
        stamp: str = "",
        still_holds: Callable[[str], bool] = lambda _: True,
    ) -> str:
        with self.lock_of(name):
            value = self._index.recall(name, stamp)
            if value is None or not still_holds(value):
                value = work()
                self._index.remember(name, value, stamp)
            return value

    def digest(self, path: str, stamp: str) -> str:
        def work() -> str:
            value = digest_file(path)
            after = find(path)
            if after is None or after.stamp != stamp:
                raise DataError(f"{path} is being written to; submit again when it is finished")
            return value

        # An S3 stamp has whole seconds, which is too coarse to trust, and an ETag is cheap.
        return digest_file(path) if path.startswith("s3://") else self.once(f"file:{path}", work, stamp)

    def digests(self, paths: Iterable[Path]) -> list[tuple[str, str]]:
        files = filter(None, (find(str(path)) for path in paths))
        return [(Path(file.path).name, self.digest(file.path, file.stamp)) for file in files]
