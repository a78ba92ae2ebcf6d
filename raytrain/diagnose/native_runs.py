"""The trail of one of raytrain's own runs."""

from collections.abc import Sequence

from raytrain.diagnose.readers.signs import OUT_OF_MEMORY
from raytrain.diagnose.report import RAYTRAIN
from raytrain.diagnose.trail import Failure, Trail
from raytrain.errors import DIVERGED, LEAKS
from raytrain.metrics import Record, latest, rounded
from raytrain.types.findings import Stage
from raytrain.types.lifecycle import FINISHED_WELL, State
from raytrain.types.runs import EVALUATION, KEPT, Outcome, RunDetail

_FAULTS = (Outcome.LOST, Outcome.OUT_OF_MEMORY, Outcome.DISK_FULL)


def trail_of(
    run: RunDetail,
    records: list[Record],
    train_records: int,
    eval_records: int,
    service_warnings: Sequence[str] = (),
    earlier_stages: Sequence[Stage] = (),
) -> Trail:
    """A resumed run's curve is that of an undisturbed one, so all of its attempts are judged as one."""
    values = latest(records) | {"step": run.step}
    values.pop("seconds_left", None)
    if run.seconds_left is not None:
        values["seconds_left"] = rounded(run.seconds_left)
    trail = Trail(RAYTRAIN, records, train_records, eval_records, values, run.step, run.last_step)
    trail.end = "finished" if run.state in FINISHED_WELL else "open"
    if not run.state.is_final:
        trail.service_warnings = [*filter(None, [run.warning]), *service_warnings]
    if run.kind == EVALUATION:
        trail.format = run.kind
        trail.failure = Failure("evaluation_failed", run.reason or "") if run.state is State.FAILED else None
        return trail
    if run.kind in KEPT:
        trail.format = run.kind
        trail.failure = _exit_failure(run.reason or "") if run.state is State.FAILED else None
        if run.state is State.SUCCEEDED and run.history and run.history[-1].detail:
            trail.ignored_failure = _exit_failure(run.history[-1].detail)
        trail.earlier_stages = [_trail_of_stage(run, stage) for stage in earlier_stages]
        trail.stage = earlier_stages[-1].number + 1 if earlier_stages else 1
        return trail
    if run.spec.get("dpo") or run.spec.get("distill"):
        trail.objective_of_its_spec = "preference" if run.spec.get("dpo") else "distillation"
    faults = [attempt for attempt in run.history if attempt.outcome in _FAULTS]
    if run.state is State.FAILED:
        trail.failure = _failure(run.reason or "")
    elif faults:
        trail.survived = Failure("failed", faults[-1].detail or "")
    return trail


def _trail_of_stage(run: RunDetail, stage: Stage) -> Trail:
    values = latest(stage.curve)
    step = int(values["step"] or 0)
    return Trail(
        run.kind, stage.curve, stage.train_records, stage.eval_records, values, step, stage=stage.number
    )


def _exit_failure(reason: str) -> Failure:
    return Failure("out_of_memory" if OUT_OF_MEMORY.search(reason) else "command_failed", reason)


def _failure(reason: str) -> Failure:
    if reason.startswith(DIVERGED):
        return Failure("loss_nan", reason)
    if reason.startswith(LEAKS):
        return Failure("leak", reason)
    return Failure("out_of_memory" if reason.startswith("out of memory") else "failed", reason)
