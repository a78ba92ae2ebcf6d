"""`--after`: a run waits until the runs that it follows have ended well, and fails if one does not."""

from collections.abc import Sequence

from raytrain.control.kinds import kind_of
from raytrain.store import Store
from raytrain.store.dependencies import Awaited
from raytrain.store.runs import preparing_reason
from raytrain.types.lifecycle import FINISHED_WELL, State, Trigger
from raytrain.types.users import Caller

MAX_NAMED_RUNS = 5  # in the reason why a run waits


def resolve(store: Store, references: Sequence[str], caller: Caller) -> list[str]:
    return store.run_ids_of(references, caller.name)


def line_up(store: Store, run_id: str, after: Sequence[str] = ()) -> None:
    """Blocks a run on its dependencies, if it has any. Call it in the transaction that starts preparing."""
    if after:
        store.dependencies.set(run_id, after)
    if not store.dependencies.block(run_id):
        _queue_if_prepared(store, run_id)
        return
    awaited = store.dependencies.blocked(run_id)[run_id]
    names = ", ".join(run.id for run in awaited[:MAX_NAMED_RUNS])
    if len(awaited) > MAX_NAMED_RUNS:
        names += " and more"
    store.runs.set_reason(run_id, State.PREPARING, f"waiting for the end of {names}")
    _release_or_fail(store, run_id, awaited)


def advance(store: Store) -> None:
    """Releases or fails each blocked run whose dependencies have ended."""
    for run_id, awaited in store.dependencies.blocked().items():
        if _failure(awaited) or _all_ended_well(awaited):
            with store.transaction():
                # Read them again under the lock, since they may have changed.
                current = store.dependencies.blocked(run_id)
                if run_id in current:
                    _release_or_fail(store, run_id, current[run_id])


def _all_ended_well(awaited: Sequence[Awaited]) -> bool:
    return all(run.state in FINISHED_WELL for run in awaited)


def _failure(awaited: Sequence[Awaited]) -> str | None:
    """Returns why the waiting run must fail, if it must."""
    for run in awaited:
        if run.state in (None, State.CANCELLED):
            return f"it waited for run {run.id}, which was {run.state or 'removed'}"
        if run.state is State.FAILED:
            cause = f": {run.reason[-1000:]}" if run.reason else ""
            return f"it waited for run {run.id}, which failed{cause}"
    return None


def _release_or_fail(store: Store, run_id: str, awaited: Sequence[Awaited]) -> None:
    failure = _failure(awaited)
    if failure:
        store.runs.transition(run_id, Trigger.FAIL, failure)
    elif _all_ended_well(awaited):
        store.dependencies.release(run_id, preparing_reason(store.runs.kind(run_id)))
        _queue_if_prepared(store, run_id)


def _queue_if_prepared(store: Store, run_id: str) -> None:
    if not kind_of(store, run_id).needs_preparing(store, run_id):
        store.runs.transition(run_id, Trigger.READY, "waiting for the scheduler")
