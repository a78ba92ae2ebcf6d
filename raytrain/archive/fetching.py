"""Brings back files that are in the archive alone, when they are needed."""

import errno
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from raytrain.archive import contents
from raytrain.artifacts.checkpoints import CheckpointFolder
from raytrain.artifacts.uploads import lay_out
from raytrain.errors import Damage, RaytrainError
from raytrain.home import Home
from raytrain.store import Store


class Fetcher:
    """Where the home has the files, it costs a look at each."""

    def __init__(self, home: Home, store: Store) -> None:
        self._home, self._store = home, store

    def files(self, paths: Iterable[Path]) -> None:
        for path in paths:
            name = str(path.relative_to(self._home.root))
            if not path.exists() and (stored := self._store.archiving.file(name)):
                from raytrain.archive.object_store import ObjectStore, stamp_of

                if not (url := self._store.archiving.state().url):
                    raise RaytrainError(
                        f"{name} is only in the archive, which is off: `up --archive` turns it on"
                    )
                if stored.size > shutil.disk_usage(self._home.root).free:  # or each try would fill the disk
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), name)
                ObjectStore(url).get(name, stored, path)
                self._store.archiving.set_stamp(name, stamp_of(path))

    def under(self, run_id: str, *folders: Path) -> None:
        self.files(path for path in self._archived(run_id) if any(map(path.is_relative_to, folders)))

    def for_training(self, run_id: str) -> None:
        """A damaged checkpoint is left missing, so the run goes on from an earlier state."""
        home, checkpoints = self._home, CheckpointFolder(self._home.checkpoints(run_id))
        self.under(run_id, home.tokenizers, home.base_models, home.code, home.tasks, home.uploads)
        for bundle in contents.bundles_of(home, self._store, run_id):
            lay_out(home, bundle.id, bundle.files)
        for step in checkpoints.steps():
            try:
                self.under(run_id, checkpoints.path(step))
                break
            except Damage as damage:
                self._store.history.add_event(run_id, "warning", str(damage))

    def _archived(self, run_id: str) -> list[Path]:
        return [self._home.root / path for path in self._store.archiving.files(run_id)]
