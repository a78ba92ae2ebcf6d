"""Moves sweeps on: hands trunks to their branches, and halves at each rung. It goes by the store alone."""

from collections import defaultdict
from concurrent.futures import Future, wait

from raytrain.artifacts.checkpoints import CheckpointFolder
from raytrain.control.experiments.comparisons import trials_of
from raytrain.control.isolation import Isolation
from raytrain.control.specs import spec_of, submitted_spec_of, take_resolved
from raytrain.experiments.halving import next_rung, winners_of
from raytrain.experiments.ranking import Incomparable
from raytrain.experiments.trunks import plan_trunks
from raytrain.home import Home
from raytrain.store import Store
from raytrain.store.sweeps import Branch
from raytrain.types.lifecycle import State, Trigger
from raytrain.utils.formatting import plural
from raytrain.utils.threads import in_thread

GLANCE_SECONDS = 0.2


class SweepProgress:
    def __init__(self, home: Home, store: Store, isolation: Isolation) -> None:
        self._home, self._store, self._isolation = home, store, isolation
        self._copies: dict[Branch, Future[None]] = {}

    def advance(self) -> None:
        store, orphans = self._store, defaultdict[str, list[Branch]](list)
        branches = store.sweeps.branches()
        self._copies = {branch: self._copies[branch] for branch in branches if branch in self._copies}
        for branch in branches:
            with self._isolation.of("taking its trunk", branch.run):
                if not self._serve(branch):
                    orphans[branch.sweep].append(branch)
        for siblings in orphans.values():
            with self._isolation.of("finding another trunk", siblings[0].run), store.transaction():
                _plan_again(store, [each for each in store.sweeps.branches() if each in siblings])
        for sweep, members in store.sweeps.full_rungs().items():
            with self._isolation.of("halving its sweep", members[0]), store.transaction():
                if store.sweeps.full_rungs().get(sweep) == members:
                    _halve(store, members, store.sweeps.get(sweep).metric)

    def _serve(self, branch: Branch) -> bool:
        """False if its trunk will never come."""
        runs, theirs = self._store.runs, CheckpointFolder(self._home.checkpoints(branch.parent))
        if not runs.exists(branch.parent) or runs.data_plan(branch.parent) not in (
            None,
            runs.data_plan(branch.run),
        ):
            return False
        is_over = runs.state(branch.parent).is_final  # read first: it writes its checkpoint before it ends
        if branch.step not in (steps := theirs.steps()):
            reason = f"it branches from step {branch.step:,} of {branch.parent}, and waits for that"
            runs.set_reason(branch.run, State.PREPARING, reason)
            return not is_over and max(steps, default=0) < branch.step
        if branch not in self._copies:  # where the disk has no links, this takes a while
            kept = {branch.step, *spec_of(self._store, branch.run).checkpoint.at, theirs.best(branch.step)}
            wanted = [step for step in steps if step <= branch.step and step in kept]
            own = CheckpointFolder(self._home.checkpoints(branch.run))
            self._copies[branch] = in_thread(_take_checkpoints, own, theirs, wanted)
            wait([self._copies[branch]], GLANCE_SECONDS)
        if self._copies[branch].done():
            self._copies.pop(branch).result()
            with self._store.transaction():
                if self._store.sweeps.is_waiting(branch.run):
                    _inherit(self._store, branch)
        return True


def _take_checkpoints(own: CheckpointFolder, theirs: CheckpointFolder, steps: list[int]) -> None:
    for step in steps:
        own.take_from(theirs, step)


def _inherit(store: Store, branch: Branch) -> None:
    spec, resolved = spec_of(store, branch.run), spec_of(store, branch.parent)
    take_resolved(spec, resolved)
    spec.resources = resolved.resources
    store.runs.set_spec(branch.run, spec.to_json())
    store.proofs.set_paths(
        branch.run, store.proofs.paths_of(branch.parent), store.proofs.key_of(branch.parent)
    )
    store.curves.copy(branch.parent, branch.run, branch.step)
    store.runs.set_parent(branch.run, branch.parent, branch.step)
    store.sweeps.release(branch.run)
    store.history.add_event(
        branch.run, "lineage", f"shares its first {plural(branch.step, 'step')} with {branch.parent}"
    )


def _plan_again(store: Store, orphans: list[Branch]) -> None:
    trunks = plan_trunks([submitted_spec_of(store, each.run) for each in orphans])
    for orphan, trunk in zip(orphans, trunks, strict=True):
        parent, step = (orphans[trunk.parent].run, trunk.steps) if trunk else (None, None)
        store.sweeps.wait_for(orphan.run, parent, step)
        store.history.add_event(
            orphan.run, "lineage", f"{orphan.parent} will not give it step {orphan.step:,}"
        )


def _halve(store: Store, members: list[str], metric: str | None) -> None:
    trials = trials_of(store, members)
    try:
        winners = winners_of(trials, metric)
    except Incomparable:  # then nobody can be called worse
        winners = [trials]
    going_on = {each.id for group in winners for each in group}
    for run_id in members:
        step, last_step = store.views.get(run_id).step, spec_of(store, run_id).last_step
        is_racing = run_id in going_on and len(winners) > 1
        store.sweeps.release(run_id, next_rung(last_step, step) if is_racing else None)
        if run_id not in going_on:
            store.runs.transition(
                run_id, Trigger.END_EARLY, f"it was in the worse half of its sweep at step {step:,}"
            )
