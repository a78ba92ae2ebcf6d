"""Findings about how the training went: failures, an early end, and what slows it."""

import math
from collections.abc import Iterator
from statistics import median

from raytrain.diagnose.trail import Failure, Trail
from raytrain.types.findings import Finding, Severity
from raytrain.utils.formatting import duration, plural

ERROR, WARNING, INFO = Severity
MAX_DATA_SHARE = 0.2
_FAILURES = {
    "out_of_memory": ("ran out of memory", "Lower the micro-batch or the sequence length."),
    "killed": (
        "was killed",
        "It did not fail by itself: look at the job's limits, and the machine's memory.",
    ),
    "traceback": ("ended in a traceback", "The steps since its last checkpoint are lost."),
    "loss_nan": ("failed", "A retry of the same spec would fail too."),
    "leak": ("failed", "Its losses would mean nothing: mend the model, and submit it again."),
    "failed": ("failed", "Once the cause is gone, `raytrain retry` goes on from its checkpoint."),
    "evaluation_failed": ("failed", "The scores that it made are kept, and `raytrain retry` makes the rest."),
    "command_failed": ("failed", "Its log has its output, and `raytrain retry` starts it again."),
}


def _reached(trail: Trail) -> str:
    total = f" of {trail.total_steps:,}" if trail.total_steps else ""
    return f"at step {trail.step:,}{total}" if trail.step else "before its first logged step"


def failures(trail: Trail) -> Iterator[Finding]:
    failure = trail.failure
    if failure:
        what, advice = _FAILURES[failure.kind]
        is_after = trail.end == "finished"
        when = (
            "after its last step" if is_after else _reached(trail) if trail.step or not trail.records else ""
        )
        consequence = "Check that the model was saved." if is_after else advice
        fact = f"The run {what} {when}".strip()
        message = f"{fact} ({failure.text.rstrip('.')}). {consequence}"
        yield Finding(failure.kind, WARNING if is_after else ERROR, message)
    if trail.survived:
        fact = f"The run went on after a fault ({trail.survived.text.rstrip('.')})."
        yield Finding("survived", INFO, f"{fact} If that repeats, it costs time.")
    if trail.ignored_failure:
        fact = f"The command succeeded, though a part of it {_cause(trail.ignored_failure)}."
        consequence = "What followed may have used missing or old results: `set -e` ends a script there."
        yield Finding("ignored_failure", WARNING, f"{fact} {consequence}")
    if trail.first_failed_start and trail.last_failed_start:
        fact = f"After this attempt, {plural(trail.failed_starts, 'start')} failed with no step logged"
        if trail.failed_starts == 1:
            causes = f"it {_cause(trail.first_failed_start)}"
        else:
            causes = f"the first {_cause(trail.first_failed_start)}, "
            causes += f"and the last {_cause(trail.last_failed_start)}"
        consequence = "The numbers here are not those of the newest start."
        if trail.failure:
            consequence = "That may be a mere result of this attempt's failure."
        yield Finding("failed_start", WARNING, f"{fact}; {causes}. {consequence}")
    if trail.first_failure:
        attempts = plural(trail.failed_before, "earlier attempt")
        fact = f"{attempts} failed; the first {_cause(trail.first_failure)}."
        yield Finding("earlier_attempts", INFO, f"{fact} Only the last that logged a step is judged.")


def _cause(failure: Failure) -> str:
    return f"{_FAILURES[failure.kind][0]} ({failure.text.rstrip('.')})"


def unread_steps(trail: Trail) -> Iterator[Finding]:
    if trail.unread_line:
        fact = f'Some steps are in no known format, such as "{trail.unread_line}".'
        yield Finding("unread_steps", WARNING, f"{fact} They are not judged: print them as JSON lines.")
    if trail.unread_nan:
        fact = f'The loss was NaN or infinite from "{trail.unread_nan}" on.'
        yield Finding("loss_nan", ERROR, f"{fact} Nothing is learnt any more: lower the learning rate.")


def early_end(trail: Trail) -> Iterator[Finding]:
    steps = [
        step
        for record in (trail.having("loss") or trail.having("reward"))[-2:]
        if (step := record.get("step")) is not None
    ]
    if (
        len(steps) == 2
        and trail.step == steps[1]
        and 2 * steps[1] - steps[0] > (trail.total_steps or math.inf)
    ):
        return  # no further line was due
    if trail.end == "cut" and not trail.failure and (trail.total_steps or not trail.train_records):
        consequence = "The run is still going, or it was stopped without a word."
        yield Finding("ended_early", WARNING, f"The log ends {_reached(trail)}. {consequence}")


def waiting_on_data(trail: Trail) -> Iterator[Finding]:
    shares = [
        waited / whole for record, waited in trail.finite("data_ms") if (whole := record.get("step_ms"))
    ][-20:]
    if len(shares) >= 3 and (share := median(shares)) > MAX_DATA_SHARE:
        advice = "The device idles meanwhile: tokenize beforehand, or keep the data on a faster disk."
        yield Finding(
            "waiting_on_data", WARNING, f"{share:.0%} of a step is spent waiting for data. {advice}"
        )


def notices(trail: Trail) -> Iterator[Finding]:
    for warning in trail.service_warnings:
        yield Finding("service", WARNING, f"{warning[0].upper()}{warning[1:]}.")
    if trail.packs_without_flash:
        consequence = "Packed samples can attend to one another: use flash attention, or turn packing off."
        yield Finding(
            "packing_without_flash_attention",
            WARNING,
            f"Packing is on without flash attention. {consequence}",
        )
    percent = trail.throttle_percent
    if percent and percent < 100:
        consequence = f"Where the CPU is the limit, the run takes {100 / percent:.3g} times as long"
        left = trail.latest.get("seconds_left")
        if left:
            consequence += f": {duration(left)} is left, instead of about {duration(left * percent / 100)}"
        yield Finding("cpu_throttle", WARNING, f"The CPU is throttled to {percent}%. {consequence}.")


RULES = (failures, unread_steps, early_end, waiting_on_data, notices)
