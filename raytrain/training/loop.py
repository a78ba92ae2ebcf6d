"""The training loop. What it needs from outside is in `Batches`, `Reporter` and `Checkpoints`."""

import math
from typing import Literal, NamedTuple, Protocol

import torch

from raytrain.data.scoring import ValidationSet
from raytrain.data.shards import Ids
from raytrain.errors import DIVERGED, BadInput
from raytrain.metrics import Record
from raytrain.spec import Spec
from raytrain.training.building import build_learner
from raytrain.training.compiling import why_compiling_cannot_work
from raytrain.training.devices import claim_device, is_out_of_memory, use_own_stream
from raytrain.training.learner import Learner
from raytrain.training.pace import Pace
from raytrain.training.samples import Audience, Sampler
from raytrain.training.saving import Checkpoints, Saver
from raytrain.training.schedules import learning_rate
from raytrain.training.settling import settle
from raytrain.training.state import Best, load_state
from raytrain.training.team import Team
from raytrain.training.tracing import TraceKeeper, Tracer
from raytrain.training.validation import score

MAX_BAD_STEPS = 5
Result = Literal["finished", "stopped", "yielded"]


class Batches(Protocol):
    eos_id: int | None
    has_examples: bool

    def batch(self, step: int) -> Ids: ...

    def epoch(self, step: int) -> float | None: ...

    def validation(self) -> list[ValidationSet]: ...

    def test(self) -> list[ValidationSet]: ...


class Reporter(Audience, TraceKeeper, Protocol):
    def doing(self, activity: str) -> None:
        """Something slow is under way before the first step."""

    def begin(self, step: int, spec: Spec, parameters: int) -> None:
        """Training goes on from this step, with every `auto` of the spec settled."""

    def advance(self, step: int | None = None) -> None: ...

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
    best: Best | None
    is_stopped: bool  # it is to end at that checkpoint


def train(
    spec: Spec,
    batches: Batches,
    report: Reporter,
    checkpoints: Checkpoints,
    device: torch.device | None = None,
    team: Team | None = None,
) -> Result:
    """However it ends, the step that it ends at is saved."""
    team, device = team or Team(), device or claim_device(None, torch.get_num_threads(), True)
    learner, spec, done, best, is_stopped = _prepare(spec, batches, report, checkpoints, device, team)
    pace, sampler = Pace(spec, device, done or 0), Sampler(spec, learner, batches.eos_id, report)
    last, extra_saves = spec.last_step, set(spec.checkpoint.at)
    if done and is_stopped:
        _score_checkpoint(spec, done, learner, batches, report, Saver(checkpoints, team, best), team)
        sampler.sample_if_due(done, is_last=True)
        return "stopped"
    if (done or 0) < last and team.any(report.should_yield() and not report.should_stop((done or 0) + 1)):
        return "yielded"
    window = spec.logging.profile if team.is_leader else None
    with Saver(checkpoints, team, best) as saver, Tracer(window, report) as tracer:
        if done is None and 0 in extra_saves:
            saver.save(learner, 0, is_final=False)
        for step in range((done or 0) + 1, last + 1):
            validates = step == last or step % spec.train.eval_every == 0
            logs = validates or step == 1 or step % spec.train.log_every == 0
            tracer.before(step)
            with pace.timing("data"):
                batch = batches.batch(step)
            glance = learner.glance(batch) if logs and team.is_leader else None
            numbers = learner.step(step, batch, learning_rate(spec, step), timed=logs)
            report.advance(step)
            saver.raise_if_failed()
            yields, stops = map(bool, team.sum([report.should_yield(), report.should_stop(step)]))
            is_last = step == last or stops
            saves = is_last or yields or step % spec.checkpoint.every == 0 or step in extra_saves
            if logs or is_last:
                record = _record(spec, step, learner, numbers, glance, batches, team)
                record |= pace.record(step, learner.optimizer_seconds) | learner.compile_cost
                if validates or is_last:
                    record |= score("val", learner, batches.validation(), team, report.advance)
                    saves |= spec.checkpoint.best and saver.note_validation(step, record.get("val_loss"))
                if is_last:
                    record |= score("test", learner, batches.test(), team, report.advance)
                report.record(record)
                _fail_if_diverged(learner, step, record if is_last else {})
                pace.restart(step)
            if saves:
                _fail_if_diverged(learner, step, {})
                with pace.timing("checkpoint"):
                    saver.save(learner, step, is_final=is_last or yields)
            with pace.timing("sample"):
                sampler.sample_if_due(step, is_last)
            if step < last and (stops or yields):
                return "stopped" if stops else "yielded"
    return "finished"


def _score_checkpoint(
    spec: Spec, step: int, learner: Learner, batches: Batches, report: Reporter, saver: Saver, team: Team
) -> None:
    """For a run that was stopped while it had no worker. It takes no further step."""
    scores = score("val", learner, batches.validation(), team, report.advance)
    scores |= score("test", learner, batches.test(), team, report.advance)
    if scores:
        report.record({"step": step, "tokens": step * spec.tokens_per_step, **scores})
    _fail_if_diverged(learner, step, scores)
    with saver:
        if spec.checkpoint.best and saver.note_validation(step, scores.get("val_loss")):
            saver.save(learner, step, is_final=True)


def _prepare(
    spec: Spec, batches: Batches, report: Reporter, checkpoints: Checkpoints, device: torch.device, team: Team
) -> _Start:
    spec = team.gather(settle(spec, device))[0]
    if spec.train.cuda_graph and (device.type != "cuda" or team.size > 1):
        report.log("training without a CUDA graph, which is for a single worker on a GPU")
        spec.train.cuda_graph = False
    if spec.train.cuda_graph:
        use_own_stream(device)
    weights = folder = checkpoints.newest()
    if spec.model.base and (spec.model.lora or not folder):
        weights = checkpoints.base_model()
    learner = build_learner(
        spec, batches.eos_id, device, team, weights if spec.model.base else None, batches.has_examples
    )
    done, best = load_state(learner, folder) if folder else (None, None)
    if (spec.checkpoint.start or "").endswith(f"@{done}"):
        best = None  # it was another run's
    has_steps_left = (done or 0) < spec.last_step
    is_stopped = has_steps_left and team.any(report.should_stop(done or 0))
    if has_steps_left and not is_stopped:
        batch = batches.batch((done or 0) + 1)
        if spec.train.compile:
            report.doing("compiling")
            if obstacle := next(filter(None, team.gather(_try_compiling(learner, batch))), None):
                report.log(f"training uncompiled, because {obstacle}")
                learner.stay_uncompiled()
                spec.train.compile = False
        learner.join_team(batch)
        if spec.train.cuda_graph:
            _capture(learner, batch)
    report.begin(done or 0, spec, sum(weight.numel() for weight in learner.model.parameters()))
    return _Start(learner, spec, done, best, is_stopped)


def _try_compiling(learner: Learner, batch: Ids) -> str | None:
    if obstacle := why_compiling_cannot_work(learner.device):
        return obstacle
    try:
        learner.compile(batch)
    except torch._dynamo.exc.TorchDynamoException as error:
        if is_out_of_memory(error):
            raise
        return f"torch.compile failed: {' '.join(str(error).split())[:300]}"
    return None


def _capture(learner: Learner, batch: Ids) -> None:
    """A failed capture can leave the stream unusable, so there is no going on without the graph."""
    try:
        learner.capture(batch)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())[:300]
        raise BadInput(f"its step cannot be captured, so set train.cuda_graph to false: {cause}") from error


def _record(
    spec: Spec,
    step: int,
    learner: Learner,
    numbers: torch.Tensor,
    glance: torch.Tensor | None,
    batches: Batches,
    team: Team,
) -> Record:
    loss, grad_norm = numbers.tolist()
    record: Record = {
        "step": step,
        "loss": team.sum([loss])[0],
        "lr": learning_rate(spec, step),
        "grad_norm": grad_norm,
        "tokens": step * spec.tokens_per_step,
    }
    if learner.loss_scale:
        record["loss_scale"] = learner.loss_scale.factor.item()
        if not math.isfinite(grad_norm) and not learner.bad_steps:  # the scale's overflow, not the run's
            del record["grad_norm"]
    if glance is not None:
        record["accuracy"], record["entropy"] = glance.tolist()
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
