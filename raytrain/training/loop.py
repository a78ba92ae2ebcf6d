"""The training loop. What it needs from outside is in `Batches`, `Reporter` and `Checkpoints`."""

import math
import time
from collections.abc import Callable
from typing import Protocol

import torch

from raytrain.data.feed import ValidationSet
from raytrain.data.shards import Ids
from raytrain.errors import BadInput
from raytrain.metrics import Record
from raytrain.spec import Spec
from raytrain.training.building import build_learner
from raytrain.training.compiling import why_compiling_cannot_work
from raytrain.training.devices import claim_device, is_out_of_memory, use_own_stream
from raytrain.training.learner import Learner
from raytrain.training.saving import Checkpoints, Saver
from raytrain.training.schedules import learning_rate
from raytrain.training.settling import settle
from raytrain.training.state import load_state
from raytrain.training.team import Team
from raytrain.training.validation import validate

MAX_BAD_STEPS = 5


class Batches(Protocol):
    eos_id: int | None

    def batch(self, step: int) -> Ids: ...

    def validation(self) -> list[ValidationSet]: ...


class Reporter(Protocol):
    def doing(self, activity: str) -> None:
        """Something slow is under way before the first step."""

    def begin(self, step: int, spec: Spec) -> None:
        """Training goes on from this step, with every `auto` of the spec settled."""

    def advance(self, step: int | None = None) -> None: ...

    def record(self, record: Record) -> None: ...

    def log(self, text: str) -> None: ...


class Diverged(BadInput):
    pass


def train(
    spec: Spec,
    batches: Batches,
    report: Reporter,
    should_stop: Callable[[], bool],
    checkpoints: Checkpoints,
    device: torch.device | None = None,
    team: Team | None = None,
) -> bool:
    """True if the run is finished, False if it stopped on request. Either way its last step is saved."""
    team, device = team or Team(), device or claim_device(None, torch.get_num_threads(), True)
    learner, done = _prepare(spec, batches, report, checkpoints, device, team)
    settings, pace = spec.train, _Pace(done)
    if done < settings.steps and team.any(should_stop()):
        return False
    with Saver(checkpoints) as saver:
        for step in range(done + 1, settings.steps + 1):
            numbers = learner.step(step, batches.batch(step), learning_rate(spec, step))
            report.advance(step)
            saver.raise_if_failed()
            is_last, is_stopping = step == settings.steps, team.any(should_stop())
            validates = is_last or step % settings.eval_every == 0
            if validates or step == 1 or step % settings.log_every == 0:
                record = _record(spec, step, numbers, pace, team)
                if validates:
                    record |= validate(learner, batches.validation(), team, report.advance)
                report.record(record)
                _fail_if_diverged(learner, step, record if is_last else {})
                pace.restart(step)
            if is_last or is_stopping or step % spec.checkpoint.every == 0:
                _fail_if_diverged(learner, step, {})
                began = time.perf_counter()
                if team.is_leader:
                    saver.save(learner, step, is_final=is_last or is_stopping)
                pace.leave_out(time.perf_counter() - began)
            if is_stopping:
                return is_last
    return True


def _prepare(
    spec: Spec, batches: Batches, report: Reporter, checkpoints: Checkpoints, device: torch.device, team: Team
) -> tuple[Learner, int]:
    spec = team.gather(settle(spec, device))[0]
    if spec.train.cuda_graph and (device.type != "cuda" or team.size > 1):
        report.log("training without a CUDA graph, which is for a single worker on a GPU")
        spec.train.cuda_graph = False
    if spec.train.cuda_graph:
        use_own_stream(device)
    learner = build_learner(spec, batches.eos_id, device, team)
    folder = checkpoints.newest()
    done = load_state(learner, folder) if folder else 0
    if done < spec.train.steps:
        batch = batches.batch(done + 1)
        if spec.train.compile:
            report.doing("compiling")
            if obstacle := next(filter(None, team.gather(_try_compiling(learner, batch))), None):
                report.log(f"training uncompiled, because {obstacle}")
                learner.stay_uncompiled()
                spec.train.compile = False
        learner.join_team(batch)
        if spec.train.cuda_graph:
            _capture(learner, batch)
    report.begin(done, spec)
    return learner, done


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


class _Pace:
    def __init__(self, step: int) -> None:
        self.restart(step)

    def restart(self, step: int) -> None:
        self._step, self._since = step, time.perf_counter()

    def leave_out(self, seconds: float) -> None:
        self._since += seconds

    def steps_per_second(self, step: int) -> float:
        return (step - self._step) / (time.perf_counter() - self._since)


def _record(spec: Spec, step: int, numbers: torch.Tensor, pace: _Pace, team: Team) -> Record:
    loss, grad_norm = numbers.tolist()
    return {
        "step": step,
        "loss": team.sum([loss])[0],
        "lr": learning_rate(spec, step),
        "grad_norm": grad_norm,
        "tokens": step * spec.tokens_per_step,
        "tokens_per_second": pace.steps_per_second(step) * spec.tokens_per_step,
    }


def _fail_if_diverged(learner: Learner, step: int, final: Record) -> None:
    bad_steps = int(learner.bad_steps)
    if bad_steps >= MAX_BAD_STEPS or not all(math.isfinite(value or 0) for value in final.values()):
        raise Diverged(
            f"the run diverged: its loss or gradient has been NaN or infinite since step "
            f"{step - max(0, bad_steps - 1):,}. Lower optimizer.lr, or lengthen schedule.warmup"
        )
