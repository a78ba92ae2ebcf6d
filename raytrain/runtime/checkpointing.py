"""A worker's checkpoints: in place on the service's node, and through the recorder from any other."""

import shutil
from collections.abc import Callable
from pathlib import Path

from raytrain.artifacts.checkpoints import CheckpointFolder, seal, verify
from raytrain.runtime.actors import ServiceActor
from raytrain.runtime.job import Job
from raytrain.runtime.recorder import CHUNK_BYTES, staged
from raytrain.runtime.reporting import Silence


class InPlaceCheckpoints:
    def __init__(self, job: Job, recorder: ServiceActor, reports: Silence) -> None:
        self._job, self._attempt, self._recorder, self._reports = job, job.attempt, recorder, reports

    def newest(self) -> Path | None:
        newest = self._recorder.call("newest_checkpoint", self._attempt)
        return self._reach(*newest) if newest else None

    def save(self, step: int, write: Callable[[Path], None]) -> None:
        self._stage(step, write)
        self._reports.flush()  # a run that resumes here must find its curve up to here
        self._recorder.call("commit_checkpoint", self._attempt, step, self._job.spec["checkpoint"]["keep"])
        self._reports.log(f"saved the checkpoint of step {step:,}")
        self._reports.advance()

    def _reach(self, step: int, sizes: dict[str, int]) -> Path:
        return CheckpointFolder(self._job.home.checkpoints(self._attempt.run)).path(step)

    def _stage(self, step: int, write: Callable[[Path], None]) -> None:
        _write_sealed(staged(self._job.home, self._attempt, step), step, write)


class CopiedCheckpoints(InPlaceCheckpoints):
    def __init__(self, job: Job, recorder: ServiceActor, reports: Silence, scratch: Path) -> None:
        super().__init__(job, recorder, reports)
        self._scratch = scratch

    def _reach(self, step: int, sizes: dict[str, int]) -> Path:
        self._scratch.mkdir(parents=True, exist_ok=True)
        for name, size in sizes.items():
            with (self._scratch / name).open("wb") as file:
                for offset in range(0, size, CHUNK_BYTES):
                    file.write(self._recorder.call("read_chunk", self._attempt, step, name, offset))
                    self._reports.advance()
        verify(self._scratch)
        return self._scratch

    def _stage(self, step: int, write: Callable[[Path], None]) -> None:
        _write_sealed(self._scratch, step, write)
        for path in self._scratch.iterdir():
            with path.open("rb") as file:
                for offset in range(0, max(1, path.stat().st_size), CHUNK_BYTES):
                    self._recorder.call(
                        "write_chunk", self._attempt, step, path.name, offset, file.read(CHUNK_BYTES)
                    )
                    self._reports.advance()
        shutil.rmtree(self._scratch)


def _write_sealed(folder: Path, step: int, write: Callable[[Path], None]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    write(folder)
    seal(folder, step)
