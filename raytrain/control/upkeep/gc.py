"""Frees what is no longer worth its disk. A copy goes only once the one that stays has been read back."""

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

LEFTOVER_SECONDS = 86400  # anything younger may be in the making
Disposal = tuple[Removal, Callable[[], object]]


class Spare(NamedTuple):
    """The steps of a run's checkpoints that the home can do without."""

    older: list[int]  # A sound newer one stays.
    archived: list[int]  # A sound copy stays in the archive.


class Collector:
    """With an owner it looks only at what is theirs."""

    def __init__(self, home: Home, store: Store, keep_days: float, owner: str | None) -> None:
        self._home = home
        self._store = store
        self._owner = owner
        self._before = time.time() - keep_days * 86400
        self._trash: list[Path] = []

    def collect(self, *, dry_run: bool) -> list[Removal]:
        removals = []

        def do(disposals: Iterator[Disposal]) -> None:
            try:
                with self._store.transaction():  # so that no run comes to need a thing while it goes
                    for removal, remove in list(disposals):
                        removals.append(removal)
                        if not dry_run:
                            remove()
            finally:
                while self._trash:
                    _remove(self._trash.pop())

        for run in self._store.views.search(owner=self._owner):
            if self._is_past(run):
                do(self._of_run(run, self._spare(run.id)))
        do(self._uploads())
        if self._owner is None:
            do(self._leftovers())
        return removals

    def _spare(self, run_id: str) -> Spare:
        """It reads whole checkpoints, from the archive too, so never under the store's lock."""
        folder = CheckpointFolder(self._home.checkpoints(run_id))
        steps = folder.steps()
        if not steps:
            return Spare([], [])
        lasting = contents.lasting_steps(self._home, self._store, run_id)
        older = [step for step in steps if step not in lasting]
        local = [step for step in steps if step in lasting and _local_files(folder.path(step))]
        newest = lasting[0]
        archived = self._sound_in_the_archive(run_id, {*local, newest} if older else set(local))
        if older and newest not in archived:
            try:
                verify(folder.path(newest))
            except Damage as damage:
                message = (
                    f"gc keeps its older checkpoints, since that of step {newest:,} is damaged: {damage}"
                )
                self._store.history.warn_once(run_id, message)
                older = []
        if newest < (self._store.runs.saved_step(run_id) or 0):  # Its real newest one is missing.
            older = []
        return Spare(older, [step for step in local if step in archived])

    def _sound_in_the_archive(self, run_id: str, steps: set[int]) -> set[int]:
        url = self._store.archiving.state().url
        if not url or not steps or self._store.archiving.is_pending(run_id):
            return set()
        from raytrain.archive.reading_back import sound_checkpoints  # Arrow is slow to import.

        return sound_checkpoints(self._home, self._store, url, run_id, steps)

    def _discard(self, *paths: Path) -> None:
        """Under the lock they are only renamed, since deleting takes time."""
        for path in filter(os.path.lexists, paths):
            self._trash.append(path.rename(self._home.root / scratch_name()))

    def _is_past(self, run: Run) -> bool:
        return run.finished_at is not None and run.finished_at <= self._before

    def _of_run(self, run: Run, spare: Spare) -> Iterator[Disposal]:
        """Nothing goes if the run has been retried or removed since its checkpoints were read."""
        store = self._store
        if not store.runs.exists(run.id) or store.views.get(run.id).finished_at != run.finished_at:
            return
        if store.attempts.open(run.id):
            return
        if (models := self._home.scored_models(run.id)).exists():
            yield self._disposal(run.id, "the models that it had yet to score", models)
        folder = CheckpointFolder(self._home.checkpoints(run.id))
        for step in folder.steps():
            if step in spare.older:
                yield self._disposal(run.id, f"the older checkpoint of step {step:,}", folder.path(step))
            elif step in spare.archived:
                what = f"the checkpoint of step {step:,}, which stays in the archive"
                yield self._disposal(run.id, what, *_local_files(folder.path(step)))

    def _uploads(self) -> Iterator[Disposal]:
        home, store, uploads = self._home, self._store, self._store.uploads
        live = (
            run for run in store.views.search() if run.state is not State.SUCCEEDED or not self._is_past(run)
        )
        needed = {bundle.id for run in live for bundle in contents.bundles_of(home, store, run.id)}
        kept = set()
        for bundle in uploads.bundles():
            if (
                bundle.id in needed
                or bundle.used_at > self._before
                or self._owner not in (None, bundle.owner)
            ):
                kept |= {(bundle.owner, digest) for digest in bundle.files.values()}
            else:
                name = min(bundle.files).split("/")[0]
                yield Removal(None, f"the upload {name}", 0), partial(self._remove_bundle, bundle.id)
        for owner, digest in uploads.files_before(self._before):
            if (owner, digest) not in kept and self._owner in (None, owner):
                removal = Removal(None, f"the uploaded file {digest[:8]}", size_of(home.uploads / digest))
                yield removal, partial(self._remove_upload, owner, digest)

    def _remove_bundle(self, bundle_id: str) -> None:
        self._store.uploads.remove_bundle(bundle_id)
        self._discard(self._home.bundles / bundle_id)

    def _remove_upload(self, owner: str, digest: str) -> None:
        uploads = self._store.uploads
        uploads.remove_file(owner, digest)
        if not uploads.owners_of(digest) and not any(
            digest in each.files.values() for each in uploads.bundles()
        ):
            self._discard(self._home.uploads / digest)

    def _leftovers(self) -> Iterator[Disposal]:
        home, runs = self._home, self._store.runs
        used = {name for pair in runs.base_models() for name in (pair[0], kept_as(pair[1]))}
        tasks = self._store.scores.tasks_in_use()
        candidates = [
            *(
                (path, "a task that no run is scored on")
                for path in home.tasks.glob("*")
                if path.name not in tasks
            ),
            *(
                (path, "a model that no run starts from")
                for path in home.base_models.glob("*")
                if path.name not in used
            ),
            *((path, "what is left of a removed run") for path in home.runs.glob("*") if self._is_husk(path)),
        ]
        for path, what in candidates:
            if path.stat().st_mtime < time.time() - LEFTOVER_SECONDS:
                yield self._disposal(None, what, path)

    def _is_husk(self, folder: Path) -> bool:
        """A folder with weights that the store does not know may be the only copy of a model."""
        return not self._store.runs.exists(folder.name) and not any(folder.rglob("model.safetensors*"))

    def _disposal(self, run_id: str | None, what: str, *paths: Path) -> Disposal:
        return Removal(run_id, what, sum(map(size_of, paths))), partial(self._discard, *paths)


def _local_files(checkpoint: Path) -> list[Path]:
    """The manifest always stays, since it says what the archive must give back."""
    return [path for path in contents.checkpoint_files(checkpoint) if path.name != MANIFEST and path.exists()]


def _remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
