"""Brings the archive up to the store, an entry at a time. If that breaks off, the last entry holds."""

import gzip
import io
import logging
import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from raytrain.archive import contents
from raytrain.archive.entries import (
    ARCHIVE_VERSION,
    MARKER,
    Entry,
    entry_path,
    folder_of,
    generations,
    read_marker,
    rows_path,
    sealed,
    write_marker,
)
from raytrain.archive.fetching import Fetcher
from raytrain.archive.lease import ArchiveInUse, ArchiveLease, LeaseHolder
from raytrain.archive.object_store import ObjectStore, stamp_of
from raytrain.archive.surveying import Standing, examine, listed, resend_what_is_missing, survey
from raytrain.artifacts.checkpoints import MANIFEST, CheckpointFolder, manifest_of, verify
from raytrain.errors import Damage, NewerFormat, Outage
from raytrain.home import Home
from raytrain.store import Store
from raytrain.store.archiving import ACCOUNTS, Stored
from raytrain.utils.checksums import sha256_of
from raytrain.utils.files import link_or_copy
from raytrain.utils.scratch import scratch_folder

log = logging.getLogger(__name__)

PAUSE_FACTOR = 2  # a run that checkpoints all the time keeps the link busy for a third of it
FAULT_PAUSE_SECONDS = 60.0
Files = dict[str, Stored]


class Sender:
    def __init__(
        self, home: Home, store: Store, url: str, heartbeat: Callable[[int], None] = lambda _: None
    ) -> None:
        """`heartbeat` is told the size of what is about to be sent."""
        self._heartbeat = heartbeat
        self._home = home
        self._store = store
        self._url = url
        self._archiving = store.archiving
        self._objects: ObjectStore | None = None
        self._refusal: tuple[LeaseHolder | None, str] | None = None

    def send_all_that_is_due(self) -> None:
        began = time.time()
        trouble = None
        due = self._archiving.due(math.inf if self._store.cluster.is_stopping() else began)
        if not due:
            return
        try:
            self._heartbeat(0)
            objects = self._objects = self._objects or ObjectStore(self._url)
            self._hold_the_lease(objects)
            for name, changes in due:
                trouble = self._try(objects, name, changes) or trouble
        except (Outage, NewerFormat) as error:
            trouble = str(error)
        self._archiving.change_state(trouble=trouble, tried_at=began)

    def _hold_the_lease(self, objects: ObjectStore) -> None:
        """`up` takes it, unless the archive was away. A running service cannot take in another's entries."""
        marker = read_marker(objects)
        if not marker:  # This happens when a share is not mounted.
            raise Outage(f"the archive {self._url} is gone: it has no {MARKER}")
        if marker.id != self._archiving.state().id:
            raise Outage(f"another archive is now at {self._url}: `raytrain down` and `up` join it")
        lease = ArchiveLease(self._home, self._store, objects)
        holder = lease.holder()
        if lease.is_ours(holder):
            return
        lease.require_free(holder)
        if self._refusal and self._refusal[0] == holder:  # Nobody has written since, and a survey is slow.
            raise ArchiveInUse(self._refusal[1])
        sizes = objects.listing("")
        with scratch_folder(self._home.scratch) as scratch:
            findings = survey(self._store, objects, sizes, scratch)
        theirs = [name for name, each in findings.items() if each.standing in _ANOTHER_HOMES]
        if theirs:
            self._refusal = (holder, _newer_entries(theirs))
            raise ArchiveInUse(self._refusal[1])
        if marker.version < ARCHIVE_VERSION:
            write_marker(objects, marker.id)
        lease.take()
        resend_what_is_missing(self._store, self._home.root, sizes)

    def _try(self, objects: ObjectStore, name: str, changes: int) -> str | None:
        began = time.monotonic()
        try:
            with scratch_folder(self._home.scratch) as scratch:
                _Upload(self._home, self._store, objects, name, scratch, self._heartbeat).run()
        except Outage:
            raise
        except Exception as error:  # one bad entry must not hold up the others
            log.exception("%s was not archived", name)
            self._archiving.put_off(name, FAULT_PAUSE_SECONDS)
            return f"{name} was not archived: {error}"
        self._archiving.note_sent(name, changes, PAUSE_FACTOR * (time.monotonic() - began))
        return None


_ANOTHER_HOMES = (Standing.NEWER, Standing.DIVERGED)


def _newer_entries(names: list[str]) -> str:
    return f"another home has written newer entries of {listed(names)}: `raytrain down` and `up` take them in"


class _Upload:
    """One new entry of a run or of the accounts, and then the removal of what it replaces."""

    def __init__(
        self,
        home: Home,
        store: Store,
        objects: ObjectStore,
        name: str,
        scratch: Path,
        heartbeat: Callable[[int], None],
    ) -> None:
        self._home = home
        self._store = store
        self._archiving = store.archiving
        self._objects = objects
        self._name = name
        self._scratch = scratch
        self._heartbeat = heartbeat
        self._lease = ArchiveLease(home, store, objects)
        self._fetcher = Fetcher(home, store)

    def run(self) -> None:
        name = self._name
        self._heartbeat(0)
        self._lease.require()
        earlier = generations(self._objects.listing(folder_of(name))).get(name, [])
        self._adopt(earlier)
        if name != ACCOUNTS and not self._store.runs.exists(name):
            self._remove_all_but(set())
            self._archiving.forget_entry(name)
            return
        began = time.time()
        known = self._archiving.known_entry(name)
        generation = 1 + max([known.generation if known else 0, *(number for number, _ in earlier)])
        entry = self._entry(rows_path(name, generation))
        path = entry_path(name, generation)
        self._lease.require()
        self._put(path, io.BytesIO(sealed(entry)))
        self._archiving.note_entry(name, generation, began)
        self._remove_all_but({path, *entry.files})

    def _adopt(self, earlier: list[tuple[int, str]]) -> None:
        """The entries that are there become this home's to replace, if it has all that they have."""
        finding = examine(self._store, self._objects, self._name, earlier, self._scratch)
        if finding.standing in _ANOTHER_HOMES:
            raise ArchiveInUse(_newer_entries([self._name]))
        if finding.standing is Standing.OURS:
            for generation, path in earlier:
                self._archiving.note_writes(self._name, [path, rows_path(self._name, generation)])

    def _entry(self, rows: str) -> Entry:
        files: Files = {}
        manifests: dict[str, str] = {}
        created_at = 0.0
        if self._name == ACCOUNTS:
            extract = self._scratch / "store.db"
            self._store.extracts.write(ACCOUNTS, extract)
        else:
            self._fetcher.manifests(self._name)
            snapshot, lasting = self._snapshot()
            extract = snapshot / "store.db"
            files = self._checkpoints(CheckpointFolder(snapshot), lasting)
            manifests = self._manifests(files, snapshot)
            files |= self._inputs() | self._outputs()
            created_at = self._store.views.get(self._name).created_at
        with extract.open("rb") as plain, gzip.open(self._scratch / "store.gz", "wb", 1) as packed:
            shutil.copyfileobj(plain, packed)
        with (self._scratch / "store.gz").open("rb") as file:
            files[rows] = self._put(rows, file)
        return Entry(created_at, str(self._home.root), rows, files, manifests)

    def _snapshot(self) -> tuple[Path, list[int]]:
        """A folder with links to the checkpoints and an extract of the store, and the steps that last.

        The checkpoints are linked first, so that the curve reaches them.
        """
        run_id = self._name
        checkpoints = CheckpointFolder(self._home.checkpoints(run_id))
        while True:
            snapshot = Path(tempfile.mkdtemp(dir=self._scratch))
            finished_at = self._store.views.get(run_id).finished_at
            steps = checkpoints.steps()
            lasting = contents.lasting_steps(self._home, self._store, run_id)
            try:
                for step in steps:
                    links = CheckpointFolder(snapshot).path(step)
                    links.mkdir()
                    for path in checkpoints.path(step).iterdir():
                        link_or_copy(path, links / path.name)
            except FileNotFoundError:  # It was rotated away.
                continue
            if checkpoints.steps() != steps:
                continue
            self._store.extracts.write(run_id, snapshot / "store.db")
            if self._store.views.get(run_id).finished_at == finished_at:
                return snapshot, lasting

    def _checkpoints(self, links: CheckpointFolder, lasting: list[int]) -> Files:
        """Those that last. While the newest is not whole, every older one that there is may be needed too."""
        archived = contents.archived_steps(self._home, self._store, self._name)
        steps = sorted({*links.steps(), *archived}, reverse=True)
        files: Files = {}
        is_newest_whole = True
        for step in steps:
            if step in lasting or not is_newest_whole:
                sent, is_whole = self._checkpoint(step, links.path(step))
                files |= sent
                if step == steps[0]:
                    is_newest_whole = is_whole
        return files

    def _checkpoint(self, step: int, links: Path) -> tuple[Files, bool]:
        """What the archive now has of it, and whether that is all. A damaged file never replaces a copy."""
        folder = self._home.name_of(CheckpointFolder(self._home.checkpoints(self._name)).path(step))
        files = self._archiving.files_under(folder)
        try:
            names = [*manifest_of(links).files, MANIFEST]
        except Damage as damage:
            if not files:
                self._warn(f"{folder} cannot be archived: {damage}")
            return files, False
        changed = [name for name in names if self._has_changed(files.get(f"{folder}/{name}"), links / name)]
        sound = []
        for name in changed:
            try:
                verify(links, [name])
                sound.append(name)
            except Damage as damage:
                if f"{folder}/{name}" not in files:
                    self._warn(f"{folder} is not whole in the archive: {damage}")
        archived_manifest = files.get(f"{folder}/{MANIFEST}")
        if archived_manifest and archived_manifest.sha256 != sha256_of(links / MANIFEST):
            # The step has been written again, and the two must not be mixed.
            try:
                verify(links)
            except Damage:
                return files, False
        for name in sound:
            files[f"{folder}/{name}"] = self._send(f"{folder}/{name}", links / name)
        return files, all(f"{folder}/{name}" in files for name in names)

    def _has_changed(self, known: Stored | None, source: Path) -> bool:
        return known is None or (source.exists() and known.stamp != stamp_of(source))

    def _manifests(self, files: Files, snapshot: Path) -> dict[str, str]:
        texts = {}
        for path, stored in files.items():
            link = snapshot / Path(path).parent.name / MANIFEST
            if Path(path).name != MANIFEST:
                continue
            if sha256_of(link) == stored.sha256:
                texts[path] = link.read_text()
                continue
            with suppress(Damage):
                self._objects.verify(path, stored)
                texts[path] = self._objects.read(path).decode()
        return texts

    def _inputs(self) -> Files:
        """They are named by their content and shared among runs, so each is checked and sent once."""
        home = self._home
        files: Files = {}
        places = [
            *contents.stored_inputs(home, self._store, self._name),
            *contents.uploaded_inputs(home, self._store, self._name),
        ]
        for place in places:
            files |= self._archiving.files_under(home.name_of(place))
            local = [place] if place.is_file() else place.glob("[!.]*")
            unsent = [path for path in local if home.name_of(path) not in files]
            if not unsent:
                continue
            try:
                self._fetcher.make_sound(self._name, place)
            except Damage as damage:
                self._warn(f"{home.name_of(place)} cannot be archived: {damage}")
                continue
            for path in unsent:
                files[home.name_of(path)] = self._send(home.name_of(path), path)
        self._archiving.add_files(self._name, files)
        return files

    def _outputs(self) -> Files:
        folder = self._home.outputs(self._name)
        files = self._archiving.files_under(self._home.name_of(folder))
        if self._store.runs.state(self._name).is_final:
            for path in folder.glob("[!.]*"):
                name = self._home.name_of(path)
                if self._has_changed(files.get(name), path):
                    files[name] = self._send(name, path)
        return files

    def _send(self, path: str, source: Path) -> Stored:
        """A copy that has the same content is left alone, since an upload over it could break off."""
        stored = self._archiving.file(path)
        stamp = stamp_of(source)
        if stored is None or stored.sha256 != sha256_of(source):
            with source.open("rb") as file:
                stored = self._put(path, file)
        stored = stored._replace(stamp=stamp)
        self._archiving.add_files(self._name, {path: stored})
        return stored

    def _put(self, path: str, file: BinaryIO) -> Stored:
        """It is read back at once, because other copies are deleted on the strength of it."""
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        self._heartbeat(2 * size)
        self._archiving.note_writes(self._name, [path])
        stored = self._objects.put(path, file)
        self._objects.verify(path, stored)
        return stored

    def _remove_all_but(self, kept: set[str]) -> None:
        """Only what this home wrote or took in. Older entries go first, so none is ever without its files."""
        unwanted = [path for path in self._archiving.own_paths(self._name) if path not in kept]
        if not unwanted:
            return
        self._lease.require()
        # An entry that could not be read may need any of the files that runs share.
        knows_every_entry = not self._archiving.state().unread
        for path in sorted(unwanted, key=lambda path: not generations([path])):
            is_its_own = path.startswith(f"{folder_of(self._name)}/")
            if is_its_own or (knows_every_entry and not self._archiving.is_shared(self._name, path)):
                self._heartbeat(0)
                self._objects.remove(path)
            self._archiving.forget_file(self._name, path)

    def _warn(self, message: str) -> None:
        self._store.history.warn_once(self._name, message)
