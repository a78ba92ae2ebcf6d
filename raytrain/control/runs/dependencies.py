"""`--after`: a run goes on once those that it follows have ended well, and fails if one does not."""

from collections.abc import Sequence

from raytrain.control.kinds import kind_of
from raytrain.store import Store
from raytrain.store.dependencies import Awaited
from raytrain.store.runs import preparing_reason
from raytrain.types.lifecycle import FINISHED_WELL, State, Trigger
from raytrain.types.users import Caller


def resolve(store: Store, references: Sequence[str], caller: Caller) -> list[str]:
    return store.run_ids_of(references, caller.name)


def line_up(store: Store, run_id: str, after: Sequence[str] = ()) -> None:
    """For a run that has just begun to prepare. Call it in that transaction."""
    if after:
        store.dependencies.set(run_id, after)
    if store.dependencies.block(run_id):
        awaited = store.dependencies.blocked(run_id)[run_id]
        names = ", ".join(each.id for each in awaited[:5]) + " and more" * (len(awaited) > 5)
        store.runs.set_reason(run_id, State.PREPARING, f"waiting for the end of {names}")
        _settle(store, run_id, awaited)
    else:
        _go_on(store, run_id)


def advance(store: Store) -> None:
    for run_id, awaited in store.dependencies.blocked().items():
        if _failure(awaited) or _is_met(awaited):
            with store.transaction():
                for now in store.dependencies.blocked(run_id).values():  # unless it has changed meanwhile
                    _settle(store, run_id, now)


def _is_met(awaited: Sequence[Awaited]) -> bool:
    return all(each.state in FINISHED_WELL for each in awaited)


def _failure(awaited: Sequence[Awaited]) -> str | None:
    for each in awaited:
        if each.state in (None, State.CANCELLED):
            return f"it waited for run {each.id}, which was {each.state or 'removed'}"
        if each.state is State.FAILED:
            cause = f": {each.reason[-1000:]}" if each.reason else ""
            return f"it waited for run {each.id}, which failed{cause}"
    return None


def _settle(store: Store, run_id: str, awaited: Sequence[Awaited]) -> None:
    if failure := _failure(awaited):
        store.runs.transition(run_id, Trigger.FAIL, failure)
    elif _is_met(awaited):
        store.dependencies.release(run_id, preparing_reason(store.runs.kind(run_id)))
        _go_on(store, run_id)


def _go_on(store: Store, run_id: str) -> None:
    if not kind_of(store, run_id).needs_preparing(store, run_id):
        store.runs.transition(run_id, Trigger.READY, "waiting for the scheduler")
