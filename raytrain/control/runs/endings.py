"""Records the end of an attempt, and what follows from it for the run and its owner."""

import shutil
import time

from raytrain.artifacts.checkpoints import CheckpointFolder
from raytrain.control.assignments import Ending
from raytrain.control.fitting import unusable_gpus
from raytrain.control.kinds import kind_of
from raytrain.home import Home
from raytrain.scheduling.retry import RetryDecision, decide_retry
from raytrain.scheduling.usage import accrued, decayed, rate_of
from raytrain.store import Store
from raytrain.store.attempts import AttemptId, OpenAttempt
from raytrain.types.lifecycle import Phase, Trigger
from raytrain.types.runs import TRAINING, Outcome
from raytrain.utils.formatting import storable


def end_attempt(home: Home, store: Store, attempt_id: AttemptId, ending: Ending, at: float) -> None:
    # The staged files go first: on a full disk, that makes room for the store's writes.
    shutil.rmtree(home.staging(*attempt_id), ignore_errors=True)
    saved_step = max(CheckpointFolder(home.checkpoints(attempt_id.run)).steps(), default=None)
    record_ending(store, attempt_id, ending, at, saved_step)


def record_ending(
    store: Store, attempt_id: AttemptId, ending: Ending, at: float, saved_step: int | None = None
) -> None:
    """Writes only to the store. `saved_step` is the step of the run's newest checkpoint."""
    if ending.detail:
        ending = ending._replace(detail=storable(ending.detail))
    with store.transaction():
        for attempt in store.attempts.open(attempt_id.run):
            if attempt.id == attempt_id:
                _charge_owner(store, attempt, at)
                _close(store, attempt, ending, at, saved_step)


def _close(store: Store, attempt: OpenAttempt, ending: Ending, at: float, saved_step: int | None) -> None:
    if not attempt.is_current:
        store.attempts.close(attempt.id, Outcome.CANCELLED, None, at)
        return
    run_id = attempt.id.run
    if ending.outcome is Outcome.FINISHED:
        rung = store.sweeps.rung_of(run_id)
        if rung:
            _hold_at_rung(store, attempt, rung, at)
            return
    ending = _handle_outcome(store, attempt, ending)
    store.attempts.close(attempt.id, ending.outcome, ending.detail, at)
    if ending.outcome is Outcome.DISK_FULL:
        decision = _after_a_full_disk(store, attempt, ending, saved_step)
    else:
        is_pausing = attempt.phase is Phase.PAUSING
        decision = decide_retry(ending.outcome, ending.detail, attempt.failures, is_pausing=is_pausing)
    _apply(store, run_id, decision)


def _handle_outcome(store: Store, attempt: OpenAttempt, ending: Ending) -> Ending:
    """Returns the ending to record. After a fault, it may change the run for its next attempt."""
    run_id = attempt.id.run
    if ending.outcome is Outcome.STOPPED:
        return Ending(ending.outcome, store.runs.request_reason(run_id) or ending.detail)
    if ending.outcome is Outcome.YIELDED:
        detail = attempt.yield_reason or store.runs.request_reason(run_id) or ending.detail or "resumed"
        return Ending(ending.outcome, detail)
    if ending.outcome is Outcome.FINISHED:
        finished = kind_of(store, run_id).finished(store, run_id)
        return finished._replace(detail=finished.detail or ending.detail)
    if ending.outcome is Outcome.OUT_OF_MEMORY:
        return kind_of(store, run_id).after_out_of_memory(store, run_id, ending)
    if ending.unusable_gpu:
        return unusable_gpus.set_aside(store, run_id, ending)
    if ending.is_step_fault:
        return kind_of(store, run_id).after_a_step_fault(store, run_id, ending)
    return ending


def _apply(store: Store, run_id: str, decision: RetryDecision) -> None:
    not_before = time.time() + decision.backoff_seconds if decision.backoff_seconds else 0.0
    store.runs.set_failures(run_id, decision.failures, not_before)
    event = None
    if decision.trigger is Trigger.SUCCEED and store.runs.kind(run_id) == TRAINING:
        event = f"{store.views.get(run_id).step:,} steps done"
    store.runs.transition(run_id, decision.trigger, decision.reason, event)


def _after_a_full_disk(
    store: Store, attempt: OpenAttempt, ending: Ending, saved_step: int | None
) -> RetryDecision:
    """If a worker's own disk is full, the run gets one more try, on another node if one has room."""
    if ending.full_node and store.runs.note_full_node(attempt.id.run, ending.full_node):
        return RetryDecision(Trigger.REQUEUE, ending.detail, attempt.failures)
    if saved_step is None:
        kept = "It has no checkpoint yet"
    else:
        kept = f"Its checkpoint of step {saved_step:,} is kept"
    reason = f"{ending.detail}. {kept}: free some space and resume it"
    return RetryDecision(Trigger.SUSPEND, reason, attempt.failures)


def _hold_at_rung(store: Store, attempt: OpenAttempt, rung: int, at: float) -> None:
    reason = f"at step {rung:,}, it waits for the rest of its sweep"
    outcome = Outcome.STOPPED if attempt.phase is Phase.STOPPING else Outcome.YIELDED
    store.attempts.close(attempt.id, outcome, store.runs.request_reason(attempt.id.run) or reason, at)
    store.sweeps.hold(attempt.id.run)
    store.runs.transition(attempt.id.run, Trigger.HOLD, reason)


def _charge_owner(store: Store, attempt: OpenAttempt, at: float) -> None:
    """Adds the attempt's time to its owner's fair-share usage."""
    account = store.users.account(attempt.owner)
    seconds = max(0.0, at - attempt.started_at)
    usage = decayed(account.usage, at - account.usage_at) + accrued(rate_of(attempt.slots), seconds)
    store.users.set_use(attempt.owner, account.plus(usage, max(at, account.usage_at), attempt.slots, seconds))
