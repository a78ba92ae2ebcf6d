"""A worker's checkpoints: in place on the service's node, and through the recorder from any other."""

import shutil
from collections.abc import Callable
from pathlib import Path

from raytrain.artifacts.checkpoints import MANIFEST, seal, verify
from raytrain.control.assignments import Assignment
from raytrain.control.models.checkpointing import staged
from raytrain.runtime.recorder import CHUNK_BYTES, Recorder
from raytrain.runtime.worker.reporting import RankReporter
from raytrain.utils.checksums import CHECKSUMS, verify_folder


class InPlaceCheckpoints:
    def __init__(self, assignment: Assignment, recorder: Recorder, reporter: RankReporter) -> None:
        self._assignment = assignment
        self._attempt = assignment.attempt
        self._recorder = recorder
        self._reporter = reporter

    def newest(self) -> Path | None:
        newest = self._recorder.newest_checkpoint(self._attempt)
        return self._reach(*newest) if newest else None

    def base_model(self) -> Path:
        return self._reach(*self._recorder.base_model(self._attempt))

    def teacher(self) -> Path:
        return self._reach(*self._recorder.teacher(self._attempt))

    def scored_model(self, number: int) -> Path:
        return self._reach(*self._recorder.scored_model(self._attempt, number))

    def folder(self, path: Path) -> Path:
        """One in the service's home. A copy of it lasts until the next checkpoint."""
        return self._reach(*self._recorder.listing(path))

    def save(self, step: int, write: Callable[[Path], None], best_step: int | None) -> None:
        def write_sealed(folder: Path) -> None:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            write(folder)
            seal(folder, step, best_step)

        self._stage(step, write_sealed)
        self._reporter.flush()  # A run that resumes from this checkpoint must find its curve up to here.
        self._recorder.commit_checkpoint(self._attempt, step)
        self._reporter.log(f"saved the checkpoint of step {step:,}")
        self._reporter.heartbeat()

    def _reach(self, folder: Path, sizes: dict[str, int]) -> Path:
        """Where this worker can read a folder of the home."""
        return self._assignment.home.root / folder

    def _stage(self, step: int, write: Callable[[Path], None]) -> None:
        write(staged(self._assignment.home, self._attempt, step))


class CopiedCheckpoints(InPlaceCheckpoints):
    def __init__(
        self, assignment: Assignment, recorder: Recorder, reporter: RankReporter, scratch: Path
    ) -> None:
        super().__init__(assignment, recorder, reporter)
        self._scratch = scratch

    def _reach(self, folder: Path, sizes: dict[str, int]) -> Path:
        copy = self._scratch / folder.name
        copy.mkdir(parents=True, exist_ok=True)
        for name, size in sizes.items():
            with (copy / name).open("wb") as file:
                for offset in range(0, size, CHUNK_BYTES):
                    file.write(self._recorder.read_chunk(folder / name, offset))
                    self._reporter.heartbeat()
        if MANIFEST in sizes:
            verify(copy)
        if CHECKSUMS in sizes:
            verify_folder(copy)
        return copy

    def _stage(self, step: int, write: Callable[[Path], None]) -> None:
        write(self._scratch)
        for path in self._scratch.iterdir():
            with path.open("rb") as file:
                for offset in range(0, max(1, path.stat().st_size), CHUNK_BYTES):
                    self._recorder.write_chunk(self._attempt, step, path.name, offset, file.read(CHUNK_BYTES))
                    self._reporter.heartbeat()
        shutil.rmtree(self._scratch)
