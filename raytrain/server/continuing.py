"""What a spec must keep of the run whose checkpoint it goes on from, and what it may change."""

from dataclasses import dataclass

from raytrain.data.base_models import RUN_PREFIX
from raytrain.data.plans import DataPlan
from raytrain.data.tokenizers import STORED_PREFIX
from raytrain.errors import Key, SpecError
from raytrain.spec import Data, Spec, parse_spec
from raytrain.spec.configs import adopt, config_of
from raytrain.spec.model import SHAPE
from raytrain.spec.sources import Stage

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
        spec = adopt(spec, config_of(theirs, parent.plan.eos_id) | {"model_type": theirs.model.family})
        spec.model.base = f"{STORED_PREFIX}{parent.plan.base_model}"
    if spec.model.vocab in (None, written.model.vocab):
        spec.model.vocab = theirs.model.vocab
    ours, wanted = _what_weights_depend_on(spec), _what_weights_depend_on(theirs)
    for key in ours | wanted:
        if ours.get(key) != wanted.get(key):
            raise SpecError.at(key, f"the checkpoint has {wanted.get(key, 'none')}, and cannot take a change")
    for name in ("batch_size", "seq_len"):
        if getattr(spec.train, name) != (had := getattr(theirs.train, name)):
            raise SpecError.at(
                ("train", name), f"the checkpoint has {had:,}, and its place in the data goes by that"
            )
    if spec.train.precision == "auto":
        spec.train.precision = theirs.train.precision
    spec.data.tokenizer, spec.checkpoint.start = tokenizer, str(parent)
    _change_mixture_from_now_on(spec.data, theirs.data, parent.step)
    return parse_spec(spec.to_json())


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
    model, family = spec.model, spec.model.kind
    free = {*family.dropout_fields, *family.shape.values(), "initializer_range", "max_position_embeddings"}
    config = {name: value for name, value in config_of(spec, None).items() if name not in free}
    values: dict[Key, object] = {("model", key): getattr(model, key) for key in ("family", *SHAPE, "vocab")}
    values |= {("model", "config", name): value for name, value in config.items()}
    if model.lora:
        values |= {("model", "lora", key): getattr(model.lora, key) for key in ("rank", "alpha", "targets")}
    for name in ("model", "optimizer"):
        values[name, "factory"] = getattr(spec, name).factory
    return values | {("optimizer", "name"): spec.optimizer.name}
