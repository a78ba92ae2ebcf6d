"""What a fork inherits from its parent's spec, and what it may change."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from raytrain.control.specs import scoring_keys
from raytrain.data.loading.plans import DataPlan
from raytrain.data.tokenizers.store import STORED_PREFIX
from raytrain.errors import Key, SpecError
from raytrain.spec import Data, Source, Spec, parse_spec
from raytrain.spec.configs import adopt, config_of, with_seq_len
from raytrain.spec.sections.objectives import TEACHER_KEY
from raytrain.spec.sections.references import RUN_PREFIX, RunReference, awaited_run
from raytrain.spec.sections.sources import OLD_PREPARATIONS, Stage
from raytrain.spec.traits import Affects, settings_of
from raytrain.store import Store

MODEL_KEY = ("model", "from")
CHECKPOINT_KEY = ("checkpoint", "from")


@dataclass(frozen=True)
class Parent:
    run: str
    step: int
    spec: Spec
    submitted: Spec  # A fork may repeat a value in that form, or resolved.
    plan: DataPlan

    def __str__(self) -> str:
        return f"{RUN_PREFIX}{self.run}@{self.step}"

    @property
    def model_config(self) -> dict[str, Any]:
        """The config that transformers has for the parent's model."""
        return config_of(self.spec, self.plan.eos_id) | {"model_type": self.spec.model.family}


def resolve_fork(spec: Spec, parent: Parent) -> Spec:
    """Resolves a fork's spec, and refuses any change that its parent's checkpoint cannot take."""
    resolved = parent.spec
    submitted = parent.submitted
    if bool(spec.dpo) != bool(resolved.dpo):
        raise SpecError.at(
            ("dpo",), "a fork keeps the reference of its parent, or its lack of one: use model.from instead"
        )
    _inherit_teacher(spec, parent)
    if spec.is_length_open:
        spec = with_seq_len(spec, resolved.train.seq_len, resolved.train.batch_size)
    spec = _with_its_own_budget(spec, parent)
    if parent.step >= spec.last_step:
        raise SpecError.at(CHECKPOINT_KEY, f"step {parent.step:,} leaves nothing to train: raise train.steps")
    tokenizer = f"{STORED_PREFIX}{parent.plan.tokenizer}" if parent.plan.tokenizer else "none"
    if spec.data.tokenizer not in (None, tokenizer, submitted.data.tokenizer, resolved.data.tokenizer):
        raise SpecError.at(("data", "tokenizer"), "the checkpoint has another; leave this out to take it")
    if not any(_is_the_same(spec.model.base, each.model.base) for each in (submitted, resolved)):
        raise SpecError.at(MODEL_KEY, f"the checkpoint was made from {resolved.model.base or 'new weights'}")

    if not resolved.model.is_known:  # It is a parent that is only expected, and whose base is on the Hub.
        return spec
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


def _is_the_same(given: str | None, theirs: str | None) -> bool:
    """A spec that waited for a run names it without the step, which its parent's has by now."""
    awaited = awaited_run(given)
    return given == theirs or bool(awaited and theirs and awaited == RunReference.parse(theirs).name)


def keeps_the_teacher(spec: Spec, parent: Parent) -> bool:
    theirs = [each.distill.teacher for each in (parent.submitted, parent.spec) if each.distill]
    return bool(spec.distill and spec.distill.teacher in theirs and parent.plan.teacher)


def _inherit_teacher(spec: Spec, parent: Parent) -> None:
    """It takes the service's copy, since the teacher may have been changed or removed."""
    if not spec.distill:
        return
    stored = f"{STORED_PREFIX}{parent.plan.teacher}"
    if parent.spec.distill and (keeps_the_teacher(spec, parent) or spec.distill.teacher == stored):
        spec.distill.teacher = stored
        spec.distill.size = parent.spec.distill.size
    elif spec.distill.teacher.startswith(STORED_PREFIX):
        raise SpecError.at(TEACHER_KEY, "that is not the teacher of the checkpoint")


def _with_its_own_budget(spec: Spec, parent: Parent) -> Spec:
    """A budget in time or epochs counts what the parent did, and keeps its batch."""
    theirs = parent.spec.train
    values = spec.to_json()
    if spec.train.pace == theirs.pace:
        values["train"].pop("pace", None)
    if spec.is_budget_open:
        values["train"].setdefault("batch_size", theirs.batch_size)
    old_sources = parent.spec.data.sources
    if len(spec.data.sources) > 1 and spec.train.epochs and not theirs.epochs:
        raise SpecError.at(("train", "epochs"), "the parent mixed its sources by weight: give train.tokens")
    has_the_same_sources = [each.name for each in spec.data.sources] == [each.name for each in old_sources]
    if theirs.epochs and not spec.train.epochs and has_the_same_sources and len(old_sources) > 1:
        # With other weights than those that the epochs came to, each source would lose its place.
        for source, old_source in zip(values["data"]["sources"], old_sources, strict=True):
            source.setdefault("weight", old_source.weight)
    if parent.step == parent.spec.planned_steps:
        for key in ("time", "epochs"):
            if 0 < (getattr(spec.train, key) or 0) <= (getattr(theirs, key) or 0):
                raise SpecError.at(
                    CHECKPOINT_KEY, f"step {parent.step:,} leaves nothing to train: raise train.{key}"
                )
    return parse_spec(values)


def _inherit_base_model(spec: Spec, parent: Parent, submitted: Spec) -> Spec:
    """Makes the fork of a fine-tune use the stored copy of its parent's base model."""
    parent_model = parent.spec.model
    keeps_config = spec.model.config in (submitted.model.config, parent_model.config)
    if spec.model.lora and parent_model.lora and spec.model.lora.embeddings is None:
        spec.model.lora.embeddings = parent_model.lora.embeddings
    if spec.model.vocab == submitted.model.vocab:
        spec.model.vocab = None
    spec.model.inherited = parent_model.inherited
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
            if version in OLD_PREPARATIONS:
                source.preparation = 1 if version == 1 else 2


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
