"""Gives a run, an evaluation or an export the weights that it names, checked, or says what is missing.

A damaged file is replaced from another copy where there is one: the archive's, or its origin's.
"""

import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from raytrain.archive import contents
from raytrain.archive.fetching import Fetcher
from raytrain.artifacts.checkpoints import CheckpointFolder, NoCheckpoint, manifest_of
from raytrain.artifacts.export import MODEL_FILES
from raytrain.artifacts.uploads import lay_out
from raytrain.control.specs import spec_of
from raytrain.data.base_models import ModelOrigin
from raytrain.errors import Damage, DataError
from raytrain.home import Home
from raytrain.spec.sections.references import run_and_step
from raytrain.store import Store
from raytrain.types.runs import TRAINING
from raytrain.utils.checksums import CHECKSUMS, checksum_of, read_checksums, verify_folder, write_checksums
from raytrain.utils.files import sync
from raytrain.utils.scratch import scratch_folder


class Weights:
    """Its methods read whole files and may ask the archive, so never call them under the store's lock."""

    def __init__(self, home: Home, store: Store) -> None:
        self._home = home
        self._store = store
        self._fetcher = Fetcher(home, store)

    def choose(self, run_id: str, at: str | None) -> int:
        """`at` is a step, `best`, or None for the newest. It never falls back to an older checkpoint."""
        saved_step = self._store.runs.saved_step(run_id)
        self._fetcher.manifests(run_id)
        folder = self._folder(run_id)
        if at in (None, "best") and saved_step is not None and max(folder.steps(), default=-1) < saved_step:
            raise NoCheckpoint(f"its newest checkpoint, of step {saved_step:,}, is missing")
        return folder.choose(at)

    def checkpoint(self, run_id: str, step: int, names: Collection[str] | None = None) -> Path:
        """Verifies and repairs a checkpoint's files, or only those in `names`, and returns its folder."""
        folder = self._folder(run_id).path(step)
        self._fetcher.make_sound(run_id, folder, names)
        return folder

    def for_export(self, run_id: str, at: str | None, names: Collection[str]) -> None:
        """Verifies and repairs those files of the chosen checkpoint, and the run's tokenizer and code."""
        while True:
            step = self.choose(run_id, at)
            try:
                self.checkpoint(run_id, step, names)
                break
            except Damage as damage:
                if self.choose(run_id, at) == step:  # Otherwise the run has just rotated it away.
                    remedy = "" if at else ". `raytrain retry` makes it again"
                    raise Damage(f"the checkpoint of step {step:,} is damaged: {damage}{remedy}") from None
        self._make_inputs_sound(run_id, self._home.tokenizers, self._home.code)

    def prepare(self, run_id: str) -> None:
        """Fetches what a run will load. The archive may be slow, so this comes before it gets a worker."""
        if self._store.runs.kind(run_id) != TRAINING:
            return
        home = self._home
        self._make_inputs_sound(run_id, home.tokenizers, home.code, home.tasks)
        self._fetcher.under(run_id, home.base_models)
        for upload in contents.uploaded_inputs(home, self._store, run_id):
            try:
                self._fetcher.make_sound(run_id, upload)
            except Damage as damage:
                home.set_aside(upload)  # The next submit then finds it missing, and sends it.
                raise DataError(f"a file that was uploaded is damaged ({damage}): submit it again") from None
        for bundle in contents.bundles_of(home, self._store, run_id):
            lay_out(home, bundle.id, bundle.files)
        if contents.archived_steps(home, self._store, run_id):
            self._newest_sound(run_id)

    def to_resume_from(self, run_id: str) -> tuple[int | None, dict[int, str]]:
        """Returns the step of the newest sound checkpoint, and what is wrong with each newer one.

        The step is None only for a run that may start from its beginning.
        """
        self._make_inputs_sound(run_id, self._home.tokenizers, self._home.code, self._home.tasks)
        saved_step = self._store.runs.saved_step(run_id)
        step, faults = self._newest_sound(run_id)
        if step is None:
            step = self._take_from_its_parent(run_id)
        if saved_step is not None and (step is None or step < saved_step):
            faults.setdefault(saved_step, "its folder is missing")
        if step is not None:
            return step, {newer: fault for newer, fault in faults.items() if newer > step}
        start = run_and_step(spec_of(self._store, run_id).checkpoint.start)
        if not start and saved_step is None:
            return None, faults
        causes = "; ".join(f"step {each:,}: {fault}" for each, fault in faults.items()) or "none is there"
        if start:
            remedy = f"Run {start[0]} cannot give it step {start[1]:,} again"
        else:
            remedy = "`raytrain retry` trains it again from its beginning"
        raise NoCheckpoint(f"it has no sound checkpoint to go on from ({causes}). {remedy}")

    def set_aside(self, run_id: str, step: int) -> Path | None:
        """Moves away a checkpoint that the run will make again. Returns its new place, if it had files."""
        folder = self._folder(run_id).path(step)
        for name in self._store.archiving.files_under(self._home.name_of(folder)):
            self._store.archiving.distrust(name)
        return self._home.set_aside(folder)

    def base_model(self, run_id: str, model_id: str, *, is_teacher: bool = False) -> Path:
        """Verifies and repairs the model that the run starts or learns from, and returns its folder."""
        folder = self._home.base_models / model_id
        spec = spec_of(self._store, run_id)
        key = "distill.teacher" if is_teacher else "model.from"
        name = (spec.distill.teacher if is_teacher and spec.distill else spec.model.base) or model_id
        try:
            with suppress(Damage):
                self._fetcher.make_sound(run_id, folder)
                if (folder / CHECKSUMS).exists():
                    return folder
            if folder.is_dir() and not (folder / CHECKSUMS).exists():  # An earlier release stored it.
                write_checksums(folder, self._checksums_in_its_run(name))
            self._repair_from_its_origin(run_id, folder, name)
            verify_folder(folder)
        except Damage as damage:
            raise DataError(
                f"{key}: the service's copy of {name} is damaged, and no sound one is left: {damage}"
            ) from None
        return folder

    def checksums_of_model(self, run_id: str, step: int) -> dict[str, str]:
        files = manifest_of(self._folder(run_id).path(step)).files
        return {name: files[name] for name in MODEL_FILES}

    def _folder(self, run_id: str) -> CheckpointFolder:
        return CheckpointFolder(self._home.checkpoints(run_id))

    def _make_inputs_sound(self, run_id: str, *folders: Path) -> None:
        """Verifies and repairs those of the run's inputs that are kept in these folders of the home."""
        for place in contents.stored_inputs(self._home, self._store, run_id):
            if place.parent in folders:
                try:
                    self._fetcher.make_sound(run_id, place)
                except Damage as damage:
                    raise DataError(f"no sound copy is left of a file that it needs: {damage}") from None

    def _newest_sound(self, run_id: str) -> tuple[int | None, dict[int, str]]:
        faults = {}
        for step in contents.all_steps(self._home, self._store, run_id):
            try:
                self.checkpoint(run_id, step)
            except Damage as damage:
                faults[step] = str(damage)
            else:
                return step, faults
        return None, faults

    def _take_from_its_parent(self, run_id: str) -> int | None:
        """Gives a fork or a sweep's branch its first checkpoint again. Returns its step, if that worked."""
        run = self._store.views.get(run_id)
        candidates = []
        if run.parent and run.parent_step is not None:
            candidates.append((run.parent, run.parent_step))
        start = run_and_step(spec_of(self._store, run_id).checkpoint.start)
        if start:
            candidates.append(start)
        for parent, step in candidates:
            if not self._store.runs.exists(parent):
                continue
            with suppress(Damage):
                self.checkpoint(parent, step)
                self.set_aside(run_id, step)
                self._folder(run_id).take_from(self._folder(parent), step)
                message = (
                    f"its copy of step {step:,} was damaged or missing, and is taken from {parent} again"
                )
                self._store.history.add_event(run_id, "checkpoint", message)
                return step
        return None

    def _checksums_in_its_run(self, name: str) -> dict[str, str]:
        source = run_and_step(name)
        if source:
            with suppress(Damage):
                return self.checksums_of_model(*source)
        return {}

    def _repair_from_its_origin(self, run_id: str, folder: Path, name: str) -> None:
        """The origin may have changed since, so a file is taken only if it has the right checksum."""
        wanted = read_checksums(folder)
        damaged = [file for file, checksum in wanted.items() if checksum_of(folder / file) != checksum]
        if not damaged:
            return
        with scratch_folder(self._home.scratch) as scratch:
            for file, original in self._original_files(name).items():
                if file not in damaged:
                    continue
                shutil.copyfile(original, scratch / file)
                if checksum_of(scratch / file) == wanted[file]:
                    sync(scratch / file)
                    self._fetcher.put_in_place(run_id, scratch / file, folder / file, name)

    def _original_files(self, name: str) -> dict[str, Path]:
        with suppress(Damage, DataError):
            source = run_and_step(name)
            if source:
                checkpoint = self.checkpoint(*source, MODEL_FILES)
                return {file: checkpoint / file for file in MODEL_FILES}
            if "/" in name:
                return ModelOrigin(name).files()
        return {}
