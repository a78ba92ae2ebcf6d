"""What becomes of a run when an attempt ends."""

from dataclasses import dataclass

from raytrain.types.lifecycle import Trigger
from raytrain.types.runs import Outcome
from raytrain.utils.backoff import RetrySchedule

# For attempts that are lost in a row. A new checkpoint starts the count again.
RETRY_SECONDS = RetrySchedule(1, 3, 9, 27, 60)
MAX_RETRIES = len(RETRY_SECONDS)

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


def decide_retry(
    outcome: Outcome, detail: str | None, failures: int, *, is_pausing: bool = False
) -> RetryDecision:
    """A run that is out of memory gets here only if its next attempt has been made smaller."""
    if outcome is not Outcome.LOST or is_pausing:
        return RetryDecision(_TRIGGERS.get(outcome, Trigger.REQUEUE), detail, failures)
    delay = RETRY_SECONDS.next_delay(failures)
    if delay is None:
        reason = f"gave up after {failures + 1} faults in a row; the last: {detail}"
        return RetryDecision(Trigger.FAIL, reason, failures + 1)
    return RetryDecision(Trigger.REQUEUE, detail, failures + 1, backoff_seconds=delay)
