"""From a trail to its diagnosis."""

import math
from collections.abc import Iterator
from dataclasses import replace

from raytrain.diagnose import course_rules, curve_rules
from raytrain.diagnose.trail import Trail
from raytrain.metrics import METRICS, Record, in_catalogue_order, is_custom, is_score
from raytrain.types.findings import Diagnosis, Finding, Reading, Severity
from raytrain.types.runs import EVALUATION, KEPT
from raytrain.utils.formatting import plural

RAYTRAIN = "raytrain"
_TIMINGS = (
    "eval_runtime",
    "eval_samples_per_second",
    "eval_steps_per_second",
)  # of Trainer: not worth a chart
MAIN = (
    "step",
    "loss",
    "best_loss",
    "val_loss",
    "accuracy",
    "val_reward_accuracy",
    "val_reward_margin",
    "grad_norm",
    "lr",
    "epoch",
    "tokens",
    "tokens_per_second",
    "step_ms",
    "mfu",
    "seconds_left",
    "reward",
    "rewards/accuracies",
)


def diagnose(trail: Trail) -> Diagnosis:
    trail = replace(trail, latest=trail.latest | _time_left(trail))
    rules = (*course_rules.RULES, *(() if trail.format == EVALUATION else curve_rules.RULES))
    found = [finding for stage in trail.earlier_stages for finding in _of_earlier_stage(stage)]
    found += _of_unjudged_stages(trail)
    for rule in rules:
        found += [_in_stage(each, trail) if trail.stage > 1 else each for each in rule(trail)]
    findings = sorted(found, key=lambda finding: _gravity(finding.severity))
    return Diagnosis(
        headline=_headline(trail, findings),
        format=trail.format or "unknown",
        train_records=trail.train_records,
        eval_records=trail.eval_records,
        train_loss=trail.latest.get("loss"),
        eval_loss=trail.latest.get("eval_loss", trail.latest.get("val_loss")),
        step=trail.step,
        total_steps=trail.total_steps,
        readings=_readings(trail),
        findings=findings,
        stage=trail.stage,
    )


def _in_stage(finding: Finding, trail: Trail) -> Finding:
    return replace(finding, message=f"Stage {trail.stage}: {finding.message}")


def _of_earlier_stage(stage: Trail) -> Iterator[Finding]:
    """What went wrong in it, since later stages build on it, and a line about its course."""
    gravest = {"no": Severity.ERROR, "maybe": Severity.WARNING, "likely": Severity.INFO}[stage.is_retried]
    for finding in course_rules.failures(stage):
        severity = max(finding.severity, gravest, key=_gravity)
        yield _in_stage(replace(finding, severity=severity), stage)
    for rule in curve_rules.RULES:
        yield from (_in_stage(each, stage) for each in rule(stage) if each.severity is not Severity.INFO)
    summary = f"Stage {stage.stage} has {plural(stage.train_records, 'training record')}"
    if stage.step:
        summary += f", up to step {stage.step:,}"
    for name in ("loss", "val_loss", "reward"):
        values = [value for _, value in stage.finite(name)]
        if values:
            summary += f". Its {name} went from {values[0]:.4g} to {values[-1]:.4g}"
            break
    yield Finding("earlier_stage", Severity.INFO, f"{summary}.")


def _of_unjudged_stages(trail: Trail) -> Iterator[Finding]:
    count = trail.stage - 1 - len(trail.earlier_stages)
    if count:
        message = f"Of {trail.stage:,} stages, the {count:,} after the first are not judged."
        yield Finding("many_stages", Severity.WARNING, message)


def _gravity(severity: Severity) -> int:
    """The gravest is 0."""
    return list(Severity).index(severity)


def _time_left(trail: Trail) -> Record:
    is_known = "seconds_left" in trail.latest or trail.format in (RAYTRAIN, *KEPT)
    if is_known or not (trail.total_steps and (each := trail.latest.get("step_ms"))):
        return {}
    return {"seconds_left": (trail.total_steps - (trail.step or 0)) * each / 1000}


def _headline(trail: Trail, findings: list[Finding]) -> str:
    errors, warnings = (sum(each.severity is kind for each in findings) for kind in list(Severity)[:2])
    counted = [plural(number, noun) for number, noun in ((errors, "error"), (warnings, "warning")) if number]
    if trail.format == EVALUATION:
        course = f"{trail.step:,} of {plural(trail.total_steps or 0, 'score')} made"
    elif trail.end == "finished":
        course = f"Finished at step {trail.step:,}" if trail.step and trail.total_steps else "Finished"
    elif trail.step:
        total = f" of {trail.total_steps:,}" if trail.total_steps else ""
        course = f"{'Failed at' if trail.failure else 'At'} step {trail.step:,}{total}"
    elif trail.train_records:
        course = f"{'Failed after' if trail.failure else 'After'} {plural(trail.train_records, 'record')}"
    else:
        course = "Failed before its first logged step" if trail.failure else "No step logged yet"
    if trail.stage > 1:
        course += f" in stage {trail.stage}"
    loss = trail.latest.get("loss")
    with_loss = "" if "loss" not in trail.latest else ", loss NaN" if loss is None else f", loss {loss:.4g}"
    return f"{course}{with_loss}: {' and '.join(counted) or 'nothing wrong found'}."


def _readings(trail: Trail) -> list[Reading]:
    values = dict(trail.latest)
    is_entropy = trail.objective == "cross-entropy"
    values.pop("eval_loss", None)
    if trail.end == "finished" or trail.failure:
        values.pop("seconds_left", None)
    readings = []
    for name in in_catalogue_order(set(values)):
        metric = METRICS.get(name.partition("/")[0] if trail.format == RAYTRAIN else name)
        is_of_held_out_text = trail.objective == "distillation" and name.startswith(("val_", "test_"))
        unit = (
            metric.unit if metric and (is_entropy or is_of_held_out_text or not name.endswith("loss")) else ""
        )
        origin = metric.origin if metric and trail.format == RAYTRAIN else "log"
        is_own = trail.format in (RAYTRAIN, *KEPT) and is_custom(name) and not name.endswith(_TIMINGS)
        own = "code" if is_own else "eval" if is_score(name) else None
        readings.append(Reading(name, values[name], unit, own or origin, bool(own) or name in MAIN))
    if is_entropy and (loss := values.get("loss")) is not None and 0 < loss < 20:
        readings.append(Reading("perplexity", math.exp(loss), "", "derived", False))
    return readings
