"""Brings back from the archive what the home lacks, or has only damaged, when it is needed."""

import errno
import os
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from raytrain.archive import contents
from raytrain.archive.checking import check
from raytrain.artifacts.checkpoints import MANIFEST, CheckpointFolder
from raytrain.errors import Damage, RaytrainError
from raytrain.home import Home
from raytrain.store import Store
from raytrain.store.archiving import Stored
from raytrain.utils.checksums import sha256_of
from raytrain.utils.files import link_or_copy
from raytrain.utils.scratch import scratch_name


class Fetcher:
    def __init__(self, home: Home, store: Store) -> None:
        self._home = home
        self._store = store

    def files(self, paths: Iterable[Path]) -> None:
        """Fetches those that only the archive has. Where the home has them, it costs a look at each."""
        for path in paths:
            if not path.exists() and (stored := self._store.archiving.file(self._home.name_of(path))):
                self._fetch(None, path, stored)

    def under(self, run_id: str, *folders: Path) -> None:
        archived = (self._home.root / name for name in self._store.archiving.files(run_id))
        self.files(path for path in archived if any(map(path.is_relative_to, folders)))

    def make_sound(self, run_id: str, place: Path, names: Collection[str] | None = None) -> None:
        """Returns once the home has a copy that passes `check`, and raises `Damage` if there is none."""
        archived: dict[Path, Stored] = {}
        for name, stored in self._store.archiving.files_under(self._home.name_of(place)).items():
            path = self._home.root / name
            if names is None or path.name in (*names, MANIFEST):
                archived[path] = stored
        if all(path.exists() for path in archived):
            with suppress(Damage):
                check(self._home, place, names)
                return
        faults: list[Damage] = []
        for path, stored in archived.items():
            if sha256_of(path) != stored.sha256:
                try:
                    self._fetch(run_id, path, stored)
                except Damage as damage:  # The file may not be needed, and the others still are.
                    faults.append(damage)
        try:
            check(self._home, place, names)
        except Damage as damage:
            raise Damage(f"{damage}, and {faults[0]}" if faults else str(damage)) from None

    def manifests(self, run_id: str) -> None:
        """A checkpoint is known by its manifest, so the home has one for each that the archive keeps."""
        folder = CheckpointFolder(self._home.checkpoints(run_id))
        archived = contents.archived_steps(self._home, self._store, run_id)
        for step in archived:
            # The newest comes first, since its manifest names the best one, which lasts too.
            with suppress(Damage):
                check(self._home, folder.path(step), names=())
                continue
            if step in contents.lasting_steps(self._home, self._store, run_id):
                with suppress(Damage):
                    self.make_sound(run_id, folder.path(step), names=())

    def put_in_place(self, run_id: str | None, sound: Path, path: Path, source: str) -> None:
        """Moves a checked file to `path`. A damaged one that is there is set aside, and the run says so."""
        if path.exists() and run_id:
            aside = self._home.place_for_damaged(path)
            # A link, and not a move, so that a reader of the path never finds it missing.
            link_or_copy(path, aside)
            self._store.history.warn_once(
                run_id,
                f"{self._home.name_of(path)} was damaged, and has been replaced from {source}. "
                f"The damaged file is now {self._home.name_of(aside)}",
            )
        sound.replace(path)

    def _fetch(self, run_id: str | None, path: Path, stored: Stored) -> None:
        from raytrain.archive.object_store import ObjectStore, stamp_of  # Arrow is slow to import.

        name = self._home.name_of(path)
        url = self._store.archiving.state().url
        if not url:
            raise RaytrainError(f"{name} is only in the archive, which is off: `up --archive` turns it on")
        if stored.size > shutil.disk_usage(self._home.root).free:  # Otherwise each try would fill the disk.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), name)
        fetched = self._home.scratch / scratch_name()
        try:
            ObjectStore(url).get(name, stored, fetched)
            path.parent.mkdir(parents=True, exist_ok=True)
            self.put_in_place(run_id, fetched, path, "the archive")
        finally:
            fetched.unlink(missing_ok=True)
        self._store.archiving.set_stamp(name, stamp_of(path))
