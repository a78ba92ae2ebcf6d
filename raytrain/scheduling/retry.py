"""What becomes of a run when an attempt ends."""

from dataclasses import dataclass

from raytrain.types.lifecycle import Trigger
from raytrain.types.runs import Outcome

MAX_RETRIES = 5  # in a row: a new checkpoint starts the count again
MAX_BACKOFF_SECONDS = 60.0

_TRIGGERS = {
    Outcome.FINISHED: Trigger.SUCCEED,
    Outcome.STOPPED: Trigger.END_EARLY,
    Outcome.FAILED: Trigger.FAIL,
    Outcome.DISK_FULL: Trigger.SUSPEND,
}


@dataclass(frozen=True)
class RetryDecision:
    trigger: Trigger
    reason: str | None
    failures: int
    backoff_seconds: float = 0.0


def verdict_on(
    outcome: Outcome, detail: str | None, failures: int, *, is_pausing: bool = False
) -> RetryDecision:
    """A run that is out of memory gets here only if its next attempt has been made smaller."""
    if outcome is not Outcome.LOST or is_pausing:
        return RetryDecision(_TRIGGERS.get(outcome, Trigger.REQUEUE), detail, failures)
    if failures >= MAX_RETRIES:
        reason = f"gave up after {failures + 1} faults in a row; the last: {detail}"
        return RetryDecision(Trigger.FAIL, reason, failures + 1)
    return RetryDecision(Trigger.REQUEUE, detail, failures + 1, min(MAX_BACKOFF_SECONDS, 3.0**failures))
