"""Specs that name another run: its weights in `model.from`, or its whole state in `checkpoint.from`.

What a run takes from another is linked into its own keeping at once, so the other may then be removed.
"""

import re

from raytrain.archive.fetching import Fetcher
from raytrain.artifacts.checkpoints import CheckpointFolder, DamagedCheckpoint, verify
from raytrain.artifacts.export import MODEL_FILES
from raytrain.data.base_models import RUN_PREFIX, BaseModels, stored_id
from raytrain.data.plans import DataPlan
from raytrain.errors import BadInput, Key, NotFound, RaytrainError, SpecError
from raytrain.home import Home
from raytrain.server.callers import Caller
from raytrain.server.continuing import CHECKPOINT_KEY, MODEL_KEY, Parent, continuing
from raytrain.spec import Spec, parse_spec
from raytrain.spec.configs import adopt, config_of
from raytrain.store import Store


class Lineage:
    def __init__(self, home: Home, store: Store) -> None:
        self._home, self._store = home, store

    def resolved(self, spec: Spec, caller: Caller) -> Spec:
        """With each run named by its id and a step, and with what follows from it. Nothing is written."""
        spec = spec.model_copy(deep=True)
        if spec.checkpoint.start:
            parent = self._parent(spec.checkpoint.start, CHECKPOINT_KEY, caller)
            return continuing(spec, parent, parse_spec(self._store.runs.submitted_spec(parent.run)))
        if spec.model.base and self._names_a_run(spec.model.base):
            parent = self._parent(spec.model.base, MODEL_KEY, caller)
            if parent.spec.model.factory:
                raise SpecError.at(
                    MODEL_KEY, f"run {parent.run} has a model of its own code: `raytrain fork` it"
                )
            spec.model.base = str(parent)
            return adopt(
                spec, config_of(parent.spec, parent.plan.eos_id) | {"model_type": parent.spec.model.family}
            )
        return spec

    def inherit(self, run_id: str, spec: Spec) -> None:
        """Call it in the transaction that makes the run, with its resolved spec."""
        if spec.checkpoint.start:
            parent = self._parent(spec.checkpoint.start, CHECKPOINT_KEY)
            self._folder(run_id).take_from(self._folder(parent.run), parent.step)
            self._store.curves.copy(parent.run, run_id, parent.step)
            self._store.runs.set_parent(run_id, parent.run, parent.step)
            self._store.history.add_event(
                run_id, "lineage", f"goes on from step {parent.step:,} of {parent.run}"
            )
        elif spec.model.base and spec.model.base.startswith(RUN_PREFIX):
            parent = self._parent(spec.model.base, MODEL_KEY)
            files = {name: self._folder(parent.run).path(parent.step) / name for name in MODEL_FILES}
            BaseModels(self._home.base_models).add(
                stored_id(spec.model.base), files, immutable=True, tokenizer=parent.plan.tokenizer
            )

    def check_whole(self, spec: Spec) -> None:
        """Slow, so it is kept out of the transaction."""
        key, name = (
            (CHECKPOINT_KEY, spec.checkpoint.start) if spec.checkpoint.start else (MODEL_KEY, spec.model.base)
        )
        if name and name.startswith(RUN_PREFIX):
            parent = self._parent(name, key)
            places = self._folder(parent.run).path(parent.step), self._home.tokenizers, self._home.base_models
            Fetcher(self._home, self._store).under(parent.run, *places)
            try:
                verify(self._folder(parent.run).path(parent.step))
            except DamagedCheckpoint as damage:
                raise SpecError.at(key, f"that checkpoint is damaged: {damage}") from None

    def _folder(self, run_id: str) -> CheckpointFolder:
        return CheckpointFolder(self._home.checkpoints(run_id))

    def _names_a_run(self, name: str) -> bool:
        """Without the prefix, a name with a slash is a folder or a Hub id."""
        try:
            return name.startswith(RUN_PREFIX) or (
                "/" not in name and bool(self._store.runs.resolve(_split(name)[0]))
            )
        except NotFound:
            return False

    def _parent(self, reference: str, key: Key, caller: Caller | None = None) -> Parent:
        name, at = _split(reference)
        try:
            run_id = self._store.runs.resolve(name, caller.name if caller else None)
            if caller and not caller.owns(owner := self._store.views.get(run_id).owner):
                raise BadInput(f"run {run_id} belongs to {owner}, and a member may start only from their own")
            if at is None and not (state := self._store.runs.state(run_id)).is_final:
                raise BadInput(f"run {run_id} is {state}: wait for it, or name a step as in {name}@200")
            step = self._folder(run_id).choose(at)
        except RaytrainError as error:
            raise SpecError.at(key, str(error)) from None
        plan = DataPlan.from_json(self._store.runs.data_plan(run_id))
        return Parent(run_id, step, parse_spec(self._store.runs.spec(run_id)), plan)


def _split(reference: str) -> tuple[str, str | None]:
    reference = reference.removeprefix(RUN_PREFIX)
    match = re.fullmatch(r"(.+)@([0-9]{1,18}|best)", reference, re.DOTALL)
    return (match[1], match[2]) if match else (reference, None)
