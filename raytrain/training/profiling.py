"""Profiles a window of steps. Nothing that goes wrong here fails the run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, Self

from torch import profiler

from raytrain.spec.sections.outputs import Profile
from raytrain.utils.scratch import scratch_folder


class TraceKeeper(Protocol):
    def keep_file(self, path: Path) -> None:
        """Puts a copy among the run's files."""

    def log(self, text: str) -> None: ...


class Tracer:
    """Leaving the block ends a window that the run did not reach the end of."""

    def __init__(self, window: Profile | None, keeper: TraceKeeper) -> None:
        self._steps = range(window.start, window.start + window.steps) if window else range(0)
        self._keeper, self._first = keeper, 0
        self._profile: profiler.profile | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._finish()

    def before(self, step: int) -> None:
        if step not in self._steps:
            self._finish()
        elif not self._profile:
            with self._harmlessly():
                starting = profiler.profile(activities=profiler.supported_activities())
                starting.start()
                self._profile, self._first = starting, step

    def _finish(self) -> None:
        profile, self._profile = self._profile, None
        if profile:
            with self._harmlessly(), scratch_folder() as folder:
                profile.stop()
                profile.export_chrome_trace(str(path := Path(folder, f"step-{self._first}.pt.trace.json")))
                self._keeper.keep_file(path)

    @contextmanager
    def _harmlessly(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, OSError) as error:
            self._steps = range(0)
            self._keeper.log(f"the profiler failed, and training goes on without it: {error}")
