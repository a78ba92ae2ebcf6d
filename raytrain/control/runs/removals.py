"""Removing runs for good. A name must leave no doubt about which run it means."""

import shutil
from collections.abc import Sequence

from raytrain.control.runs.command_output import unfetched_output
from raytrain.errors import BadInput, Forbidden, NotFound, RaytrainError
from raytrain.home import Home
from raytrain.store import Store
from raytrain.types.lifecycle import FINISHED_WELL
from raytrain.types.status import Removal
from raytrain.types.users import Caller
from raytrain.utils.files import size_of

SHORTEST_PREFIX = 6
MAX_NAMED_IDS = 6  # in one message


def plan(home: Home, store: Store, references: Sequence[str], caller: Caller) -> list[Removal]:
    """Lists what removing these runs and sweeps would delete. If one is refused, all are."""
    removals: dict[str, Removal] = {}
    for reference in references:
        found = identify(store, reference, caller)
        if store.runs.exists(found):
            removals.setdefault(found, _removal(home, store, found, caller, sweep=None))
            continue
        for member in store.sweeps.members(found):
            if store.runs.state(member).is_final:
                removals[member] = _removal(home, store, member, caller, sweep=found)
    return list(removals.values())


def remove_run(home: Home, store: Store, reference: str, caller: Caller, *, dry_run: bool) -> Removal:
    """Removes a run, from the archive too. Other runs keep the files that they took from it."""
    run_id = identify(store, reference, caller)
    if not store.runs.exists(run_id):
        raise BadInput(f'"{reference}" is a sweep: remove each of its runs, as `raytrain rm` does')
    removal = _removal(home, store, run_id, caller, sweep=None)
    if dry_run:
        return removal
    with store.transaction():
        _require_over(store, run_id)
        if store.runs.state(run_id) in FINISHED_WELL:
            for follower in store.dependencies.keep_success_of(run_id):
                store.archiving.note_change(follower)
        store.runs.remove(run_id)
    home.forget_hub_tokens(run_id)
    shutil.rmtree(home.runs / run_id, ignore_errors=True)
    return removal


def identify(store: Store, reference: str, caller: Caller) -> str:
    """Returns the id of the one run or sweep that has this id, this name, or this prefix of an id.

    Other commands take any prefix, and the newest of several runs with one name. A removal cannot be
    undone, so it takes neither a prefix that could be a word, such as "e3" or "decade", nor a shared name.
    """
    candidates = store.runs.candidates(reference)
    # Another member's private name does not match, or trying names would reveal it.
    of_others = [each.id for each in candidates if each.name == reference and not caller.owns(each.owner)]
    hidden = store.views.with_private_names(of_others)
    candidates = [each for each in candidates if each.id not in hidden]

    by_id = [each for each in candidates if each.id == reference]
    by_name = [each for each in candidates if each.name == reference]
    could_be_a_word = len(reference) < SHORTEST_PREFIX or reference.isalpha()
    if candidates and not by_id and not by_name and could_be_a_word:
        raise NotFound(
            f'no run or sweep has the id or name "{reference}". To remove one by the start of its id, give '
            f"at least {SHORTEST_PREFIX} characters with a digit among them"
        )
    own_by_name = [each for each in by_name if caller.owns(each.owner)]
    matches = by_id or own_by_name or by_name or candidates
    if not matches:
        raise NotFound(f'no run has the id or name "{reference}"; `raytrain ls` lists them')
    if len(matches) > 1:
        ids = ", ".join(each.id for each in matches[:MAX_NAMED_IDS])
        if len(matches) > MAX_NAMED_IDS:
            ids += " and more"
        raise BadInput(f'"{reference}" could be any of {ids}: give an id, or choose them all with --name')
    return matches[0].id


def _require_over(store: Store, run_id: str) -> None:
    state = store.runs.state(run_id)
    if not state.is_final:
        raise RaytrainError(f"run {run_id} is {state}: cancel it first")
    waiting = store.dependencies.about_to_take(run_id)
    if waiting:
        raise RaytrainError(f"run {waiting[0]} waits to take the model of {run_id}: cancel that first")
    if store.attempts.open(run_id):
        raise RaytrainError(f"run {run_id} is {state}: its worker is letting go; try again in a moment")


def _removal(home: Home, store: Store, run_id: str, caller: Caller, sweep: str | None) -> Removal:
    run = store.views.get(run_id)
    if not caller.owns(run.owner):
        raise Forbidden(f"run {run_id} belongs to {run.owner}: only they and admins may do this")
    _require_over(store, run_id)
    is_archived = bool(store.archiving.known_entry(run_id) or store.archiving.files(run_id))
    what = "the run, with its model and its history"
    if is_archived:
        what += ", here and in the archive"
    unfetched = unfetched_output(store, run_id)
    if unfetched:
        what += f", and {unfetched}"
    return Removal(
        run_id,
        what,
        size_of(home.runs / run_id),
        name=run.name,
        sweep=sweep,
        needs_confirming=is_archived or sweep is not None or unfetched is not None,
    )
