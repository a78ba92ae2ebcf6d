"""Findings about how the training went: failures, an early end, and what slows it."""

import math
from collections.abc import Iterator
from statistics import median

from raytrain.diagnose.trail import Trail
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
    "failed": ("failed", "Once the cause is gone, `raytrain retry` goes on from its checkpoint."),
    "evaluation_failed": ("failed", "The scores that it made are kept, and `raytrain retry` makes the rest."),
    "command_failed": ("failed", "Its log has its output, and `raytrain retry` starts it again."),
}


def _reached(trail: Trail) -> str:
    total = f" of {trail.total_steps:,}" if trail.total_steps else ""
    return f"at step {trail.step:,}{total}" if trail.step else "before its first logged step"


def failures(trail: Trail) -> Iterator[Finding]:
    if failure := trail.failure:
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
    if last := trail.last_failed_start:
        fact = f"After this attempt, {plural(trail.failed_starts, 'start')} failed with no step logged"
        consequence = "The numbers here are not those of the newest start."
        message = f"{fact}; the last {_FAILURES[last.kind][0]} ({last.text.rstrip('.')}). {consequence}"
        yield Finding("failed_start", WARNING, message)
    if trail.failed_before:
        fact = f"{plural(trail.failed_before, 'earlier attempt')} failed."
        yield Finding("earlier_attempts", INFO, f"{fact} Only the last that logged a step is judged.")


def early_end(trail: Trail) -> Iterator[Finding]:
    steps = [step for record in trail.having("loss")[-2:] if (step := record.get("step")) is not None]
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
    if (percent := trail.throttle_percent) and percent < 100:
        consequence = f"Where the CPU is the limit, the run takes {100 / percent:.3g} times as long"
        if left := trail.latest.get("seconds_left"):
            consequence += f": {duration(left)} is left, instead of about {duration(left * percent / 100)}"
        yield Finding("cpu_throttle", WARNING, f"The CPU is throttled to {percent}%. {consequence}.")


RULES = (failures, early_end, waiting_on_data, notices)
