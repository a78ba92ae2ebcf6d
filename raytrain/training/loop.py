"""The training loop. It knows no Ray: what it needs from outside is in `interfaces.py`."""

import math
import time
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

from raytrain import custom_metrics
from raytrain.data.cache.shards import Ids
from raytrain.errors import DIVERGED, BadInput
from raytrain.metrics import Record, rounded
from raytrain.spec import Spec
from raytrain.training.checkpoints import TrainingState
from raytrain.training.devices import claim_device
from raytrain.training.fast.proof import ProofStore
from raytrain.training.inference.live_samples import Sampler
from raytrain.training.interfaces import Batches, CheckpointStorage, Reporter
from raytrain.training.objectives.base import HeldOut
from raytrain.training.preparing import StartingPoint, prepare
from raytrain.training.process_group import ProcessGroup
from raytrain.training.profiling import Tracer
from raytrain.training.records import PendingRecord, RecordMaker
from raytrain.training.saving import Saver
from raytrain.training.step import StepNumbers
from raytrain.training.turns import Turn

MAX_BAD_STEPS = 5
Result = Literal["finished", "stopped", "yielded"]
TaskScores = Callable[[Any, int], Record]  # of a model at a step


class Diverged(BadInput):
    pass


class _Due(NamedTuple):
    """What follows one step."""

    step: int
    logs: bool
    validates: bool
    scores: bool
    saves: bool
    is_last: bool  # of the run
    is_final: bool  # of the attempt


class _Unreported(NamedTuple):
    """A step that the device may still be at. It is reported once the next one has been queued."""

    step: int
    numbers: StepNumbers
    record: PendingRecord | None
    checkpoint: TrainingState | None


def train(
    spec: Spec,
    batches: Batches,
    reporter: Reporter,
    checkpoints: CheckpointStorage,
    device: torch.device | None = None,
    process_group: ProcessGroup | None = None,
    proofs: ProofStore | None = None,
    score_tasks: TaskScores | None = None,
) -> Result:
    """One attempt of a run, from its newest checkpoint. However it ends, its last step is saved."""
    custom_metrics.take()  # An earlier attempt in this process may have left some.
    process_group = process_group or ProcessGroup()
    device = device or claim_device(None, torch.get_num_threads(), deterministic=True)
    start = prepare(spec, batches, reporter, checkpoints, device, process_group, proofs)
    saver = Saver(
        spec.checkpoint, checkpoints, process_group, reporter.timesheet, start.best, start.course.progress
    )
    with reporter.timesheet.on("steps"), saver:
        return _Loop(spec, start, batches, reporter, saver, process_group, score_tasks).run()


class _Loop:
    def __init__(
        self,
        spec: Spec,
        start: StartingPoint,
        batches: Batches,
        reporter: Reporter,
        saver: Saver,
        process_group: ProcessGroup,
        score_tasks: TaskScores | None,
    ) -> None:
        self._spec = spec
        self._start = start
        self._learner = start.learner
        self._batches = batches
        self._reporter = reporter
        self._saver = saver
        self._process_group = process_group
        self._score_tasks = score_tasks
        self._course = start.course
        self._listed_saves = set(spec.checkpoint.at)
        self._sampler = Sampler(spec, start.learner, batches.eos_id, reporter)
        self._records = RecordMaker(spec, start, batches, process_group, reporter.timesheet)
        self._turn = Turn(is_needed=start.learner.plan.uses("cuda_graph"))
        self._unreported: _Unreported | None = None

    def run(self) -> Result:
        start = self._start
        if start.is_stopped and start.step:
            self._end_at_the_checkpoint(start.step)
            return "stopped"
        if start.step < self._course.last_step and self._must_yield_before(start.step + 1):
            return "yielded"
        if not start.is_resumed and 0 in self._listed_saves:
            self._saver.write(self._saver.snapshot(self._learner, 0, is_final=False))
        window = self._spec.logging.profile if self._process_group.is_leader else None
        with Tracer(window, self._reporter) as tracer, self._turn:
            step = start.step
            while step < self._course.last_step:
                step += 1
                tracer.before(step)
                due = self._train_one_step(step)
                if due.is_final and step < self._course.last_step:
                    return "stopped" if due.is_last else "yielded"
        return "finished"

    def _train_one_step(self, step: int) -> _Due:
        """With all that is due after it."""
        spec = self._spec
        requests = self._process_group.announce(lambda: self._requests(step))
        ends_its_course = step == self._course.last_step
        validates = ends_its_course or step % int(spec.train.eval_every) == 0
        logs = validates or step == 1 or step % spec.train.log_every == 0
        batch = self._batch(step)
        self._turn.take_for_a_step()
        loss_and_norm = self._learner.step(step, batch, self._course.learning_rate(step), logged=logs)
        self._reporter.heartbeat(step)
        self._report()
        self._saver.raise_if_failed()

        yields, stops, has_work_at_risk, revises = requests()
        if ends_its_course:
            self._course.finish()
        elif revises:
            self._course.revise(step)
        is_last = ends_its_course or stops
        is_final = is_last or yields
        saves = is_final or has_work_at_risk or self._is_saved_by_the_spec(step)
        scores = is_last or spec.is_scored_at(step)
        due = _Due(step, logs or is_last, validates or is_last, scores, saves, is_last, is_final)
        if logs or scores or saves:
            with_metrics = logs and self._process_group.is_leader
            numbers = self._learner.numbers(loss_and_norm, with_metrics=with_metrics)
            if due.validates or due.scores:
                self._evaluate(due, numbers)
            else:
                self._report_later(due, numbers)
        if is_last or self._sampler.is_due():
            self._turn.give_way()
            self._sampler.sample(step)
        return due

    def _batch(self, step: int) -> Ids:
        may_wait = not self._batches.is_at_hand(step)
        if may_wait:
            self._turn.give_way()
        began = time.perf_counter()
        batch = self._batches.batch(step)
        self._records.note_data_wait(since=began)
        if may_wait:
            self._course.leave_out(time.perf_counter() - began)
        return batch

    def _is_saved_by_the_spec(self, step: int) -> bool:
        every = self._spec.checkpoint.every
        return step in self._listed_saves or (every != "auto" and step % every == 0)

    # Only the first worker hears from the service and has the clock, and all must act at the same step.

    def _must_yield_before(self, step: int) -> bool:
        return self._process_group.any(self._reporter.should_yield() and not self._reporter.should_stop(step))

    def _requests(self, step: int) -> list[bool]:
        """Whether to yield, stop, save and revise the course. In a gang they travel while the step runs."""
        return [
            self._reporter.should_yield(),
            self._reporter.should_stop(step),
            self._saver.is_due(),
            self._course.is_revision_due(step),
        ]

    # A step that is only logged or saved

    def _report_later(self, due: _Due, numbers: StepNumbers) -> None:
        record = self._records.begin(due.step, numbers) if due.logs else None
        checkpoint = None
        if due.saves:
            self._turn.give_way()
            checkpoint = self._saver.snapshot(self._learner, due.step, is_final=due.is_final)
        self._unreported = _Unreported(due.step, numbers, record, checkpoint)
        # The workers of a gang must report together, and only the first knows whether it has made a copy.
        may_have_no_copy = due.saves and self._process_group.size > 1
        has_no_copy = checkpoint is not None and not checkpoint.is_a_copy
        if has_no_copy or may_have_no_copy or not self._learner.runs_ahead:
            self._report()

    def _report(self) -> None:
        if not self._unreported:
            return
        step, numbers, record, checkpoint = self._unreported
        self._unreported = None
        self._turn.give_way()
        bad_steps = numbers.values["bad_steps"]  # The device is past that step once this is read.
        if record:
            self._turn.take()
            self._reporter.record(self._records.finish(record))
        _fail_if_diverged(step, bad_steps, final_metrics={})
        if checkpoint:
            self._turn.give_way()
            self._saver.write(checkpoint)

    # A step that is validated or scored

    def _evaluate(self, due: _Due, numbers: StepNumbers) -> None:
        self._turn.give_way()
        bad_steps = numbers.values["bad_steps"]  # The device has caught up once this is read.
        record = self._records.finish(self._records.begin(due.step, numbers)) if due.logs else {}
        if due.validates:
            record |= self._validate("val")
        if due.is_last:
            record |= self._validate("test")
        task_scores = self._task_scores(due.step) if due.scores else {}
        self._record_if_any(due.step, record | task_scores)
        _fail_if_diverged(due.step, bad_steps, final_metrics=record if due.is_last else {})
        if self._is_the_best(due.step, record) or due.saves:
            checkpoint = self._saver.snapshot(
                self._learner, due.step, is_final=due.is_final, is_only_the_best=not due.saves
            )
            self._saver.write(checkpoint)

    def _end_at_the_checkpoint(self, step: int) -> None:
        """For a run that was stopped while it had no worker. It is scored, and takes no further step."""
        losses = self._validate("val") | self._validate("test")
        self._record_if_any(step, losses | self._task_scores(step))
        _fail_if_diverged(step, float(self._learner.bad_steps), final_metrics=losses)
        if self._is_the_best(step, losses):
            self._saver.write(self._saver.snapshot(self._learner, step, is_final=True))
        self._sampler.sample(step)

    def _record_if_any(self, step: int, values: Record) -> None:
        if values:
            self._reporter.record({"step": step, "tokens": step * self._spec.tokens_per_step} | values)

    def _validate(self, kind: HeldOut) -> Record:
        """Each worker takes a part of each source's sequences."""
        with self._reporter.timesheet.on("validation"):
            sets = self._batches.validation() if kind == "val" else self._batches.test()
            if not sets:
                return {}
            began = time.perf_counter()
            group = self._process_group
            own_sequences = [source.sequences[group.rank :: group.size] for source in sets]
            own_sums = self._learner.validator.sums(own_sequences, self._reporter.heartbeat)
            sums = [group.sum(of_a_source) for of_a_source in own_sums]
            record = self._learner.objective.validation_metrics(kind, sets, sums)
            if kind == "val":
                targets = sum(source.targets for source in sets)
                record["val_tokens_per_second"] = rounded(targets / (time.perf_counter() - began))
            return record

    def _task_scores(self, step: int) -> Record:
        if not self._score_tasks:
            return {}
        with self._reporter.timesheet.on("scores"):
            return self._score_tasks(self._learner.model, step)

    def _is_the_best(self, step: int, record: Record) -> bool:
        return self._spec.checkpoint.best and self._saver.note_validation(step, record.get("val_loss"))


def _fail_if_diverged(step: int, bad_steps: float, final_metrics: Record) -> None:
    ends_finite = all(math.isfinite(value or 0) for value in final_metrics.values())
    if bad_steps >= MAX_BAD_STEPS or not ends_finite:
        first_bad_step = step - max(0, int(bad_steps) - 1)
        raise Diverged(
            f"{DIVERGED}: its loss or gradient has been NaN or infinite since step "
            f"{first_bad_step:,}. Lower optimizer.lr, or lengthen schedule.warmup"
        )
