"""A step's record. Its numbers travel from the device while the next step runs, so nothing waits for them."""

import math
import time
from dataclasses import dataclass

from raytrain import custom_metrics
from raytrain.metrics import Record, rounded
from raytrain.spec import Spec, cost
from raytrain.training.devices import Marker
from raytrain.training.interfaces import Batches
from raytrain.training.preparing import StartingPoint
from raytrain.training.process_group import ProcessGroup
from raytrain.training.step import StepNumbers
from raytrain.utils.timesheet import TimeSheet

_BESIDE_THE_STEPS = ("validation", "samples", "scores")


@dataclass(frozen=True)
class _Lap:
    """The clocks at the end of a step. Speeds are taken from the differences between two of them."""

    step: int
    marker: Marker
    data_seconds: float
    checkpoint_seconds: float
    other_seconds: float


@dataclass(frozen=True)
class PendingRecord:
    numbers: StepNumbers
    lap: _Lap
    own_metrics: Record  # that the spec's own code logged


class RecordMaker:
    def __init__(
        self,
        spec: Spec,
        start: StartingPoint,
        batches: Batches,
        process_group: ProcessGroup,
        timesheet: TimeSheet,
    ) -> None:
        self._spec = spec
        self._learner = start.learner
        self._course = start.course
        self._batches = batches
        self._process_group = process_group
        self._timesheet = timesheet
        self._peak_flops = start.peak_flops
        self._flops = cost.flops_per_step(spec)
        self._has_own_code = spec.trains_with_own_code
        self._data_seconds = 0.0
        self._last_lap = self._lap(start.step, Marker(start.learner.device))

    def note_data_wait(self, since: float) -> None:
        self._data_seconds += time.perf_counter() - since

    def begin(self, step: int, numbers: StepNumbers) -> PendingRecord:
        """Call it right after the step, before the next one changes anything."""
        own_metrics = custom_metrics.take() if self._has_own_code else {}
        return PendingRecord(numbers, self._lap(step, numbers.arrival), own_metrics)

    def finish(self, pending: PendingRecord) -> Record:
        """It waits until the device has done that step. All workers must call it at the same step."""
        step = pending.lap.step
        values = dict(pending.numbers.values)
        own_loss = values.pop("loss")
        grad_norm = values.pop("grad_norm")
        bad_steps = values.pop("bad_steps")
        record: Record = {
            "step": step,
            "loss": self._process_group.sum([own_loss])[0],
            "lr": self._course.learning_rate(step),
            "grad_norm": grad_norm,
            "tokens": step * self._spec.tokens_per_step,
        }
        # An overflow that a lower loss scale will cure says nothing about the run.
        if not math.isfinite(grad_norm) and self._learner.loss_scale and not bad_steps:
            del record["grad_norm"]
        epoch = self._batches.epoch(step)
        if epoch is not None:
            record["epoch"] = round(epoch, 4)
        record |= {name: value for name, value in values.items() if not math.isnan(value)}
        speeds = self._speeds(self._last_lap, pending.lap, pending.numbers.optimizer_seconds)
        self._last_lap = pending.lap
        return record | pending.own_metrics | speeds | self._learner.compile_cost

    def _lap(self, step: int, marker: Marker) -> _Lap:
        totals = self._timesheet.totals()
        other_seconds = sum(totals.get(activity, 0.0) for activity in _BESIDE_THE_STEPS)
        return _Lap(step, marker, self._data_seconds, totals.get("checkpoints", 0.0), other_seconds)

    def _speeds(self, before: _Lap, now: _Lap, optimizer_seconds: float | None) -> Record:
        steps = now.step - before.step
        seconds = now.marker.seconds_since(before.marker) - (now.other_seconds - before.other_seconds)
        step_seconds = seconds / steps
        data_seconds = (now.data_seconds - before.data_seconds) / steps
        checkpoint_seconds = (now.checkpoint_seconds - before.checkpoint_seconds) / steps
        training_seconds = step_seconds - checkpoint_seconds
        if training_seconds <= 0:  # On a GPU, these are differences between two clocks.
            return {}
        flops_per_second = self._flops / training_seconds
        values = {
            "tokens_per_second": self._spec.tokens_per_step / training_seconds,
            "step_ms": 1000 * step_seconds,
            "data_ms": 1000 * data_seconds,
            "compute_ms": 1000 * max(0, training_seconds - data_seconds - (optimizer_seconds or 0)),
            "checkpoint_ms": 1000 * checkpoint_seconds,
            "tflops": flops_per_second / 1e12,
        }
        if optimizer_seconds is not None:
            values["optimizer_ms"] = 1000 * optimizer_seconds
        if self._peak_flops:
            values["mfu"] = flops_per_second / self._peak_flops
        if self._course.has_a_last_step:
            values["seconds_left"] = (self._course.last_step - now.step) * training_seconds
        return {name: rounded(value) for name, value in values.items()}
