"""Records the end of an attempt, and what follows from it for the run and its owner."""

import shutil
import time

from raytrain.artifacts.checkpoints import CheckpointFolder
from raytrain.control.assignments import Ending
from raytrain.control.fitting import unusable_gpus
from raytrain.control.kinds import kind_of
from raytrain.home import Home
from raytrain.scheduling.retry import RetryDecision, verdict_on
from raytrain.scheduling.usage import accrued, decayed, rate_of
from raytrain.store import Store
from raytrain.store.attempts import AttemptId, OpenAttempt
from raytrain.types.lifecycle import Phase, Trigger
from raytrain.types.runs import TRAINING, Outcome
from raytrain.utils.formatting import storable


def end_attempt(home: Home, store: Store, attempt_id: AttemptId, ending: Ending, at: float) -> None:
    # First, because on a full disk this makes the room for the rest.
    shutil.rmtree(home.staging(*attempt_id), ignore_errors=True)
    saved = max(CheckpointFolder(home.checkpoints(attempt_id.run)).steps(), default=None)
    record_ending(store, attempt_id, ending, at, saved)


def record_ending(
    store: Store, attempt_id: AttemptId, ending: Ending, at: float, saved: int | None = None
) -> None:
    """It touches no file. `saved` is the step of the newest checkpoint."""
    ending = ending._replace(detail=ending.detail and storable(ending.detail))
    with store.transaction():
        for attempt in store.attempts.open(attempt_id.run):
            if attempt.id == attempt_id:
                _charge(store, attempt, at)
                _close(store, attempt, ending, at, saved)


def _close(store: Store, attempt: OpenAttempt, ending: Ending, at: float, saved: int | None) -> None:
    if not attempt.is_current:
        store.attempts.close(attempt.id, Outcome.CANCELLED, None, at)
        return
    run_id = attempt.id.run
    if ending.outcome is Outcome.FINISHED and (rung := store.sweeps.rung_of(run_id)):
        _hold_at_rung(store, attempt, rung, at)
        return
    if ending.outcome in (Outcome.YIELDED, Outcome.STOPPED):
        asked = store.runs.request_reason(run_id)
        detail = (
            asked or ending.detail
            if ending.outcome is Outcome.STOPPED
            else attempt.yield_reason or asked or ending.detail or "resumed"
        )
        ending = Ending(ending.outcome, detail)
    elif ending.outcome is Outcome.FINISHED:
        ending = kind_of(store, run_id).finished(store, run_id)
    elif ending.outcome is Outcome.OUT_OF_MEMORY:
        ending = kind_of(store, run_id).make_room(store, run_id, ending)
    elif ending.unusable_gpu:
        ending = unusable_gpus.set_aside(store, run_id, ending)
    elif ending.is_step_fault:
        ending = kind_of(store, run_id).after_a_step_fault(store, run_id, ending)
    store.attempts.close(attempt.id, ending.outcome, ending.detail, at)
    verdict = verdict_on(
        ending.outcome, ending.detail, attempt.failures, is_pausing=attempt.phase is Phase.PAUSING
    )
    if ending.outcome is Outcome.DISK_FULL:
        verdict = _after_a_full_disk(store, attempt, ending, saved)
    store.runs.set_failures(
        run_id, verdict.failures, verdict.backoff_seconds and time.time() + verdict.backoff_seconds
    )
    is_trained = verdict.trigger is Trigger.SUCCEED and store.runs.kind(run_id) == TRAINING
    event = f"{store.views.get(run_id).step:,} steps done" if is_trained else None
    store.runs.transition(run_id, verdict.trigger, verdict.reason, event)


def _after_a_full_disk(
    store: Store, attempt: OpenAttempt, ending: Ending, saved: int | None
) -> RetryDecision:
    """A worker's own disk gets one more try, which is on another node if one has room."""
    if ending.full_node and store.runs.note_full_node(attempt.id.run, ending.full_node):
        return RetryDecision(Trigger.REQUEUE, ending.detail, attempt.failures)
    kept = "It has no checkpoint yet" if saved is None else f"Its checkpoint of step {saved:,} is kept"
    return RetryDecision(
        Trigger.SUSPEND, f"{ending.detail}. {kept}: free some space and resume it", attempt.failures
    )


def _hold_at_rung(store: Store, attempt: OpenAttempt, rung: int, at: float) -> None:
    reason = f"at step {rung:,}, it waits for the rest of its sweep"
    outcome = Outcome.STOPPED if attempt.phase is Phase.STOPPING else Outcome.YIELDED
    store.attempts.close(attempt.id, outcome, store.runs.request_reason(attempt.id.run) or reason, at)
    store.sweeps.hold(attempt.id.run)
    store.runs.transition(attempt.id.run, Trigger.HOLD, reason)


def _charge(store: Store, attempt: OpenAttempt, at: float) -> None:
    account, seconds = store.users.account(attempt.owner), max(0.0, at - attempt.started_at)
    usage = decayed(account.usage, at - account.usage_at) + accrued(rate_of(attempt.slots), seconds)
    store.users.set_use(attempt.owner, account.plus(usage, max(at, account.usage_at), attempt.slots, seconds))
