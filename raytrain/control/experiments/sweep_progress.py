"""Advances sweeps: gives each branch the steps that it shares with its trunk, and halves at each rung.

All progress is in the store, so a new scheduler goes on where the last one ended.
"""

from collections import defaultdict
from concurrent.futures import Future, wait

from raytrain.artifacts.checkpoints import CheckpointFolder
from raytrain.control.experiments.comparisons import trials_of
from raytrain.control.isolation import Isolation
from raytrain.control.specs import spec_of, submitted_spec_of, take_resolved
from raytrain.experiments.halving import HALVED, next_rung, winners_of
from raytrain.experiments.ranking import Incomparable
from raytrain.experiments.trunks import plan_trunks
from raytrain.home import Home
from raytrain.store import Store
from raytrain.store.sweeps import Branch
from raytrain.types.lifecycle import State, Trigger
from raytrain.utils.formatting import plural
from raytrain.utils.threads import in_thread

WAIT_SECONDS = 0.2  # that a scheduler's cycle waits for a copy of checkpoints


class SweepProgress:
    def __init__(self, home: Home, store: Store, isolation: Isolation) -> None:
        self._home = home
        self._store = store
        self._isolation = isolation
        self._copies: dict[Branch, Future[None]] = {}

    def advance(self) -> None:
        orphans_by_sweep = self._advance_branches()
        for orphans in orphans_by_sweep.values():
            with self._isolation.of("finding another trunk", orphans[0].run), self._store.transaction():
                still_waiting = [branch for branch in self._store.sweeps.branches() if branch in orphans]
                _plan_trunks_again(self._store, still_waiting)
        self._halve_full_rungs()

    def _advance_branches(self) -> dict[str, list[Branch]]:
        """Returns, for each sweep, the branches whose trunk will never come."""
        branches = self._store.sweeps.branches()
        self._copies = {branch: self._copies[branch] for branch in branches if branch in self._copies}
        orphans = defaultdict[str, list[Branch]](list)
        for branch in branches:
            with self._isolation.of("taking its trunk", branch.run):
                if not self._advance_branch(branch):
                    orphans[branch.sweep].append(branch)
        return orphans

    def _advance_branch(self, branch: Branch) -> bool:
        """Returns False if the branch's trunk will never come."""
        runs = self._store.runs
        if not runs.exists(branch.parent):
            return False
        parent_plan = runs.data_plan(branch.parent)
        if parent_plan not in (None, runs.data_plan(branch.run)):  # The two have pinned different data.
            return False
        # The state is read before the steps, because a run writes its checkpoint before it ends.
        is_parent_over = runs.state(branch.parent).is_final
        parent_folder = CheckpointFolder(self._home.checkpoints(branch.parent))
        steps = parent_folder.steps()
        if branch.step not in steps:
            reason = f"it branches from step {branch.step:,} of {branch.parent}, and waits for that"
            runs.set_reason(branch.run, State.PREPARING, reason)
            return not is_parent_over and max(steps, default=0) < branch.step

        if branch not in self._copies:
            self._start_copy(branch, parent_folder, steps)
        if self._copies[branch].done():
            self._copies.pop(branch).result()
            with self._store.transaction():
                if self._store.sweeps.is_waiting(branch.run):
                    _inherit(self._store, branch)
        return True

    def _start_copy(self, branch: Branch, parent_folder: CheckpointFolder, steps: list[int]) -> None:
        """A thread copies the checkpoints, since that takes long on a disk without hard links."""
        kept = {branch.step, *spec_of(self._store, branch.run).checkpoint.at, parent_folder.best(branch.step)}
        wanted = [step for step in steps if step <= branch.step and step in kept]
        folder = CheckpointFolder(self._home.checkpoints(branch.run))
        self._copies[branch] = in_thread(_take_checkpoints, folder, parent_folder, wanted)
        wait([self._copies[branch]], WAIT_SECONDS)

    def _halve_full_rungs(self) -> None:
        store = self._store
        for sweep, members in store.sweeps.full_rungs().items():
            with self._isolation.of("halving its sweep", members[0]), store.transaction():
                if store.sweeps.full_rungs().get(sweep) == members:  # It may have changed before the lock.
                    _halve(store, members, store.sweeps.get(sweep).metric)


def _take_checkpoints(folder: CheckpointFolder, parent_folder: CheckpointFolder, steps: list[int]) -> None:
    for step in steps:
        folder.take_from(parent_folder, step)


def _inherit(store: Store, branch: Branch) -> None:
    """A branch inherits its parent's resolved `auto` values, its proofs and its curve."""
    spec = spec_of(store, branch.run)
    resolved = spec_of(store, branch.parent)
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


def _plan_trunks_again(store: Store, orphans: list[Branch]) -> None:
    """Branches that lost their trunk share what they can among themselves."""
    trunks = plan_trunks([submitted_spec_of(store, orphan.run) for orphan in orphans])
    for orphan, trunk in zip(orphans, trunks, strict=True):
        if trunk:
            store.sweeps.wait_for(orphan.run, orphans[trunk.parent].run, trunk.steps)
        else:
            store.sweeps.wait_for(orphan.run, None, None)
        store.history.add_event(
            orphan.run, "lineage", f"{orphan.parent} will not give it step {orphan.step:,}"
        )


def _halve(store: Store, members: list[str], metric: str | None) -> None:
    """Ends the worse half of the members. The rest go on to the next rung, or a sole winner to its end."""
    trials = trials_of(store, members)
    try:
        winners = winners_of(trials, metric)
    except Incomparable as refusal:  # No member can be called worse, so all go on.
        winners = [trials]
        for run_id in members:
            store.history.add_event(run_id, "warning", f"its sweep is halved no further: {refusal}")
    survivors = {trial.id for group in winners for trial in group}
    for run_id in members:
        step = store.views.get(run_id).step
        last_step = spec_of(store, run_id).last_step
        is_racing = run_id in survivors and len(winners) > 1
        store.sweeps.release(run_id, next_rung(last_step, step) if is_racing else None)
        if run_id not in survivors:
            store.runs.transition(run_id, Trigger.END_EARLY, f"{HALVED} at step {step:,}")
