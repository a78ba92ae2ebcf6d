"""The training loop. What it needs from outside is in the three protocols."""

import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Protocol

import torch

from raytrain.data.feed import ValidationSet
from raytrain.data.shards import Ids
from raytrain.errors import BadInput
from raytrain.metrics import Record
from raytrain.spec import Spec
from raytrain.training.hardware import claim_device, is_out_of_memory, settle, why_compiling_cannot_work
from raytrain.training.learner import Learner, StepResult
from raytrain.training.state import load_state, save_state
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


class Checkpoints(Protocol):
    def newest(self) -> Path | None: ...

    def save(self, step: int, write: Callable[[Path], None]) -> None:
        """`write` fills an empty folder. The checkpoint counts once this returns, and not before."""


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
    team, device = team or Team(), device or claim_device(None, 0, torch.get_num_threads(), True)
    learner, done = _prepare(spec, batches, report, checkpoints, device, team)
    settings, pace = spec.train, _Pace(done)
    if done < settings.steps and team.any(should_stop()):
        return False
    for step in range(done + 1, settings.steps + 1):
        result = learner.step(step, batches.batch(step))
        report.advance(step)
        is_last, is_stopping = step == settings.steps, team.any(should_stop())
        validates = is_last or step % settings.eval_every == 0
        saves = is_last or is_stopping or step % spec.checkpoint.every == 0
        if validates or step == 1 or step % settings.log_every == 0:
            record = _record(spec, step, result, pace, team)
            if validates:
                record |= validate(learner, batches.validation(), team, report.advance)
            report.record(record)
            _fail_if_diverged(learner, step, record if is_last else {})
            pace.restart(step)
        if saves:
            _fail_if_diverged(learner, step, {})
            began = time.perf_counter()
            if team.is_leader:
                checkpoints.save(step, partial(save_state, learner, step))
            pace.leave_out(time.perf_counter() - began)
        if is_stopping:
            return is_last
    return True


def _prepare(
    spec: Spec, batches: Batches, report: Reporter, checkpoints: Checkpoints, device: torch.device, team: Team
) -> tuple[Learner, int]:
    spec = team.gather(settle(spec, device))[0]
    learner = Learner(spec, batches.eos_id, device, team)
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


class _Pace:
    def __init__(self, step: int) -> None:
        self.restart(step)

    def restart(self, step: int) -> None:
        self._step, self._since = step, time.perf_counter()

    def leave_out(self, seconds: float) -> None:
        self._since += seconds

    def steps_per_second(self, step: int) -> float:
        return (step - self._step) / (time.perf_counter() - self._since)


def _record(spec: Spec, step: int, result: StepResult, pace: _Pace, team: Team) -> Record:
    return {
        "step": step,
        "loss": team.sum([result.loss.item()])[0],
        "lr": result.lr,
        "grad_norm": result.grad_norm.item(),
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
