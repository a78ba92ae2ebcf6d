"""What becomes of a run when an attempt ends."""

from dataclasses import dataclass

from raytrain.runs import Outcome, State, Stop

MAX_RETRIES = 5  # in a row: a new checkpoint starts the count again
MAX_DELAY_SECONDS = 60.0


@dataclass(frozen=True)
class Verdict:
    state: State
    reason: str | None
    failures: int
    delay_seconds: float = 0.0


def verdict_on(outcome: Outcome, detail: str | None, asked: Stop | None, failures: int) -> Verdict:
    """A run that is out of memory gets here only if its next attempt has been made smaller."""
    if outcome is Outcome.FINISHED:
        return Verdict(State.SUCCEEDED, None, failures)
    if outcome is Outcome.STOPPED:
        return Verdict(State.STOPPED, detail, failures)
    if outcome is Outcome.FAILED:
        return Verdict(State.FAILED, detail, failures)
    if outcome is Outcome.DISK_FULL:
        return Verdict(
            State.PAUSED,
            f"{detail}. Its last good checkpoint is kept: free some space and resume it",
            failures,
        )
    if asked is Stop.PAUSE:
        return Verdict(State.PAUSED, "paused on request", failures)
    if outcome is not Outcome.LOST:
        return Verdict(State.QUEUED, detail, failures)
    if failures >= MAX_RETRIES:
        return Verdict(
            State.FAILED, f"gave up after {failures + 1} faults in a row; the last: {detail}", failures + 1
        )
    return Verdict(State.QUEUED, detail, failures + 1, min(MAX_DELAY_SECONDS, 3.0**failures))
