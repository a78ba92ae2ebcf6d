"""Specs that name another run: its weights in `model.from`, or its whole state in `checkpoint.from`.

The files that a run takes from its parent are linked at once, so the parent may then be removed.
"""

import re
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from raytrain.archive.fetching import Fetcher
from raytrain.artifacts.checkpoints import CheckpointFolder
from raytrain.artifacts.export import MODEL_FILES
from raytrain.control.models.weights import Weights
from raytrain.control.specs import scoring_keys, spec_of, submitted_spec_of
from raytrain.data.base_models import RUN_PREFIX, BaseModels, stored_id
from raytrain.data.loading.plans import DataPlan
from raytrain.data.sources.recipes import PREPARATION
from raytrain.data.tokenizers.store import STORED_PREFIX
from raytrain.errors import BadInput, Damage, Key, NotFound, RaytrainError, SpecError
from raytrain.home import Home
from raytrain.spec import Data, Source, Spec, parse_spec
from raytrain.spec.configs import adopt, config_of
from raytrain.spec.sections.sources import Stage
from raytrain.spec.traits import Affects, settings_of
from raytrain.store import Store
from raytrain.types.users import Caller

MODEL_KEY = ("model", "from")
CHECKPOINT_KEY = ("checkpoint", "from")


@dataclass(frozen=True)
class Parent:
    run: str
    step: int
    spec: Spec
    plan: DataPlan

    def __str__(self) -> str:
        return f"{RUN_PREFIX}{self.run}@{self.step}"

    @property
    def model_config(self) -> dict[str, Any]:
        """The config that transformers has for the parent's model."""
        return config_of(self.spec, self.plan.eos_id) | {"model_type": self.spec.model.family}


def continuing(spec: Spec, parent: Parent, submitted: Spec) -> Spec:
    """Resolves a fork's spec, and refuses any change that its parent's checkpoint cannot take.

    `submitted` is the parent's spec as it was submitted. A fork may repeat a value in that form or resolved.
    """
    resolved = parent.spec
    if parent.step >= spec.last_step:
        raise SpecError.at(CHECKPOINT_KEY, f"step {parent.step:,} leaves nothing to train: raise train.steps")
    tokenizer = f"{STORED_PREFIX}{parent.plan.tokenizer}" if parent.plan.tokenizer else "none"
    if spec.data.tokenizer not in (None, tokenizer, submitted.data.tokenizer, resolved.data.tokenizer):
        raise SpecError.at(("data", "tokenizer"), "the checkpoint has another; leave this out to take it")
    if spec.model.base not in (submitted.model.base, resolved.model.base):
        raise SpecError.at(MODEL_KEY, f"the checkpoint was made from {resolved.model.base or 'new weights'}")

    if spec.model.base:
        spec = _inherit_base_model(spec, parent, submitted)
    if spec.model.vocab in (None, submitted.model.vocab):
        spec.model.vocab = resolved.model.vocab
    _check_weights_fit(spec, resolved)
    _check_data_position_is_kept(spec, resolved)

    if spec.train.precision == "auto":
        spec.train.precision = resolved.train.precision
    spec.data.tokenizer = tokenizer
    spec.checkpoint.start = str(parent)
    keep_preparations(spec.data, resolved.data, parent.plan)
    _change_mixture_from_now_on(spec.data, resolved.data, parent.step)
    return parse_spec(spec.to_json())


def _inherit_base_model(spec: Spec, parent: Parent, submitted: Spec) -> Spec:
    """Makes the fork of a fine-tune use the stored copy of its parent's base model."""
    parent_model = parent.spec.model
    keeps_config = spec.model.config in (submitted.model.config, parent_model.config)
    if spec.model.lora and parent_model.lora and spec.model.lora.embeddings is None:
        spec.model.lora.embeddings = parent_model.lora.embeddings
    if spec.model.vocab == submitted.model.vocab:
        spec.model.vocab = None
    spec = adopt(spec, parent.model_config)
    if keeps_config:  # It takes effect as it did in the parent, even if today's rules resolve it otherwise.
        spec.model.config = deepcopy(parent_model.config)
    spec.model.base = f"{STORED_PREFIX}{parent.plan.base_model}"
    return spec


def _check_weights_fit(spec: Spec, parent_spec: Spec) -> None:
    ours = _what_weights_depend_on(spec)
    theirs = _what_weights_depend_on(parent_spec)
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key):
            raise SpecError.at(key, f"the checkpoint has {theirs.get(key, 'none')}, and cannot take a change")


def _check_data_position_is_kept(spec: Spec, parent_spec: Spec) -> None:
    theirs = {setting.key: setting.value for setting in settings_of(parent_spec)}
    for setting in settings_of(spec):
        if setting.affects is Affects.DATA_POSITION and setting.value != theirs[setting.key]:
            message = f"the checkpoint has {theirs[setting.key]:,}, and its place in the data goes by that"
            raise SpecError.at(setting.key, message)


def preparations_of(data: Data, plan: DataPlan) -> dict[tuple[str, str], int]:
    """Returns the version of the rules that a run read each source by, keyed by section and source name."""
    keys = [(section, source.name) for section, sources in data.sections.items() for source in sources]
    planned = (*plan.sources, *plan.validation, *plan.test)
    return {key: source.preparation for key, source in zip(keys, planned, strict=False)}


def keep_preparations(data: Data, parent_data: Data, parent_plan: DataPlan) -> None:
    """Makes a fork read its parent's sources by the parent's rules, so that their tokens stay the same."""
    versions = preparations_of(parent_data, parent_plan)
    by_name = {name: version for (_, name), version in versions.items()}  # A source may change its section.
    for section, sources in data.sections.items():
        for source in sources:
            version = versions.get((section, source.name), by_name.get(source.name))
            if version not in (None, PREPARATION):
                source.preparation = 1


def _change_mixture_from_now_on(data: Data, parent_data: Data, step: int) -> None:
    """Turns a fork's new weights into a stage that starts at the fork's step.

    The mixture before that step stays the parent's, so each source goes on from where the parent left it.
    """
    old_sources = parent_data.sources
    new_sources = data.sources
    old_names = [source.name for source in old_sources]
    keeps_old_sources = [source.name for source in new_sources[: len(old_sources)]] == old_names
    if not keeps_old_sources or new_sources[0].weight is None:
        return

    before = _weights_after(parent_data, step)
    wanted = _weights_after(data, step)
    has_new_weights = [source.weight for source in new_sources] != [source.weight for source in old_sources]
    if has_new_weights and data.stages == parent_data.stages:
        wanted = {source.name: source.weight or 0.0 for source in new_sources}

    later = [stage for stage in data.stages if (stage.step or 0) > step]
    if wanted == before:
        earlier = [stage for stage in parent_data.stages if (stage.step or 0) <= step]
        data.stages = [*earlier, *later]
    else:
        earlier = [stage for stage in parent_data.stages if (stage.step or 0) < step]
        data.stages = [*earlier, Stage(step=step, weights=wanted), *later]

    for index, source in enumerate(new_sources):
        source.weight = _first_weight(old_sources[index]) if index < len(old_sources) else 0.0


def _first_weight(source: Source) -> float:
    return 1.0 if source.weight is None else source.weight


def _weights_after(data: Data, step: int) -> dict[str, float]:
    """Returns the weights of the mixture once that many steps are done."""
    weights = {source.name: _first_weight(source) for source in data.sources}
    for stage in data.stages:
        if (stage.step or 0) <= step:
            weights = stage.weights
    return weights


def _what_weights_depend_on(spec: Spec) -> dict[Key, object]:
    family = spec.model.kind
    free = {*family.dropout_fields, *family.shape.values(), "initializer_range", "max_position_embeddings"}
    declared = {each.key: each.value for each in settings_of(spec) if each.affects is Affects.WEIGHTS}
    config = config_of(spec, None)
    return declared | {("model", "config", name): value for name, value in config.items() if name not in free}


def reset_inherited_validation(store: Store, run_id: str, spec: Spec, plan: DataPlan) -> None:
    """Drops the parent's validation and test losses from a fork's curve, if the fork is scored on other text.

    Call it when the fork's data is pinned.
    """
    parent_keys = store.runs.origin(run_id).parent_scoring
    for prefix, key, parent_key in zip(
        ("val_", "test_"), scoring_keys(spec, plan), parent_keys, strict=False
    ):
        if key != parent_key:
            store.curves.forget(run_id, prefix)
            if prefix == "val_":
                store.history.add_event(
                    run_id, "data", "it is validated on other text than its parent, in a new curve"
                )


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
            return continuing(spec, parent, submitted_spec_of(self._store, parent.run))
        if spec.model.base and self._names_a_run(spec.model.base):
            parent = self._parent(spec.model.base, MODEL_KEY, caller)
            if parent.spec.model.factory:
                raise SpecError.at(
                    MODEL_KEY, f"run {parent.run} has a model of its own code: `raytrain fork` it"
                )
            spec.model.base = str(parent)
            return adopt(spec, parent.model_config)
        return spec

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


def _split(reference: str) -> tuple[str, str | None]:
    """Splits `run:NAME@STEP` into the name and the step or `best`. The prefix and the step are optional."""
    reference = reference.removeprefix(RUN_PREFIX)
    match = re.fullmatch(r"(.+)@([0-9]{1,18}|best)", reference, re.DOTALL)
    return (match[1], match[2]) if match else (reference, None)
