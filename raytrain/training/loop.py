"""The training loop. What it needs from outside is in `Batches`, `Reporter` and `Checkpoints`."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, NamedTuple, Protocol

import torch

from raytrain import custom_metrics
from raytrain.data.loading.scoring import ValidationSet
from raytrain.errors import DIVERGED, BadInput
from raytrain.metrics import Record
from raytrain.spec import Spec
from raytrain.training.building import build_learner
from raytrain.training.checkpoints import BestCheckpoint, CheckpointStorage, Saver, load_state
from raytrain.training.devices import claim_device, use_own_stream
from raytrain.training.fast.proof import ProofStore
from raytrain.training.inference.live_samples import Sampler, SampleSink
from raytrain.training.optim.schedules import learning_rate
from raytrain.training.preparing import Chooser, FirstBatch, choose_paths, speed_up
from raytrain.training.process_group import ProcessGroup
from raytrain.training.profiling import TraceKeeper, Tracer
from raytrain.training.step import Learner
from raytrain.training.timing import StepTimer
from raytrain.training.validation import score

MAX_BAD_STEPS = 5
Result = Literal["finished", "stopped", "yielded"]
TaskScores = Callable[[Any, int], Record]  # of a model at a step


class Batches(FirstBatch, Protocol):
    stop_ids: tuple[int, ...]

    def epoch(self, step: int) -> float | None: ...

    def validation(self) -> list[ValidationSet]: ...

    def test(self) -> list[ValidationSet]: ...


class Reporter(Chooser, SampleSink, TraceKeeper, Protocol):
    def begin(self, step: int, spec: Spec, parameters: int) -> None:
        """Training goes on from this step, with every `auto` of the spec resolved."""

    def heartbeat(self, step: int | None = None) -> None: ...

    def record(self, record: Record) -> None: ...

    def should_yield(self) -> bool:
        """Save, and leave the rest to a later attempt."""

    def should_stop(self, step: int) -> bool:
        """End the run for good, with this step scored and saved as its last."""


class Diverged(BadInput):
    pass


class _Start(NamedTuple):
    learner: Learner
    spec: Spec  # with every `auto` resolved
    done: int | None  # the step of its checkpoint
    best: BestCheckpoint | None
    is_stopped: bool  # it is to end at that checkpoint


def train(
    spec: Spec,
    batches: Batches,
    report: Reporter,
    checkpoints: CheckpointStorage,
    device: torch.device | None = None,
    process_group: ProcessGroup | None = None,
    proofs: ProofStore | None = None,
    on_tasks: TaskScores | None = None,
) -> Result:
    """However it ends, the step that it ends at is saved."""
    custom_metrics.take()  # an earlier attempt's
    process_group, device = (
        process_group or ProcessGroup(),
        device or claim_device(None, torch.get_num_threads(), True),
    )
    learner, spec, done, best, is_stopped = _prepare(
        spec, batches, report, checkpoints, device, process_group, proofs
    )
    timer, sampler = StepTimer(spec, device, done or 0), Sampler(spec, learner, batches.eos_id, report)
    last, extra_saves = spec.last_step, set(spec.checkpoint.at)
    if done and is_stopped:
        _score_checkpoint(
            spec,
            done,
            learner,
            batches,
            report,
            Saver(checkpoints, process_group, best),
            process_group,
            on_tasks,
        )
        sampler.sample_if_due(done, is_last=True)
        return "stopped"
    if (done or 0) < last and process_group.any(
        report.should_yield() and not report.should_stop((done or 0) + 1)
    ):
        return "yielded"
    window = spec.logging.profile if process_group.is_leader else None
    with Saver(checkpoints, process_group, best) as saver, Tracer(window, report) as tracer:
        if done is None and 0 in extra_saves:
            saver.save(learner, 0, is_final=False)
        for step in range((done or 0) + 1, last + 1):
            validates = step == last or step % spec.train.eval_every == 0
            logs = validates or step == 1 or step % spec.train.log_every == 0
            tracer.before(step)
            with timer.timing("data"):
                batch = batches.batch(step)
            numbers = learner.step(step, batch, learning_rate(spec, step), logged=logs)
            report.heartbeat(step)
            saver.raise_if_failed()
            yields, stops = map(bool, process_group.sum([report.should_yield(), report.should_stop(step)]))
            is_last = step == last or stops
            saves = is_last or yields or step % spec.checkpoint.every == 0 or step in extra_saves
            scores: Record = {}
            if on_tasks and (is_last or spec.is_scored_at(step)):
                with timer.timing("sample"):
                    scores = on_tasks(learner.model, step)
            if logs or is_last:
                record = _record(spec, step, learner, numbers, batches, process_group)
                record |= learner.token_metrics.read() if logs and process_group.is_leader else {}
                record |= custom_metrics.take() if spec.factories else {}
                record |= timer.record(step, learner.optimizer_seconds) | learner.compile_cost
                if validates or is_last:
                    record |= score("val", learner, batches.validation(), process_group, report.heartbeat)
                    saves |= spec.checkpoint.best and saver.note_validation(step, record.get("val_loss"))
                if is_last:
                    record |= score("test", learner, batches.test(), process_group, report.heartbeat)
                report.record(record | scores)
                _fail_if_diverged(learner, step, record if is_last else {})
                timer.restart(step)
            elif scores:
                report.record({"step": step, "tokens": step * spec.tokens_per_step, **scores})
            if saves:
                _fail_if_diverged(learner, step, {})
                with timer.timing("checkpoint"):
                    saver.save(learner, step, is_final=is_last or yields)
            with timer.timing("sample"):
                sampler.sample_if_due(step, is_last)
            if step < last and (stops or yields):
                return "stopped" if stops else "yielded"
    return "finished"


def _score_checkpoint(
    spec: Spec,
    step: int,
    learner: Learner,
    batches: Batches,
    report: Reporter,
    saver: Saver,
    process_group: ProcessGroup,
    on_tasks: TaskScores | None,
) -> None:
    """For a run that was stopped while it had no worker. It takes no further step."""
    scores = score("val", learner, batches.validation(), process_group, report.heartbeat)
    scores |= score("test", learner, batches.test(), process_group, report.heartbeat)
    if record := scores | (on_tasks(learner.model, step) if on_tasks else {}):
        report.record({"step": step, "tokens": step * spec.tokens_per_step, **record})
    _fail_if_diverged(learner, step, scores)
    with saver:
        if spec.checkpoint.best and saver.note_validation(step, scores.get("val_loss")):
            saver.save(learner, step, is_final=True)


def _prepare(
    spec: Spec,
    batches: Batches,
    report: Reporter,
    checkpoints: CheckpointStorage,
    device: torch.device,
    process_group: ProcessGroup,
    proofs: ProofStore | None,
) -> _Start:
    base_model = cache(checkpoints.base_model)  # another node has to copy it
    if process_group.is_leader:
        spec = choose_paths(spec, batches, device, report, proofs, base_model)
    spec = process_group.gather(spec)[0]
    if spec.train.cuda_graph:
        use_own_stream(device)
    weights = folder = checkpoints.newest()
    if spec.model.base and (spec.model.lora or not folder):
        weights = base_model()
    learner = build_learner(
        spec,
        batches.eos_id,
        device,
        process_group,
        weights if spec.model.base else None,
        batches.has_examples,
        batches.stop_ids,
    )
    done, best = load_state(learner, folder) if folder else (None, None)
    if (spec.checkpoint.start or "").endswith(f"@{done}"):
        best = None  # it was another run's
    has_steps_left = (done or 0) < spec.last_step
    is_stopped = has_steps_left and process_group.any(report.should_stop(done or 0))
    if has_steps_left and not is_stopped:
        speed_up(learner, spec, batches.batch((done or 0) + 1), report, process_group)
    report.begin(done or 0, spec, sum(weight.numel() for weight in learner.model.parameters()))
    return _Start(learner, spec, done, best, is_stopped)


def _record(
    spec: Spec,
    step: int,
    learner: Learner,
    numbers: torch.Tensor,
    batches: Batches,
    process_group: ProcessGroup,
) -> Record:
    loss, grad_norm = numbers.tolist()
    record: Record = {
        "step": step,
        "loss": process_group.sum([loss])[0],
        "lr": learning_rate(spec, step),
        "grad_norm": grad_norm,
        "tokens": step * spec.tokens_per_step,
    }
    if learner.loss_scale:
        record["loss_scale"] = learner.loss_scale.factor.item()
        if not math.isfinite(grad_norm) and not learner.bad_steps:  # the scale's overflow, not the run's
            del record["grad_norm"]
    if (epoch := batches.epoch(step)) is not None:
        record["epoch"] = round(epoch, 4)
    return record


def _fail_if_diverged(learner: Learner, step: int, final: Record) -> None:
    bad_steps = int(learner.bad_steps)
    if bad_steps >= MAX_BAD_STEPS or not all(math.isfinite(value or 0) for value in final.values()):
        raise Diverged(
            f"{DIVERGED}: its loss or gradient has been NaN or infinite since step "
            f"{step - max(0, bad_steps - 1):,}. Lower optimizer.lr, or lengthen schedule.warmup"
        )
