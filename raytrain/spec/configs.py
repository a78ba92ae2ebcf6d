"""Between a spec's model and a transformers config: to build one, and to fine-tune from one."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import raytrain.spec.rope as rope
import raytrain.spec.weights as weights
from raytrain.errors import Problem, SpecError
from raytrain.spec.cost import lora_targets
from raytrain.spec.families import FAMILIES, Family
from raytrain.spec.loading import parse_spec, refuse_rising_decay
from raytrain.spec.schema import MAX_SEQ_LEN, Spec
from raytrain.spec.sections.model import Model
from raytrain.spec.sections.objectives import TEACHER_KEY, TeacherSize
from raytrain.spec.values import describe

_KEY = ("model", "from")
_PER_LAYER = ("layer_types", "no_rope_layers")
# They would change the numbers, and raytrain's attention and loss know nothing of them.
_UNSUPPORTED = (
    "quantization_config",
    "use_sliding_window",
    "add_cross_attention",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
)
_SHAPING = ("tie_word_embeddings", "head_dim", "attention_bias", "mlp_bias", "n_positions")  # the weights


def config_of(spec: Spec, eos_id: int | None) -> dict[str, Any]:
    model = spec.model
    family = spec.model.kind
    fields = {field: getattr(model, key) for key, field in family.shape.items()}
    fields |= dict.fromkeys(family.dropout_fields, model.dropout or 0.0)
    fields |= {"tie_word_embeddings": model.tied, family.context_field: spec.train.seq_len}
    fields |= {"bos_token_id": eos_id, "eos_token_id": eos_id}
    fields |= dict.fromkeys(family.unset)
    fields |= dict.fromkeys(
        sorted({"head_dim", "query_pre_attn_scalar"} & family.assumed.keys()), model.head_dim
    )
    if family.multi_query:
        fields["multi_query"] = model.kv_heads == 1
    first_weights = {} if model.init is None else {"initializer_range": model.deviation(model.init)}
    return fields | deepcopy(model.config) | first_weights


def adopt(spec: Spec, config: Mapping[str, Any]) -> Spec:
    """Only the family's listed fields are taken, so nothing in a config can name code to run."""
    name = config.get("model_type")
    values = spec.to_json()
    family = next((family for known, family in FAMILIES.items() if known == name), None)
    if family is None:
        raise SpecError.at(_KEY, f'its architecture is "{name}"; raytrain trains {", ".join(FAMILIES)}')
    for field in _UNSUPPORTED:
        if config.get(field):
            raise SpecError.at(_KEY, f"its config sets {field}, which raytrain does not support")
    if spec.model.keep_layers and not spec.checkpoint.start:  # A fork's parent has only those already.
        config = _with_only_layers(config, family, spec.model.keep_layers)
    model = values["model"]
    for key, value in ({"family": name} | _shape(family, config)).items():
        given = model.setdefault(key, value)
        if given != value and not (key == "vocab" and given > value):
            raise SpecError.at(("model", key), f"that of model.from is {value}, which cannot be changed")
    kept = family.fields.keys() - (family.dropout_fields if spec.model.dropout is not None else [])
    stated = {field: value for field, value in config.items() if value is not None or field in family.unset}
    theirs = {"tie_word_embeddings": False} | family.assumed | stated
    theirs = {field: value for field, value in theirs.items() if field in kept}
    given = theirs.get("rope_parameters")
    if isinstance(given, dict) and "rope_theta" in given and not theirs.get("rope_scaling"):
        theirs.pop("rope_theta", None)  # transformers ignores it then
    model["config"] = _on_top(theirs, model["config"], family, spec.train.seq_len)
    adopted = parse_spec(values)
    refuse_rising_decay(adopted)  # Its default rate may be known only now.
    _require_same_weights(adopted.model, theirs)
    lora_targets(adopted.model)
    return adopted


def _with_only_layers(config: Mapping[str, Any], family: Family, kept: list[int]) -> dict[str, Any]:
    key = ("model", "keep_layers")
    layers = _shape(family, config)["layers"]
    if kept[-1] >= layers:
        raise SpecError.at(key, f"the blocks of model.from are 0 to {layers - 1}")
    if config.get("scale_attn_by_inverse_layer_idx"):
        raise SpecError.at(key, "the blocks of model.from compute otherwise in another place")
    pruned = {**config, family.shape["layers"]: len(kept)}
    for field in family.fields.keys() & _PER_LAYER:
        of_each_layer = config.get(field)
        if not isinstance(of_each_layer, list) or len(of_each_layer) < layers:
            raise SpecError.at(key, f"the config of model.from must list {field} for each block")
        pruned[field] = [of_each_layer[index] for index in kept]
    return pruned


def spec_of_a_model(config: Mapping[str, Any]) -> Spec:
    """A spec whose model is that of this config, unchanged. Its other sections mean nothing."""
    values = {"model": {"from": "model"}, "data": {"sources": ["none"]}, "train": {"steps": 1, "seq_len": 1}}
    return adopt(parse_spec(values), config)


def adopt_teacher(spec: Spec, config: Mapping[str, Any]) -> Spec:
    """A new student that takes its teacher's tokenizer also takes the size of its vocabulary."""
    try:
        teacher = spec_of_a_model(config).model
    except SpecError as error:
        causes = (problem.message.partition(": ")[2] for problem in error.problems)
        raise SpecError([Problem(TEACHER_KEY, f"distill.teacher: {cause}") for cause in causes]) from None
    positions = teacher.config.get(teacher.kind.context_field)
    if not isinstance(positions, int):
        raise SpecError.at(TEACHER_KEY, f"its config.json does not give {teacher.kind.context_field}")
    values = spec.to_json()
    values["distill"]["size"] = TeacherSize(
        parameters=weights.in_all(teacher, teacher.rows, positions),
        multiplied=weights.in_blocks(teacher) + teacher.rows * teacher.hidden,
        attention_width=teacher.layers * teacher.heads * teacher.head_dim,
        hidden=teacher.hidden,
        ffn=teacher.ffn,
        vocab=teacher.rows,
        positions=positions,
    ).model_dump()
    if not (spec.model.base or spec.data.tokenizer or spec.checkpoint.start):
        values["model"].setdefault("vocab", teacher.rows)
    return parse_spec(values)


def longest_default_sequence(spec: Spec) -> int:
    """A default never takes an adopted model, or its teacher, past the positions that it has."""
    positions = spec.model.config.get(spec.model.kind.context_field)
    if not isinstance(positions, int):
        return spec.train.seq_len
    return max(spec.train.seq_len, min(positions, spec.teacher_positions or MAX_SEQ_LEN, MAX_SEQ_LEN))


def with_seq_len(spec: Spec, seq_len: int, batch_size: int | None = None) -> Spec:
    """Settles a length that is open. A default batch keeps its tokens, so a step costs about the same."""
    values = spec.to_json()
    train = values["train"]
    train["seq_len"] = seq_len
    if train.get("batch_size") == "auto":
        train["batch_size"] = batch_size or max(1, spec.tokens_per_step // seq_len)
    return parse_spec(values)


def _on_top(theirs: dict[str, Any], changes: dict[str, Any], family: Family, seq_len: int) -> dict[str, Any]:
    config = theirs | changes
    context = "max_position_embeddings"
    is_well_formed = all(type(config[key]) in family.fields.get(key, ()) for key in rope.KEYS & config.keys())
    if is_well_formed and any(changes[key] != theirs.get(key) for key in rope.KEYS & changes.keys()):
        parameters = rope.merged_rope(theirs, changes, per_layer="layer_types" in family.fields)
        config = {key: value for key, value in config.items() if key not in rope.KEYS}
        config["rope_parameters"] = parameters
    positions = config.get(context)
    if isinstance(positions, int) and positions < seq_len:
        if positions != theirs.get(context):
            raise SpecError.at(("model", "config", context), f"is less than train.seq_len = {seq_len:,}")
        config[context] = seq_len
    return config


def _require_same_weights(model: Model, theirs: Mapping[str, Any]) -> None:
    """transformers would drop the weights that no longer fit, or ignore the setting."""
    usual = {"head_dim": model.hidden // model.heads, "attention_bias": not model.kind.is_gated}
    for field in _SHAPING:
        if field in model.config and model.config[field] != (
            value := theirs.get(field, usual.get(field, False))
        ):
            message = f"that of model.from is {describe(value)}, and its weights go by that"
            raise SpecError.at(("model", "config", field), message)


def _shape(family: Family, config: Mapping[str, Any]) -> dict[str, int]:
    shape: dict[str, Any] = {key: config.get(field) for key, field in family.shape.items()}
    if family.learns_positions and shape["ffn"] is None and isinstance(shape["hidden"], int):
        shape["ffn"] = 4 * shape["hidden"]
    if shape.get("kv_heads") is None:
        is_multi_query = family.multi_query and config.get("multi_query", True)
        shape["kv_heads"] = 1 if is_multi_query else shape["heads"]
    for key, field in family.shape.items():
        if type(shape[key]) is not int:
            raise SpecError.at(_KEY, f"its config.json does not give {field}")
    return shape
