"""Records the end of an attempt, and what follows from it for the run and its owner."""

import shutil
import time

from raytrain.artifacts.checkpoints import CheckpointFolder
from raytrain.errors import SpecError
from raytrain.home import Home
from raytrain.lifecycle import Phase, Trigger
from raytrain.runs import Outcome
from raytrain.runtime.job import Ending
from raytrain.scheduling.retry import Verdict, verdict_on
from raytrain.scheduling.usage import accrued, decayed, rate_of
from raytrain.server.fitting import admitted_machines, host_room, refitted
from raytrain.spec import Spec, cost, parse_spec
from raytrain.store import Store
from raytrain.store.attempts import AttemptId, OpenAttempt
from raytrain.words import gibibytes, plural, storable


def end_attempt(home: Home, store: Store, attempt_id: AttemptId, ending: Ending, at: float) -> None:
    # First, because on a full disk this makes the room for the rest.
    shutil.rmtree(home.staging(*attempt_id), ignore_errors=True)
    ending = ending._replace(detail=ending.detail and storable(ending.detail))
    saved = max(CheckpointFolder(home.checkpoints(attempt_id.run)).steps(), default=None)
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
        detail = asked if ending.outcome is Outcome.STOPPED else attempt.yield_reason or asked or "resumed"
        ending = Ending(ending.outcome, detail)
    elif ending.outcome is Outcome.FINISHED:
        spec = parse_spec(store.runs.spec(run_id))
        if spec.last_step != spec.train.steps:
            limit = (
                plural(spec.last_step, "step")
                if spec.last_step == spec.stop.steps
                else f"{spec.stop.tokens:,} tokens"
            )
            ending = Ending(Outcome.STOPPED, f"it reached its limit of {limit}")
    elif ending.outcome is Outcome.OUT_OF_MEMORY:
        ending = _make_room(store, run_id, ending)
    store.attempts.close(attempt.id, ending.outcome, ending.detail, at)
    verdict = verdict_on(
        ending.outcome, ending.detail, attempt.failures, is_pausing=attempt.phase is Phase.PAUSING
    )
    if ending.outcome is Outcome.DISK_FULL:
        verdict = _after_a_full_disk(store, attempt, ending, saved)
    store.runs.set_failures(
        run_id, verdict.failures, verdict.backoff_seconds and time.time() + verdict.backoff_seconds
    )
    event = f"{store.views.get(run_id).step:,} steps done" if verdict.trigger is Trigger.SUCCEED else None
    store.runs.transition(run_id, verdict.trigger, verdict.reason, event)


def _after_a_full_disk(store: Store, attempt: OpenAttempt, ending: Ending, saved: int | None) -> Verdict:
    """A worker's own disk gets one more try, which is on another node if one has room."""
    if ending.full_node and store.runs.note_full_node(attempt.id.run, ending.full_node):
        return Verdict(Trigger.REQUEUE, ending.detail, attempt.failures)
    kept = "It has no checkpoint yet" if saved is None else f"Its checkpoint of step {saved:,} is kept"
    return Verdict(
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


def _make_room(store: Store, run_id: str, ending: Ending) -> Ending:
    """A larger grant comes first, because it changes no number. The global batch never changes."""
    spec = parse_spec(store.runs.spec(run_id))
    share, micro_batch = float(spec.resources.gpu), cost.micro_batch_size(spec, cost.CPU_ACTIVATION_BYTES)
    cause, granted = ending.detail, store.runs.demand(run_id).memory_bytes or cost.host_bytes(spec)
    if ending.was_killed_for_memory and granted < (room := _host_room(store, run_id, spec)):
        spec.resources.memory = int(min(2 * granted, room))
        change = f"{gibibytes(spec.resources.memory)} reserved instead of {gibibytes(granted)}"
    elif (
        0 < share < 1
        and not ending.was_killed_for_memory
        and store.runs.submitted_spec(run_id)["resources"]["gpu"] == "auto"
    ):
        spec.resources.gpu = min(1.0, 2 * share)
        change = f"{spec.resources.gpu:.0%} of a GPU instead of {share:.0%}"
    elif micro_batch > 1:
        spec.train.micro_batch_size = (micro_batch + 1) // 2
        change = f"a micro-batch of {spec.train.micro_batch_size} instead of {micro_batch}"
    else:
        advice = "Lower train.seq_len, or choose a smaller model" + (
            ", or raise resources.gpu" if share else ""
        )
        return Ending(Outcome.FAILED, f"out of memory, even with one sequence at a time. {advice}. {cause}")
    try:
        store.runs.set_shape(run_id, refitted(store, run_id, spec))
    except SpecError as error:
        return Ending(Outcome.FAILED, f"out of memory, and the cluster cannot give it more: {error}")
    what = cause if ending.was_killed_for_memory else "out of memory"
    return Ending(Outcome.OUT_OF_MEMORY, f"{what}, so it goes on with {change}")


def _host_room(store: Store, run_id: str, spec: Spec) -> float:
    return min(2**50, host_room(spec, admitted_machines(store, run_id)))
