"""Moves sweeps on: hands trunks to their branches, and halves at each rung. It goes by the store alone."""

from itertools import groupby

from raytrain.artifacts.checkpoints import CheckpointFolder
from raytrain.experiments.halving import next_rung, winners_of
from raytrain.experiments.ranking import Incomparable
from raytrain.experiments.trunks import plan_trunks
from raytrain.home import Home
from raytrain.lifecycle import State, Trigger
from raytrain.runtime.recorder import SETTLED_BY_WORKER
from raytrain.server.entrants import entrants_of
from raytrain.spec import parse_spec
from raytrain.store import Store
from raytrain.store.sweeps import Branch
from raytrain.words import plural


def advance_sweeps(home: Home, store: Store) -> None:
    if not (store.sweeps.branches() or store.sweeps.full_rungs()):
        return
    with store.transaction():
        orphans = [branch for branch in store.sweeps.branches() if not _is_served(home, store, branch)]
        for _, siblings in groupby(sorted(orphans, key=lambda each: each.sweep), key=lambda each: each.sweep):
            _plan_again(store, list(siblings))
        for members in store.sweeps.full_rungs().values():
            _halve(store, members)


def _is_served(home: Home, store: Store, branch: Branch) -> bool:
    """False if its trunk will never come."""
    runs, theirs = store.runs, CheckpointFolder(home.checkpoints(branch.parent))
    if not runs.exists(branch.parent) or runs.data_plan(branch.parent) not in (
        None,
        runs.data_plan(branch.run),
    ):
        return False
    if branch.step not in (steps := theirs.steps()):
        reason = f"it branches from step {branch.step:,} of {branch.parent}, and waits for that"
        runs.set_reason(branch.run, State.PREPARING, reason)
        return not runs.state(branch.parent).is_final and max(steps, default=0) < branch.step
    own, spec = CheckpointFolder(home.checkpoints(branch.run)), runs.spec(branch.run)
    for step in steps:
        if step == branch.step or (
            step < branch.step and step in (*spec["checkpoint"]["at"], theirs.best(branch.step))
        ):
            own.take_from(theirs, step)
    settled = runs.spec(branch.parent)
    spec["train"] |= {key: settled["train"][key] for key in SETTLED_BY_WORKER}
    runs.set_spec(branch.run, spec | {"resources": settled["resources"]})
    store.curves.copy(branch.parent, branch.run, branch.step)
    runs.set_parent(branch.run, branch.parent, branch.step)
    store.sweeps.release(branch.run)
    store.history.add_event(
        branch.run, "lineage", f"shares its first {plural(branch.step, 'step')} with {branch.parent}"
    )
    return True


def _plan_again(store: Store, orphans: list[Branch]) -> None:
    trunks = plan_trunks([parse_spec(store.runs.submitted_spec(each.run)) for each in orphans])
    for orphan, trunk in zip(orphans, trunks, strict=True):
        store.sweeps.wait_for(
            orphan.run, *((orphans[trunk.carrier].run, trunk.steps) if trunk else (None, None))
        )
        store.history.add_event(
            orphan.run, "lineage", f"{orphan.parent} will not give it step {orphan.step:,}"
        )


def _halve(store: Store, members: list[str]) -> None:
    entrants = entrants_of(store, members)
    try:
        winners = winners_of(entrants)
    except Incomparable:  # then nobody can be called worse
        winners = [entrants]
    going_on = {each.id for group in winners for each in group}
    for run_id in members:
        step, last_step = store.views.get(run_id).step, parse_spec(store.runs.spec(run_id)).last_step
        is_racing = run_id in going_on and len(winners) > 1
        store.sweeps.release(run_id, next_rung(last_step, step) if is_racing else None)
        if run_id not in going_on:
            store.runs.transition(
                run_id, Trigger.END_EARLY, f"it was in the worse half of its sweep at step {step:,}"
            )
