"""Garbage collection. A copy is deleted only once the copy that stays has been read back."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from raytrain.archive import contents
from raytrain.artifacts.checkpoints import MANIFEST, CheckpointFolder, verify
from raytrain.data.base_models import kept_as
from raytrain.errors import Damage
from raytrain.home import Home
from raytrain.store import Store
from raytrain.types.lifecycle import State
from raytrain.types.runs import Run
from raytrain.types.status import Removal
from raytrain.utils.files import size_of
from raytrain.utils.scratch import scratch_name

LEFTOVER_SECONDS = 86400  # A younger folder may still be being written.
Disposal = tuple[Removal, Callable[[], object]]  # what to tell the user, and the call that deletes it


class SpareSteps(NamedTuple):
    """The steps of a run's checkpoints that the home can do without."""

    older: list[int]  # A sound newer one stays.
    archived: list[int]  # A sound copy stays in the archive.


class Collector:
    """Given an owner, it collects only that owner's runs and uploads."""

    def __init__(self, home: Home, store: Store, keep_days: float, owner: str | None) -> None:
        self._home = home
        self._store = store
        self._owner = owner
        self._cutoff = time.time() - keep_days * 86400
        self._trash: list[Path] = []

    def collect(self, *, dry_run: bool) -> list[Removal]:
        removals = []
        for run in self._store.views.search(owner=self._owner):
            if self._is_expired(run):
                spare = self._spare_steps(run.id)
                removals += self._dispose(self._run_files(run, spare), dry_run=dry_run)
        removals += self._dispose(self._unused_uploads(), dry_run=dry_run)
        if self._owner is None:
            removals += self._dispose(self._leftovers(), dry_run=dry_run)
        return removals

    def _dispose(self, disposals: Iterator[Disposal], *, dry_run: bool) -> list[Removal]:
        """The generator runs in the transaction, so that no run comes to need a file while it is removed."""
        removals = []
        try:
            with self._store.transaction():
                for removal, remove in list(disposals):
                    removals.append(removal)
                    if not dry_run:
                        remove()
        finally:
            while self._trash:
                _delete(self._trash.pop())
        return removals

    def _disposal(self, run_id: str | None, what: str, *paths: Path) -> Disposal:
        return Removal(run_id, what, sum(map(size_of, paths))), partial(self._move_to_trash, *paths)

    def _move_to_trash(self, *paths: Path) -> None:
        """Deleting takes time, so under the store's lock files are only renamed."""
        for path in paths:
            if os.path.lexists(path):
                self._trash.append(path.rename(self._home.root / scratch_name()))

    def _is_expired(self, run: Run) -> bool:
        return run.finished_at is not None and run.finished_at <= self._cutoff

    # Checkpoints

    def _spare_steps(self, run_id: str) -> SpareSteps:
        """It reads whole checkpoints, from the archive too, so never call it under the store's lock."""
        folder = CheckpointFolder(self._home.checkpoints(run_id))
        steps = folder.steps()
        if not steps:
            return SpareSteps(older=[], archived=[])
        lasting = contents.lasting_steps(self._home, self._store, run_id)
        older = [step for step in steps if step not in lasting]
        local = [step for step in steps if step in lasting and _local_files(folder.path(step))]
        newest = lasting[0]
        archived = self._sound_in_the_archive(run_id, {*local, newest} if older else set(local))
        if older and newest not in archived and not self._verify_or_warn(run_id, folder, newest):
            older = []
        if newest < (self._store.runs.saved_step(run_id) or 0):  # The run's real newest one is missing.
            older = []
        return SpareSteps(older=older, archived=[step for step in local if step in archived])

    def _verify_or_warn(self, run_id: str, folder: CheckpointFolder, step: int) -> bool:
        try:
            verify(folder.path(step))
        except Damage as damage:
            message = f"gc keeps its older checkpoints, since that of step {step:,} is damaged: {damage}"
            self._store.history.warn_once(run_id, message)
            return False
        return True

    def _sound_in_the_archive(self, run_id: str, steps: set[int]) -> set[int]:
        url = self._store.archiving.state().url
        if not url or not steps or self._store.archiving.is_pending(run_id):
            return set()
        from raytrain.archive.reading_back import sound_checkpoints  # Arrow is slow to import.

        return sound_checkpoints(self._home, self._store, url, run_id, steps)

    def _run_files(self, run: Run, spare: SpareSteps) -> Iterator[Disposal]:
        """Yields nothing if the run has been retried or removed since its checkpoints were read."""
        store = self._store
        if not store.runs.exists(run.id) or store.views.get(run.id).finished_at != run.finished_at:
            return
        if store.attempts.open(run.id):
            return
        models = self._home.scored_models(run.id)
        if models.exists():
            yield self._disposal(run.id, "the models that it had yet to score", models)
        folder = CheckpointFolder(self._home.checkpoints(run.id))
        for step in folder.steps():
            if step in spare.older:
                yield self._disposal(run.id, f"the older checkpoint of step {step:,}", folder.path(step))
            elif step in spare.archived:
                what = f"the checkpoint of step {step:,}, which stays in the archive"
                yield self._disposal(run.id, what, *_local_files(folder.path(step)))

    # Uploads

    def _unused_uploads(self) -> Iterator[Disposal]:
        needed = self._needed_bundles()
        kept_files = set()
        for bundle in self._store.uploads.bundles():
            if bundle.id in needed or bundle.used_at > self._cutoff or not self._covers(bundle.owner):
                kept_files |= {(bundle.owner, digest) for digest in bundle.files.values()}
            else:
                name = min(bundle.files).split("/")[0]
                yield Removal(None, f"the upload {name}", 0), partial(self._remove_bundle, bundle.id)
        for owner, digest in self._store.uploads.files_before(self._cutoff):
            if (owner, digest) not in kept_files and self._covers(owner):
                size = size_of(self._home.uploads / digest)
                removal = Removal(None, f"the uploaded file {digest[:8]}", size)
                yield removal, partial(self._remove_upload, owner, digest)

    def _needed_bundles(self) -> set[str]:
        """A run that has not succeeded may be retried, so it keeps its uploads however old it is."""
        needed = set()
        for run in self._store.views.search():
            if run.state is not State.SUCCEEDED or not self._is_expired(run):
                needed |= {bundle.id for bundle in contents.bundles_of(self._home, self._store, run.id)}
        return needed

    def _covers(self, owner: str) -> bool:
        return self._owner in (None, owner)

    def _remove_bundle(self, bundle_id: str) -> None:
        self._store.uploads.remove_bundle(bundle_id)
        self._move_to_trash(self._home.bundles / bundle_id)

    def _remove_upload(self, owner: str, digest: str) -> None:
        """The file itself stays while another owner or a bundle has it."""
        uploads = self._store.uploads
        uploads.remove_file(owner, digest)
        if uploads.owners_of(digest):
            return
        if not any(digest in bundle.files.values() for bundle in uploads.bundles()):
            self._move_to_trash(self._home.uploads / digest)

    # Leftovers

    def _leftovers(self) -> Iterator[Disposal]:
        for path, what in list(self._unused_folders()):
            if path.stat().st_mtime < time.time() - LEFTOVER_SECONDS:
                yield self._disposal(None, what, path)

    def _unused_folders(self) -> Iterator[tuple[Path, str]]:
        used_models = {
            name for pair in self._store.runs.base_models() for name in (pair[0], kept_as(pair[1]))
        }
        used_tasks = self._store.scores.tasks_in_use()
        for path in self._home.tasks.glob("*"):
            if path.name not in used_tasks:
                yield path, "a task that no run is scored on"
        for path in self._home.base_models.glob("*"):
            if path.name not in used_models:
                yield path, "a model that no run starts from"
        for path in self._home.runs.glob("*"):
            # A folder with weights stays even if the store lacks its run: it may be a model's only copy.
            if not self._store.runs.exists(path.name) and not any(path.rglob("model.safetensors*")):
                yield path, "what is left of a removed run"


def _local_files(checkpoint: Path) -> list[Path]:
    """The manifest always stays, since it says what the archive must give back."""
    return [path for path in contents.checkpoint_files(checkpoint) if path.name != MANIFEST and path.exists()]


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
