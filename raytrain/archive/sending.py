"""Brings the archive up to the store, an entry at a time. If that breaks off, the last entry holds."""

import gzip
import logging
import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from raytrain.archive import contents
from raytrain.archive.entries import MARKER, Entry, folder_of, generations, read_marker, write_entry
from raytrain.archive.object_store import ObjectStore, stamp_of
from raytrain.artifacts.checkpoints import MANIFEST, CheckpointFolder, open_verified
from raytrain.errors import NewerFormat, Outage
from raytrain.home import Home
from raytrain.store import Store
from raytrain.store.archiving import ACCOUNTS, Stored
from raytrain.utils.files import link_or_copy
from raytrain.utils.scratch import scratch_folder

log = logging.getLogger(__name__)

PAUSE_FACTOR = 2  # a run that checkpoints all the time keeps the link busy for a third of it
FAULT_PAUSE_SECONDS = 60.0


class Sender:
    def __init__(
        self, home: Home, store: Store, url: str, heartbeat: Callable[[int], None] = lambda _: None
    ) -> None:
        """`heartbeat` is told the size of what is about to be sent."""
        self._heartbeat = heartbeat
        self._home, self._store, self._url = home, store, url
        self._archiving = store.archiving
        self._connected: ObjectStore | None = None

    @property
    def _objects(self) -> ObjectStore:
        self._heartbeat(0)
        self._connected = self._connected or ObjectStore(self._url)
        return self._connected

    def send_all_that_is_due(self) -> None:
        began, trouble = time.time(), None
        due = self._archiving.due(math.inf if self._store.cluster.is_stopping() else began)
        try:
            if due and not read_marker(self._objects):  # as when a share is not mounted
                raise Outage(f"the archive {self._url} is gone: it has no {MARKER}")
            for name, changes in due:
                trouble = self._try(name, changes) or trouble
        except (Outage, NewerFormat) as error:
            trouble = str(error)
        if due:
            self._archiving.change_state(trouble=trouble, tried_at=began)

    def _try(self, name: str, changes: int) -> str | None:
        began = time.monotonic()
        try:
            with scratch_folder(self._home.scratch) as scratch:
                self._send(name, scratch)
        except Outage:
            raise
        except Exception as error:  # one bad entry must not hold up the others
            log.exception("%s was not archived", name)
            self._archiving.put_off(name, FAULT_PAUSE_SECONDS)
            return f"{name} was not archived: {error}"
        self._archiving.note_sent(name, changes, PAUSE_FACTOR * (time.monotonic() - began))
        return None

    def _send(self, name: str, scratch: Path) -> None:
        present = self._objects.listing(folder_of(name))
        earlier = generations(present).get(name, [])
        if name != ACCOUNTS and not self._store.runs.exists(name):
            self._clear(name, [*(path for _, path in earlier), *present], kept=set())
            return
        generation, sources = earlier[0][0] + 1 if earlier else 1, self._gather(name, scratch)
        rows = f"{folder_of(name)}/store-{generation}.db.gz"
        files = {path: self._stored(name, path, source) for path, source in sources.items()}
        with (scratch / "store.db").open("rb") as plain, gzip.open(scratch / "store.gz", "wb", 1) as packed:
            shutil.copyfileobj(plain, packed)
        with (scratch / "store.gz").open("rb") as file:
            files[rows] = self._put(rows, file)
        manifests = {path: source.read_text() for path, source in sources.items() if source.name == MANIFEST}
        created_at = 0.0 if name == ACCOUNTS else self._store.views.get(name).created_at
        entry = Entry(created_at, str(self._home.root), rows, files, manifests)
        kept = {write_entry(self._objects, name, generation, entry), *files}
        self._clear(name, [*(path for _, path in earlier), *present], kept)

    def _gather(self, name: str, scratch: Path) -> dict[str, Path]:
        """Where to read each file. Checkpoints are linked first, so that the curve reaches them."""
        home, store = self._home, self._store
        if name == ACCOUNTS:
            store.extracts.write(name, scratch / "store.db")
            return {}
        while True:
            attempt = Path(tempfile.mkdtemp(dir=scratch))
            before = store.views.get(name)
            try:
                sources = self._link_checkpoints(name, attempt)
            except FileNotFoundError:  # it was rotated away
                continue
            store.extracts.write(name, attempt / "store.db")
            if store.views.get(name).finished_at == before.finished_at:
                break
        (attempt / "store.db").rename(scratch / "store.db")
        known = [home.root / path for path in self._archiving.files(name)]
        folders = [*contents.stored_inputs(home, store, name), *[home.outputs(name)] * before.state.is_final]
        paths = [
            *(path for folder in folders for path in folder.glob("[!.]*")),
            *(path for path in known if path.parent in folders),
            *contents.uploaded_inputs(home, store, name),
        ]
        return sources | {str(path.relative_to(home.root)): path for path in paths}

    def _link_checkpoints(self, run_id: str, scratch: Path) -> dict[str, Path]:
        folder, sources = CheckpointFolder(self._home.checkpoints(run_id)), {}
        for step in contents.lasting_steps(self._home, self._store, run_id):
            (scratch / str(step)).mkdir()
            for path in contents.checkpoint_files(folder.path(step)):
                link = sources[str(path.relative_to(self._home.root))] = scratch / str(step) / path.name
                if path.exists():
                    link_or_copy(path, link)
            folder.path(step).stat()
        return sources

    def _stored(self, name: str, path: str, source: Path) -> Stored:
        known = self._archiving.file(path)
        is_by_content = not path.startswith("runs/")
        if not known or (source.exists() and not is_by_content and known.stamp != stamp_of(source)):
            is_sealed = source.name != MANIFEST and source.with_name(MANIFEST).exists()
            with open_verified(source.parent, source.name) if is_sealed else source.open("rb") as file:
                known = self._put(path, file)._replace(stamp=stamp_of(source))
        self._archiving.add_files(name, {path: known})
        return known

    def _put(self, path: str, file: BinaryIO) -> Stored:
        objects = self._objects
        self._heartbeat(os.fstat(file.fileno()).st_size)
        return objects.put(path, file)

    def _clear(self, name: str, present: list[str], kept: set[str]) -> None:
        """Older entries go first, so that none is ever without its files."""
        for path in dict.fromkeys([*present, *self._archiving.files(name)]):
            if path not in kept:
                is_shared = self._archiving.is_shared(name, path)
                self._archiving.forget_file(name, path)
                if not is_shared:
                    self._objects.remove(path)
