"""Specs that name another run: in `model.from`, in `checkpoint.from` or as their teacher.

The files that a run takes from its parent are linked at once, so the parent may then be removed. Where one of
its parents is not over yet, all of this waits until it is, and the stored spec names that run without a step.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType

from raytrain.archive.fetching import Fetcher
from raytrain.artifacts.checkpoints import CheckpointFolder
from raytrain.artifacts.export import MODEL_FILES
from raytrain.control.models.forks import CHECKPOINT_KEY, MODEL_KEY, Parent, keeps_the_teacher, resolve_fork
from raytrain.control.models.weights import Weights
from raytrain.control.specs import scoring_keys, spec_of, submitted_spec_of
from raytrain.data.base_models import BaseModels, stored_id
from raytrain.data.loading.plans import DataPlan
from raytrain.errors import BadInput, Damage, Key, NotFound, RaytrainError, SpecError
from raytrain.home import Home
from raytrain.spec import Spec
from raytrain.spec.configs import adopt, adopt_teacher
from raytrain.spec.sections.objectives import TEACHER_KEY
from raytrain.spec.sections.references import (
    RUN_PREFIX,
    RunReference,
    awaited_run,
    models_named,
    run_and_step,
)
from raytrain.spec.traits import Setting
from raytrain.store import Store
from raytrain.types.users import Caller

# Runs that the same request is about to make: their specs, by their ids.
Planned = Mapping[str, Spec]
NOTHING_PLANNED: Planned = MappingProxyType({})
FindParent = Callable[[str, Key], Parent]


def parents_named(spec: Spec) -> list[Setting]:
    """A fork's `model.from` is not among them, since it only repeats its parent's."""
    named = [each for each in models_named(spec) if not (spec.checkpoint.start and each.key == MODEL_KEY)]
    return sorted(named, key=lambda each: each.key != CHECKPOINT_KEY)


def awaited_runs(spec: Spec) -> list[str]:
    """Of an admitted spec: the runs whose end it waits for."""
    return list(dict.fromkeys(filter(None, (awaited_run(each.value) for each in parents_named(spec)))))


def with_its_parents(spec: Spec, find_parent: FindParent) -> Spec:
    """Returns a copy with all that follows from the runs that it names, or refuses what they rule out."""
    spec = spec.model_copy(deep=True)
    forked = find_parent(spec.checkpoint.start, CHECKPOINT_KEY) if spec.checkpoint.start else None
    teacher = spec.distill.teacher if spec.distill else ""
    if teacher.startswith(RUN_PREFIX) and not (forked and keeps_the_teacher(spec, forked)):
        spec = _with_its_teacher(spec, find_parent(teacher, TEACHER_KEY))
    if forked:
        return resolve_fork(spec, forked)
    if not (spec.model.base or "").startswith(RUN_PREFIX):
        spec.model.inherited = None
        return spec
    parent = find_parent(str(spec.model.base), MODEL_KEY)
    _inherit_steps(spec, parent)
    return adopt(spec, parent.model_config) if parent.spec.model.is_known else spec


def expected_parent(reference: str, spec: Spec, submitted: Spec) -> Parent:
    """Stands for a run that is not over, so that what would follow it can be checked and sized now."""
    named = RunReference.parse(reference)
    spec = spec.model_copy(deep=True)
    if spec.model.is_known:
        spec.model.vocab = spec.model.rows
    step = spec.last_step if spec.has_a_last_step and named.at is None else 0
    return Parent(named.name, step, spec, submitted, DataPlan("expected", None, (), base_model="expected"))


class Lineage:
    def __init__(self, home: Home, store: Store) -> None:
        self._home = home
        self._store = store
        self._weights = Weights(home, store)

    def resolved(self, spec: Spec, caller: Caller, planned: Planned = NOTHING_PLANNED) -> Spec:
        """Returns a copy that names each parent by its id.

        Unless it must wait for one, it also names their steps, and has the settings that it inherits.
        """
        spec = spec.model_copy(deep=True)
        forked = None
        for setting in parents_named(spec):
            is_inherited = setting.key == TEACHER_KEY and forked and keeps_the_teacher(spec, forked)
            if is_inherited or not (setting.key == CHECKPOINT_KEY or self._names_a_run(setting.value)):
                continue
            setting.set(str(self._by_id(setting, caller, planned)))
            if setting.key == CHECKPOINT_KEY and run_and_step(setting.value):
                forked = self._parent(setting.value, CHECKPOINT_KEY)
        if not awaited_runs(spec):
            return with_its_parents(spec, self._parent)
        spec.model.inherited = None
        return spec

    def expected(self, spec: Spec, planned: Planned = NOTHING_PLANNED) -> Spec:
        """What a resolved spec will come to, as far as the runs that it waits for tell already."""

        def find_parent(reference: str, key: Key) -> Parent:
            run_id = awaited_run(reference)
            if not run_id:
                return self._parent(reference, key)
            if run_id in planned:
                submitted = theirs = planned[run_id]
            else:
                submitted = submitted_spec_of(self._store, run_id)
                theirs = spec_of(self._store, run_id)
            return expected_parent(reference, self.expected(theirs, planned), submitted)

        return with_its_parents(spec, find_parent) if awaited_runs(spec) else spec

    def code_of_the_parent(self, spec: Spec) -> str | None:
        """The hash of the code that a resolved spec's model inherits, if it does."""
        parent = self.parent_of(spec)
        return spec_of(self._store, parent).code if parent and spec.model.inherited else None

    def parent_of(self, spec: Spec) -> str | None:
        """Returns the id of the run that a resolved spec starts from."""
        name = spec.checkpoint.start or spec.model.base or ""
        return RunReference.parse(name).name if name.startswith(RUN_PREFIX) else None

    def inherit(self, run_id: str, spec: Spec) -> None:
        """Gives a run what its resolved spec takes from its parents. Call it in that run's transaction."""
        for setting in _checkpoints_named(spec):
            parent = self._parent(setting.value, setting.key)
            if setting.key == CHECKPOINT_KEY:
                self._inherit_checkpoint(run_id, parent)
            else:
                self._store_as_base_model(setting.value, parent)

    def _inherit_checkpoint(self, run_id: str, parent: Parent) -> None:
        store = self._store
        self._folder(run_id).take_from(self._folder(parent.run), parent.step)
        store.curves.copy(parent.run, run_id, parent.step)
        store.runs.set_parent(run_id, parent.run, parent.step)
        origin = replace(store.runs.origin(run_id), parent_scoring=scoring_keys(parent.spec, parent.plan))
        store.runs.set_origin(run_id, origin)
        store.history.add_event(run_id, "lineage", f"goes on from step {parent.step:,} of {parent.run}")

    def _store_as_base_model(self, reference: str, parent: Parent) -> None:
        checkpoint = self._folder(parent.run).path(parent.step)
        BaseModels(self._home.base_models).add(
            stored_id(reference),
            {name: checkpoint / name for name in MODEL_FILES},
            immutable=True,
            tokenizer=parent.plan.tokenizer,
            checksums=self._weights.checksums_of_model(parent.run, parent.step),
        )

    def verify_parent_checkpoint(self, spec: Spec) -> None:
        """It reads whole checkpoints, so call it outside any transaction."""
        for setting in _checkpoints_named(spec):
            parent = self._parent(setting.value, setting.key)
            Fetcher(self._home, self._store).under(parent.run, self._home.tokenizers, self._home.base_models)
            names = None if setting.key == CHECKPOINT_KEY else MODEL_FILES  # Only a fork needs the optimizer.
            try:
                self._weights.checkpoint(parent.run, parent.step, names)
            except Damage as damage:
                raise SpecError.at(setting.key, f"that checkpoint is damaged: {damage}") from None

    def _folder(self, run_id: str) -> CheckpointFolder:
        return CheckpointFolder(self._home.checkpoints(run_id))

    def _names_a_run(self, name: str) -> bool:
        if name.startswith(RUN_PREFIX):
            return True
        if "/" in name:  # It is a folder or a Hub id.
            return False
        try:
            return bool(self._store.runs.resolve(RunReference.parse(name).name))
        except NotFound:
            return False

    def _by_id(self, setting: Setting, caller: Caller, planned: Planned) -> RunReference:
        name, at = RunReference.parse(setting.value)
        try:
            if name in planned:
                return _awaiting(name, at, planned[name])
            run_id = self._store.runs.resolve(name, caller.name)
            self._require_owner(run_id, caller)
            theirs = spec_of(self._store, run_id)
            if at in (None, "best") and not self._store.runs.state(run_id).is_final:
                return _awaiting(run_id, at, theirs)
            return RunReference(run_id, str(self._weights.choose(run_id, at)))
        except RaytrainError as error:
            raise SpecError.at(setting.key, str(error)) from None

    def _parent(self, reference: str, key: Key) -> Parent:
        """The reference has its step. This reads no archive, since it may be under the store's lock."""
        run_id, at = RunReference.parse(reference)
        try:
            step = self._folder(self._store.runs.resolve(run_id)).choose(at)
        except RaytrainError as error:
            raise SpecError.at(key, str(error)) from None
        plan = DataPlan.from_json(self._store.runs.data_plan(run_id))
        return Parent(
            run_id, step, spec_of(self._store, run_id), submitted_spec_of(self._store, run_id), plan
        )

    def _require_owner(self, run_id: str, caller: Caller) -> None:
        owner = self._store.views.get(run_id).owner
        if not caller.owns(owner):
            raise BadInput(f"run {run_id} belongs to {owner}, and a member may start only from their own")


def _awaiting(run_id: str, at: str | None, theirs: Spec) -> RunReference:
    if at == "best" and not (theirs.checkpoint.best and theirs.data.validation):
        raise BadInput(f"{theirs.name} will have no best step: that takes checkpoint.best and a validation")
    return RunReference(run_id, at)


def _checkpoints_named(spec: Spec) -> list[Setting]:
    """None while it waits for a parent."""
    return [] if awaited_runs(spec) else [each for each in parents_named(spec) if run_and_step(each.value)]


def _with_its_teacher(spec: Spec, teacher: Parent) -> Spec:
    if teacher.spec.model.is_own:
        raise SpecError.at(
            TEACHER_KEY, f"own code built the model of {teacher.spec.name}; a teacher has none"
        )
    return adopt_teacher(spec, teacher.model_config) if teacher.spec.model.is_known else spec


def _inherit_steps(spec: Spec, parent: Parent) -> None:
    """A spec that was copied from its parent's still names the parent's patch, which must not apply twice."""
    model = spec.model
    steps = parent.spec.model_steps
    model.inherited = steps or None
    same = [step for step in steps if step.function == (model.patch or "").rpartition("/")[2]]
    if not same:
        return
    if (same[-1].options or None) != (model.options or None):
        raise SpecError.at(
            ("model", "patch"), f"run {parent.run} has this patch already, with other model.options"
        )
    model.patch = None
    model.options = None
