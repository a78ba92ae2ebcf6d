"""Profiles a window of steps. Nothing that goes wrong here fails the run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from torch import profiler

from raytrain.spec.sections.outputs import Profile
from raytrain.training.interfaces import Reporter
from raytrain.utils.scratch import scratch_folder


class Tracer:
    """Leaving the block ends a window that the run did not reach the end of."""

    def __init__(self, window: Profile | None, reporter: Reporter) -> None:
        self._steps = range(window.start, window.start + window.steps) if window else range(0)
        self._reporter = reporter
        self._first_step = 0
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
                profile = profiler.profile(activities=profiler.supported_activities())
                profile.start()
                self._profile = profile
                self._first_step = step

    def _finish(self) -> None:
        profile = self._profile
        if not profile:
            return
        self._profile = None
        with self._harmlessly(), scratch_folder() as folder:
            profile.stop()
            path = folder / f"step-{self._first_step}.pt.trace.json"
            profile.export_chrome_trace(str(path))
            self._reporter.keep_file(path)

    @contextmanager
    def _harmlessly(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, OSError) as error:
            self._steps = range(0)
            self._reporter.log(f"the profiler failed, and training goes on without it: {error}")
