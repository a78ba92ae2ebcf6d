"""The training loop. It knows no Ray: what it needs from outside is in `interfaces.py`."""

import math
import time
from collections.abc import Callable
from typing import Any, Literal

import torch

from raytrain import custom_metrics
from raytrain.errors import DIVERGED, BadInput
from raytrain.metrics import Record, rounded
from raytrain.spec import Spec
from raytrain.training.checkpoints import Saver
from raytrain.training.devices import claim_device
from raytrain.training.fast.proof import ProofStore
from raytrain.training.inference.live_samples import Sampler
from raytrain.training.interfaces import Batches, CheckpointStorage, Reporter
from raytrain.training.objectives.base import HeldOut
from raytrain.training.optim.schedules import learning_rate
from raytrain.training.preparing import StartingPoint, prepare
from raytrain.training.process_group import ProcessGroup
from raytrain.training.profiling import Tracer
from raytrain.training.timing import StepTimer

MAX_BAD_STEPS = 5
Result = Literal["finished", "stopped", "yielded"]
TaskScores = Callable[[Any, int], Record]  # of a model at a step


class Diverged(BadInput):
    pass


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
    with Saver(checkpoints, process_group, start.best) as saver:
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
        self._last_step = spec.last_step
        self._listed_saves = set(spec.checkpoint.at)
        self._timer = StepTimer(spec, start.learner.plan, start.learner.device, start.step)
        self._sampler = Sampler(spec, start.learner, batches.eos_id, reporter)

    def run(self) -> Result:
        start = self._start
        if start.is_stopped and start.step:
            self._end_at_the_checkpoint(start.step)
            return "stopped"
        if start.step < self._last_step and self._must_yield_before(start.step + 1):
            return "yielded"
        if not start.is_resumed and 0 in self._listed_saves:
            self._saver.save(self._learner, 0, is_final=False)
        window = self._spec.logging.profile if self._process_group.is_leader else None
        with Tracer(window, self._reporter) as tracer:
            for step in range(start.step + 1, self._last_step + 1):
                tracer.before(step)
                interruption = self._train_one_step(step)
                if interruption and step < self._last_step:
                    return interruption
        return "finished"

    def _train_one_step(self, step: int) -> Result | None:
        """With what is due after it. Returns how the attempt was asked to end, if it was."""
        spec = self._spec
        validates = step == self._last_step or step % spec.train.eval_every == 0
        logs = validates or step == 1 or step % spec.train.log_every == 0
        with self._timer.timing("data"):
            batch = self._batches.batch(step)
        loss_and_norm = self._learner.step(step, batch, learning_rate(spec, step), logged=logs)
        self._reporter.heartbeat(step)
        self._saver.raise_if_failed()

        yields, stops = self._agreed_requests(step)
        is_last = step == self._last_step or stops
        saves = is_last or yields or step % spec.checkpoint.every == 0 or step in self._listed_saves
        task_scores = self._task_scores(step, is_last)
        if logs or is_last:
            record = self._step_metrics(step, loss_and_norm, logs)
            if validates or is_last:
                record |= self._validate("val")
                saves |= self._is_the_best(step, record)
            if is_last:
                record |= self._validate("test")
            self._reporter.record(record | task_scores)
            self._fail_if_diverged(step, final_metrics=record if is_last else {})
            self._timer.restart(step)
        elif task_scores:
            self._record_scores(step, task_scores)
        if saves:
            self._fail_if_diverged(step, final_metrics={})
            with self._timer.timing("checkpoint"):
                self._saver.save(self._learner, step, is_final=is_last or yields)
        with self._timer.timing("sample"):
            self._sampler.sample_if_due(step, is_last)
        if stops:
            return "stopped"
        return "yielded" if yields else None

    def _end_at_the_checkpoint(self, step: int) -> None:
        """For a run that was stopped while it had no worker. It is scored, and takes no further step."""
        losses = self._validate("val") | self._validate("test")
        task_scores = self._score_tasks(self._learner.model, step) if self._score_tasks else {}
        if losses or task_scores:
            self._record_scores(step, losses | task_scores)
        self._fail_if_diverged(step, final_metrics=losses)
        if self._is_the_best(step, losses):
            self._saver.save(self._learner, step, is_final=True)
        self._sampler.sample_if_due(step, is_last=True)

    # Only the first worker hears from the service, and all must act at the same step.

    def _must_yield_before(self, step: int) -> bool:
        return self._process_group.any(self._reporter.should_yield() and not self._reporter.should_stop(step))

    def _agreed_requests(self, step: int) -> tuple[bool, bool]:
        """Whether to yield, and whether to stop."""
        yields, stops = self._process_group.sum(
            [self._reporter.should_yield(), self._reporter.should_stop(step)]
        )
        return bool(yields), bool(stops)

    # Metrics

    def _step_metrics(self, step: int, loss_and_norm: torch.Tensor, was_logged: bool) -> Record:
        learner = self._learner
        own_loss, grad_norm = loss_and_norm.tolist()
        record: Record = {
            "step": step,
            "loss": self._process_group.sum([own_loss])[0],
            "lr": learning_rate(self._spec, step),
            "grad_norm": grad_norm,
            "tokens": step * self._spec.tokens_per_step,
        }
        if learner.loss_scale:
            record["loss_scale"] = learner.loss_scale.factor.item()
            # An overflow that a lower loss scale will cure says nothing about the run.
            if not math.isfinite(grad_norm) and not learner.bad_steps:
                del record["grad_norm"]
        epoch = self._batches.epoch(step)
        if epoch is not None:
            record["epoch"] = round(epoch, 4)
        if was_logged and self._process_group.is_leader:
            record |= learner.objective.read_metrics()
        if self._spec.factories:
            record |= custom_metrics.take()
        return record | self._timer.record(step, learner.optimizer_seconds) | learner.compile_cost

    def _validate(self, kind: HeldOut) -> Record:
        """Each worker takes a part of each source's sequences."""
        sets = self._batches.validation() if kind == "val" else self._batches.test()
        if not sets:
            return {}
        began = time.perf_counter()
        group = self._process_group
        sums = []
        for source in sets:
            own_sequences = source.sequences[group.rank :: group.size]
            sums.append(group.sum(self._learner.validation_sums(own_sequences, self._reporter.heartbeat)))
        record = self._learner.objective.validation_metrics(kind, sets, sums)
        if kind == "val":
            targets = sum(source.targets for source in sets)
            record["val_tokens_per_second"] = rounded(targets / (time.perf_counter() - began))
        return record

    def _is_the_best(self, step: int, record: Record) -> bool:
        return self._spec.checkpoint.best and self._saver.note_validation(step, record.get("val_loss"))

    def _task_scores(self, step: int, is_last: bool) -> Record:
        if not self._score_tasks or not (is_last or self._spec.is_scored_at(step)):
            return {}
        with self._timer.timing("sample"):  # Like sampling, it does not count as a step's time.
            return self._score_tasks(self._learner.model, step)

    def _record_scores(self, step: int, scores: Record) -> None:
        self._reporter.record({"step": step, "tokens": step * self._spec.tokens_per_step, **scores})

    def _fail_if_diverged(self, step: int, final_metrics: Record) -> None:
        bad_steps = int(self._learner.bad_steps)
        ends_finite = all(math.isfinite(value or 0) for value in final_metrics.values())
        if bad_steps >= MAX_BAD_STEPS or not ends_finite:
            first_bad_step = step - max(0, bad_steps - 1)
            raise Diverged(
                f"{DIVERGED}: its loss or gradient has been NaN or infinite since step "
                f"{first_bad_step:,}. Lower optimizer.lr, or lengthen schedule.warmup"
            )
