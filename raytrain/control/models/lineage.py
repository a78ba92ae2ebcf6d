"""Specs that name another run: its weights in `model.from`, or its whole state in `checkpoint.from`.

The files that a run takes from its parent are linked at once, so the parent may then be removed.
"""

import re
from dataclasses import replace

from raytrain.archive.fetching import Fetcher
from raytrain.artifacts.checkpoints import CheckpointFolder
from raytrain.artifacts.export import MODEL_FILES
from raytrain.control.models.forks import CHECKPOINT_KEY, MODEL_KEY, Parent, resolve_fork
from raytrain.control.models.weights import Weights
from raytrain.control.specs import scoring_keys, spec_of, submitted_spec_of
from raytrain.data.base_models import RUN_PREFIX, BaseModels, stored_id
from raytrain.data.loading.plans import DataPlan
from raytrain.errors import BadInput, Damage, Key, NotFound, RaytrainError, SpecError
from raytrain.home import Home
from raytrain.spec import Spec
from raytrain.spec.configs import adopt
from raytrain.store import Store
from raytrain.types.users import Caller


class Lineage:
    def __init__(self, home: Home, store: Store) -> None:
        self._home = home
        self._store = store
        self._weights = Weights(home, store)

    def resolved(self, spec: Spec, caller: Caller) -> Spec:
        """Returns a copy that names its parent by id and step, and has the settings that it inherits."""
        spec = spec.model_copy(deep=True)
        if spec.checkpoint.start:
            parent = self._parent(spec.checkpoint.start, CHECKPOINT_KEY, caller)
            return resolve_fork(spec, parent, submitted_spec_of(self._store, parent.run))
        if spec.model.base and self._names_a_run(spec.model.base):
            parent = self._parent(spec.model.base, MODEL_KEY, caller)
            spec.model.base = str(parent)
            _inherit_steps(spec, parent)
            return adopt(spec, parent.model_config)
        spec.model.inherited = None
        return spec

    def code_of_the_parent(self, spec: Spec) -> str | None:
        """The hash of the code that a resolved spec's model inherits, if it does."""
        parent = self.parent_of(spec)
        return spec_of(self._store, parent).code if parent and spec.model.inherited else None

    def parent_of(self, spec: Spec) -> str | None:
        """Returns the id of the run that a resolved spec starts from."""
        name = spec.checkpoint.start or spec.model.base or ""
        return _split(name)[0] if name.startswith(RUN_PREFIX) else None

    def inherit(self, run_id: str, spec: Spec) -> None:
        """Gives a new run what its resolved spec takes from its parent. Call it in that run's transaction."""
        if spec.checkpoint.start:
            self._inherit_checkpoint(run_id, self._parent(spec.checkpoint.start, CHECKPOINT_KEY))
        elif spec.model.base and spec.model.base.startswith(RUN_PREFIX):
            self._store_as_base_model(spec.model.base, self._parent(spec.model.base, MODEL_KEY))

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
        """It reads the whole checkpoint, so call it outside any transaction."""
        key = CHECKPOINT_KEY if spec.checkpoint.start else MODEL_KEY
        reference = spec.checkpoint.start or spec.model.base
        if not reference or not reference.startswith(RUN_PREFIX):
            return
        parent = self._parent(reference, key)
        Fetcher(self._home, self._store).under(parent.run, self._home.tokenizers, self._home.base_models)
        names = MODEL_FILES if key == MODEL_KEY else None  # A fine-tune needs no optimizer state.
        try:
            self._weights.checkpoint(parent.run, parent.step, names)
        except Damage as damage:
            raise SpecError.at(key, f"that checkpoint is damaged: {damage}") from None

    def _folder(self, run_id: str) -> CheckpointFolder:
        return CheckpointFolder(self._home.checkpoints(run_id))

    def _names_a_run(self, name: str) -> bool:
        if name.startswith(RUN_PREFIX):
            return True
        if "/" in name:  # It is a folder or a Hub id.
            return False
        try:
            return bool(self._store.runs.resolve(_split(name)[0]))
        except NotFound:
            return False

    def _parent(self, reference: str, key: Key, caller: Caller | None = None) -> Parent:
        name, at = _split(reference)
        try:
            run_id = self._store.runs.resolve(name, caller.name if caller else None)
            if caller:
                self._require_owner(run_id, caller)
            state = self._store.runs.state(run_id)
            if at is None and not state.is_final:
                raise BadInput(f"run {run_id} is {state}: wait for it, or name a step as in {name}@200")
            # Without a caller the spec is resolved already, and this may be under the store's lock.
            step = self._weights.choose(run_id, at) if caller else self._folder(run_id).choose(at)
        except RaytrainError as error:
            raise SpecError.at(key, str(error)) from None
        plan = DataPlan.from_json(self._store.runs.data_plan(run_id))
        return Parent(run_id, step, spec_of(self._store, run_id), plan)

    def _require_owner(self, run_id: str, caller: Caller) -> None:
        owner = self._store.views.get(run_id).owner
        if not caller.owns(owner):
            raise BadInput(f"run {run_id} belongs to {owner}, and a member may start only from their own")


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


def _split(reference: str) -> tuple[str, str | None]:
    """Splits `run:NAME@STEP` into the name and the step or `best`. The prefix and the step are optional."""
    reference = reference.removeprefix(RUN_PREFIX)
    match = re.fullmatch(r"(.+)@([0-9]{1,18}|best)", reference, re.DOTALL)
    return (match[1], match[2]) if match else (reference, None)
