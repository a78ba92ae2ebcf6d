"""Specs that name another run: its weights in `model.from`, or its whole state in `checkpoint.from`.

What a run takes from another is linked into its own keeping at once, so the other may then be removed.
"""

import re
from copy import deepcopy
from dataclasses import dataclass, replace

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
from raytrain.spec import Data, Spec, parse_spec
from raytrain.spec.configs import adopt, config_of
from raytrain.spec.sections.sources import Stage
from raytrain.spec.traits import Affects, settings_of
from raytrain.store import Store
from raytrain.types.users import Caller

MODEL_KEY, CHECKPOINT_KEY = ("model", "from"), ("checkpoint", "from")


@dataclass(frozen=True)
class Parent:
    run: str
    step: int
    spec: Spec
    plan: DataPlan

    def __str__(self) -> str:
        return f"{RUN_PREFIX}{self.run}@{self.step}"


def continuing(spec: Spec, parent: Parent, written: Spec) -> Spec:
    """`written` is the parent's spec as it was submitted."""
    theirs = parent.spec
    if parent.step >= spec.last_step:
        raise SpecError.at(CHECKPOINT_KEY, f"step {parent.step:,} leaves nothing to train: raise train.steps")
    tokenizer = f"{STORED_PREFIX}{parent.plan.tokenizer}" if parent.plan.tokenizer else "none"
    if spec.data.tokenizer not in (None, tokenizer, written.data.tokenizer, theirs.data.tokenizer):
        raise SpecError.at(("data", "tokenizer"), "the checkpoint has another; leave this out to take it")
    if spec.model.base not in (written.model.base, theirs.model.base):
        raise SpecError.at(MODEL_KEY, f"the checkpoint was made from {theirs.model.base or 'new weights'}")
    if spec.model.base:
        keeps_config = spec.model.config in (written.model.config, theirs.model.config)
        if spec.model.lora and theirs.model.lora and spec.model.lora.embeddings is None:
            spec.model.lora.embeddings = theirs.model.lora.embeddings
        if spec.model.vocab == written.model.vocab:
            spec.model.vocab = None
        spec = adopt(spec, config_of(theirs, parent.plan.eos_id) | {"model_type": theirs.model.family})
        if keeps_config:  # as it took effect then, whatever it would come to now
            spec.model.config = deepcopy(theirs.model.config)
        spec.model.base = f"{STORED_PREFIX}{parent.plan.base_model}"
    if spec.model.vocab in (None, written.model.vocab):
        spec.model.vocab = theirs.model.vocab
    ours, wanted = _what_weights_depend_on(spec), _what_weights_depend_on(theirs)
    for key in ours | wanted:
        if ours.get(key) != wanted.get(key):
            raise SpecError.at(key, f"the checkpoint has {wanted.get(key, 'none')}, and cannot take a change")
    had = {each.key: each.value for each in settings_of(theirs)}
    for each in settings_of(spec):
        if each.affects is Affects.DATA_POSITION and each.value != had[each.key]:
            message = f"the checkpoint has {had[each.key]:,}, and its place in the data goes by that"
            raise SpecError.at(each.key, message)
    if spec.train.precision == "auto":
        spec.train.precision = theirs.train.precision
    spec.data.tokenizer, spec.checkpoint.start = tokenizer, str(parent)
    keep_preparations(spec.data, theirs.data, parent.plan)
    _change_mixture_from_now_on(spec.data, theirs.data, parent.step)
    return parse_spec(spec.to_json())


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


def _change_mixture_from_now_on(data: Data, theirs: Data, step: int) -> None:
    """Each source then goes on from where the parent left it, and repeats nothing."""
    old, new = theirs.sources, data.sources
    keeps_their_sources = [source.name for source in new[: len(old)]] == [source.name for source in old]
    if not keeps_their_sources or new[0].weight is None:
        return
    before, wanted = (_weights_after(each, step) for each in (theirs, data))
    if data.stages == theirs.stages and [each.weight for each in new] != [each.weight for each in old]:
        wanted = {source.name: source.weight or 0.0 for source in new}
    later = [stage for stage in data.stages if (stage.step or 0) > step]
    earlier = [stage for stage in theirs.stages if (stage.step or 0) < step + (wanted == before)]
    data.stages = [*earlier, *([] if wanted == before else [Stage(step=step, weights=wanted)]), *later]
    for index, source in enumerate(new):
        source.weight = (1.0 if old[index].weight is None else old[index].weight) if index < len(old) else 0.0


def _weights_after(data: Data, step: int) -> dict[str, float]:
    first = {source.name: 1.0 if source.weight is None else source.weight for source in data.sources}
    return [first, *(stage.weights for stage in data.stages if (stage.step or 0) <= step)][-1]


def _what_weights_depend_on(spec: Spec) -> dict[Key, object]:
    family = spec.model.kind
    free = {*family.dropout_fields, *family.shape.values(), "initializer_range", "max_position_embeddings"}
    declared = {each.key: each.value for each in settings_of(spec) if each.affects is Affects.WEIGHTS}
    config = config_of(spec, None)
    return declared | {("model", "config", name): value for name, value in config.items() if name not in free}


def reset_inherited_validation(store: Store, run_id: str, spec: Spec, plan: DataPlan) -> None:
    """One curve must not join the losses of two texts. Call it when the fork is pinned."""
    theirs = store.runs.origin(run_id).parent_scoring
    for prefix, ours, before in zip(("val_", "test_"), scoring_keys(spec, plan), theirs, strict=False):
        if ours != before:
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
        """With each run named by its id and a step, and with what follows from it. Nothing is written."""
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
            return adopt(
                spec, config_of(parent.spec, parent.plan.eos_id) | {"model_type": parent.spec.model.family}
            )
        return spec

    def parent_of(self, spec: Spec) -> str | None:
        """The run that a resolved spec starts from."""
        name = spec.checkpoint.start or spec.model.base or ""
        return _split(name)[0] if name.startswith(RUN_PREFIX) else None

    def inherit(self, run_id: str, spec: Spec) -> None:
        """Call it in the transaction that makes the run, with its resolved spec."""
        if spec.checkpoint.start:
            parent = self._parent(spec.checkpoint.start, CHECKPOINT_KEY)
            self._folder(run_id).take_from(self._folder(parent.run), parent.step)
            self._store.curves.copy(parent.run, run_id, parent.step)
            self._store.runs.set_parent(run_id, parent.run, parent.step)
            origin = replace(
                self._store.runs.origin(run_id), parent_scoring=scoring_keys(parent.spec, parent.plan)
            )
            self._store.runs.set_origin(run_id, origin)
            self._store.history.add_event(
                run_id, "lineage", f"goes on from step {parent.step:,} of {parent.run}"
            )
        elif spec.model.base and spec.model.base.startswith(RUN_PREFIX):
            parent = self._parent(spec.model.base, MODEL_KEY)
            BaseModels(self._home.base_models).add(
                stored_id(spec.model.base),
                {name: self._folder(parent.run).path(parent.step) / name for name in MODEL_FILES},
                immutable=True,
                tokenizer=parent.plan.tokenizer,
                checksums=self._weights.checksums_of_model(parent.run, parent.step),
            )

    def check_whole(self, spec: Spec) -> None:
        """Slow, so it is kept out of the transaction."""
        key, name = (
            (CHECKPOINT_KEY, spec.checkpoint.start) if spec.checkpoint.start else (MODEL_KEY, spec.model.base)
        )
        if name and name.startswith(RUN_PREFIX):
            parent = self._parent(name, key)
            Fetcher(self._home, self._store).under(parent.run, self._home.tokenizers, self._home.base_models)
            try:
                self._weights.checkpoint(parent.run, parent.step, MODEL_FILES if key == MODEL_KEY else None)
            except Damage as damage:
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
            # Without a caller the spec is resolved already, and this may be under the store's lock.
            step = self._weights.choose(run_id, at) if caller else self._folder(run_id).choose(at)
        except RaytrainError as error:
            raise SpecError.at(key, str(error)) from None
        plan = DataPlan.from_json(self._store.runs.data_plan(run_id))
        return Parent(run_id, step, spec_of(self._store, run_id), plan)


def _split(reference: str) -> tuple[str, str | None]:
    reference = reference.removeprefix(RUN_PREFIX)
    match = re.fullmatch(r"(.+)@([0-9]{1,18}|best)", reference, re.DOTALL)
    return (match[1], match[2]) if match else (reference, None)
