"""Where a run ends, and its learning rate on the way. With `train.time` both follow the clock.

A timed run revises its last step now and then, from its speed. Its pace lists these revisions, and the
rate is a function of the pace and the step. So a checkpoint resumes it, and the whole pace repeats it
without a clock.
"""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from raytrain.spec import Spec
from raytrain.spec.budgets import require_room_for_warmup
from raytrain.training.devices import Marker
from raytrain.training.interfaces import Reporter
from raytrain.training.optim.schedules import learning_rate, share_done
from raytrain.training.process_group import ProcessGroup

EARLY_REVISIONS = (1, 2, 4, 8, 16, 32)  # after so many steps
STEPS_TO_JUDGE = 8  # The first steps are slow, so fewer than these say little about the speed.
# As shares of the time. Revisions come closer towards the end, where an error can no longer be made up for.
LONGEST_PAUSE = 0.05
SHORTEST_PAUSE = 0.01


@dataclass
class _Clock:
    """What a checkpoint keeps."""

    time: float  # the budget that the pace is for
    first_step: int  # after which the clock began
    seconds: float = 0.0  # in steps so far
    revised_step: int = 0
    revised_seconds: float = 0.0
    pace: list[tuple[int, float, int]] = field(default_factory=list)


class Course:
    """Of a run whose steps are known."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec

    @property
    def last_step(self) -> int:
        return self._spec.last_step

    @property
    def has_a_last_step(self) -> bool:
        return self._spec.has_a_last_step

    def learning_rate(self, step: int) -> float:
        return learning_rate(self._spec, step)

    def leave_out(self, seconds: float) -> None:
        """Of waiting, within the steps' time."""

    def is_revision_due(self, step: int) -> bool:
        """Only the first worker's answer counts."""
        return False

    def revise(self, step: int) -> None:
        """After that step, on all workers."""

    def finish(self) -> None:
        """At the last step, before it is saved."""

    def progress(self) -> dict[str, Any]:
        """For a checkpoint's progress file."""
        return {}


class TimedCourse(Course):
    def __init__(
        self,
        spec: Spec,
        step: int,
        saved: dict[str, Any] | None,
        reporter: Reporter,
        process_group: ProcessGroup,
        device: torch.device,
    ) -> None:
        super().__init__(spec)
        assert spec.train.time
        self._reporter = reporter
        self._process_group = process_group
        self._device = device
        self._limit = spec.last_step
        self._repeats = spec.train.pace is not None
        self._clock = _Clock(**saved) if saved else _Clock(spec.train.time, step, revised_step=step)
        clock = self._clock
        if spec.train.pace:
            clock.pace = spec.train.pace
        elif clock.time != spec.train.time:  # It is a fork with another time, and so has another schedule.
            clock.time = spec.train.time
            steps_left = (clock.time / clock.seconds - 1) * (step - clock.first_step) if clock.seconds else 0
            share = min(0.999, round(clock.seconds / clock.time, 6))
            clock.pace = [(step, share, step + max(1, round(steps_left)))]
        self._earlier_seconds = clock.seconds - self._seconds_on_the_timesheet()

    @property
    def last_step(self) -> int:
        pace = self._clock.pace
        return min(self._limit, pace[-1][-1]) if pace else self._limit

    @property
    def has_a_last_step(self) -> bool:
        return bool(self._clock.pace)

    def learning_rate(self, step: int) -> float:
        return learning_rate(self._spec, step, self._clock.pace)

    def leave_out(self, seconds: float) -> None:
        self._earlier_seconds -= seconds

    def is_revision_due(self, step: int) -> bool:
        clock = self._clock
        if self._repeats:
            return False
        if step - clock.first_step in EARLY_REVISIONS or not clock.pace:
            return True
        seconds_left = clock.time - clock.revised_seconds
        pause = max(SHORTEST_PAUSE * clock.time, min(LONGEST_PAUSE * clock.time, seconds_left / 2))
        if self._seconds() >= clock.revised_seconds + pause:
            return True
        # On a faster machine the steps would run out before the pause does.
        is_half_way = 2 * step >= clock.revised_step + clock.pace[-1][-1]
        return is_half_way and seconds_left > 2 * SHORTEST_PAUSE * clock.time

    def revise(self, step: int) -> None:
        clock = self._clock
        Marker(self._device).wait()  # The steps that are still queued have yet to take their time.
        seconds = self._process_group.gather(self._seconds())[0]
        step_seconds = max(1e-6, seconds - clock.revised_seconds) / (step - clock.revised_step)
        last_step = step + max(1, round((clock.time - seconds) / step_seconds))
        if step == clock.first_step + 1 and seconds < clock.time:
            last_step = max(last_step, step + STEPS_TO_JUDGE)
        clock.revised_step = step
        clock.revised_seconds = seconds
        if step == clock.first_step + STEPS_TO_JUDGE and 2 * last_step < self._spec.schedule.warmup:
            require_room_for_warmup(self._spec, last_step, "at its speed")
        if clock.pace and clock.pace[-1][-1] == last_step:
            return
        share = math.floor(share_done(clock.pace, step) * 1e6) / 1e6
        clock.pace = [*clock.pace, (step, share, last_step)]
        with self._reporter.timesheet.on("checkpoints"):
            self._reporter.expect(self.last_step)

    def finish(self) -> None:
        if self._repeats or not self._clock.pace:
            return
        require_room_for_warmup(self._spec, self._clock.pace[-1][-1], "at its speed")
        with self._reporter.timesheet.on("checkpoints"):
            self._reporter.keep_pace(self._clock.pace)
        self._reporter.log(f"train.time came to {self.last_step:,} steps, in {self._seconds():,.1f} s")

    def progress(self) -> dict[str, Any]:
        self._clock.seconds = self._seconds()
        return {"clock": asdict(self._clock)}

    def _seconds(self) -> float:
        return self._earlier_seconds + self._seconds_on_the_timesheet()

    def _seconds_on_the_timesheet(self) -> float:
        return self._reporter.timesheet.totals().get("steps", 0.0)
