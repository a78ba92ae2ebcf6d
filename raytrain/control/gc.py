"""Removing runs, and what is no longer worth its disk. The only copy of a model goes only with its run."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from raytrain.archive import contents
from raytrain.artifacts.checkpoints import MANIFEST, CheckpointFolder
from raytrain.data.base_models import kept_as
from raytrain.errors import RaytrainError
from raytrain.home import Home
from raytrain.store import Store
from raytrain.types.lifecycle import State
from raytrain.types.runs import Run
from raytrain.types.status import Removal
from raytrain.utils.files import size_of
from raytrain.utils.scratch import scratch_name

LEFTOVER_SECONDS = 86400  # anything younger may be in the making
Disposal = tuple[Removal, Callable[[], object]]


def remove_run(home: Home, store: Store, run_id: str, *, dry_run: bool) -> Removal:
    """From the archive too. What other runs took from it is theirs, and stays."""
    with store.transaction():
        if not (state := store.runs.state(run_id)).is_final or store.attempts.open(run_id):
            advice = (
                "its worker is letting go; try again in a moment" if state.is_final else "cancel it first"
            )
            raise RaytrainError(f"run {run_id} is {state}: {advice}")
        removal = Removal(run_id, "the run, with its model and its history", size_of(home.runs / run_id))
        if dry_run:
            return removal
        store.runs.remove(run_id)
    home.forget_hub_tokens(run_id)
    _remove(home.runs / run_id)
    return removal


class Collector:
    """With an owner it looks only at what is theirs."""

    def __init__(self, home: Home, store: Store, keep_days: float, owner: str | None) -> None:
        self._home, self._store, self._owner = home, store, owner
        self._before = time.time() - keep_days * 86400
        self._archived: dict[
            str, int
        ] = {}  # the sizes of one run's files, as the archive has just listed them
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
                self._archived = self._listing(run.id)
                do(self._of_run(run.id))
        do(self._uploads())
        if self._owner is None:
            do(self._leftovers())
        return removals

    def _listing(self, run_id: str) -> dict[str, int]:
        """It asks the archive, so never under the store's lock."""
        url, folder = self._store.archiving.state().url, self._home.checkpoints(run_id)
        if not url or all(path.name == MANIFEST for path in folder.glob("*/*")):
            return {}
        from raytrain.archive.object_store import ObjectStore

        return (
            {} if self._store.archiving.is_pending(run_id) else ObjectStore(url).listing(self._name(folder))
        )

    def _discard(self, *paths: Path) -> None:
        """Under the lock they are only renamed, since deleting takes time."""
        for path in filter(os.path.lexists, paths):
            self._trash.append(path.rename(self._home.root / scratch_name()))

    def _is_past(self, run: Run) -> bool:
        return run.finished_at is not None and run.finished_at <= self._before

    def _of_run(self, run_id: str) -> Iterator[Disposal]:
        store, home = self._store, self._home
        if (
            not store.runs.exists(run_id)
            or not self._is_past(store.views.get(run_id))
            or store.attempts.open(run_id)
        ):
            return
        if (models := home.scored_models(run_id)).exists():
            yield self._disposal(run_id, "the models that it had yet to score", models)
        folder, lasting = (
            CheckpointFolder(home.checkpoints(run_id)),
            contents.lasting_steps(home, store, run_id),
        )
        for step in folder.steps():
            if step not in lasting and self._is_whole(folder.path(lasting[0])):
                yield self._disposal(run_id, f"the older checkpoint of step {step:,}", folder.path(step))
            elif copies := self._archived_copies(run_id, folder.path(step)):
                yield self._disposal(
                    run_id, f"the checkpoint of step {step:,}, which stays in the archive", *copies
                )

    def _is_whole(self, checkpoint: Path) -> bool:
        files = contents.checkpoint_files(checkpoint)
        return bool(files) and all(
            path.exists() or self._store.archiving.file(self._name(path)) for path in files
        )

    def _archived_copies(self, run_id: str, checkpoint: Path) -> list[Path]:
        """Only those that the archive is seen to have now."""
        archiving = self._store.archiving
        local = [
            path for path in contents.checkpoint_files(checkpoint) if path.name != MANIFEST and path.exists()
        ]
        if archiving.is_pending(run_id):
            return []
        is_safe = all(
            archiving.file(name := self._name(path)) and self._archived.get(name) == path.stat().st_size
            for path in local
        )
        return local if is_safe else []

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
        return not self._store.runs.exists(folder.name) and not any(
            folder.glob("checkpoints/*/model.safetensors")
        )

    def _name(self, path: Path) -> str:
        return str(path.relative_to(self._home.root))

    def _disposal(self, run_id: str | None, what: str, *paths: Path) -> Disposal:
        return Removal(run_id, what, sum(map(size_of, paths))), partial(self._discard, *paths)


def _remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
