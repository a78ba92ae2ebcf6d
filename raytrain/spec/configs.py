"""Between a spec's model and a transformers config: to build one, and to fine-tune from one."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from raytrain.errors import SpecError
from raytrain.spec.cost import lora_targets
from raytrain.spec.families import FAMILIES, Family
from raytrain.spec.loading import parse_spec
from raytrain.spec.schema import Spec

_KEY = ("model", "from")
# They would change the numbers, and raytrain's attention and loss know nothing of them.
_UNSUPPORTED = ("quantization_config", "use_sliding_window", "add_cross_attention")


def config_of(spec: Spec, eos_id: int | None) -> dict[str, Any]:
    model, family = spec.model, spec.model.kind
    fields = {field: getattr(model, key) for key, field in family.shape.items()}
    fields |= dict.fromkeys(family.dropout_fields, model.dropout or 0.0)
    fields |= {"tie_word_embeddings": model.tied, family.context_field: spec.train.seq_len}
    fields |= {"bos_token_id": eos_id, "eos_token_id": eos_id}
    if "head_dim" in family.assumed:
        fields["head_dim"] = model.head_dim
    if family.multi_query:
        fields["multi_query"] = model.kv_heads == 1
    first_weights = {} if model.init is None else {"initializer_range": model.deviation(model.init)}
    return fields | deepcopy(model.config) | first_weights


def adopt(spec: Spec, config: Mapping[str, Any]) -> Spec:
    """Only the family's listed fields are taken, so nothing in a config can name code to run."""
    name, values = config.get("model_type"), spec.to_json()
    family = next((family for known, family in FAMILIES.items() if known == name), None)
    if family is None:
        raise SpecError.at(_KEY, f'its architecture is "{name}"; raytrain trains {", ".join(FAMILIES)}')
    for field in _UNSUPPORTED:
        if config.get(field):
            raise SpecError.at(_KEY, f"its config sets {field}, which raytrain does not support")
    model = values["model"]
    for key, value in ({"family": name} | _shape(family, config)).items():
        if model.setdefault(key, value) != value:
            raise SpecError.at(("model", key), f"that of model.from is {value}, which cannot be changed")
    kept = family.fields.keys() - (family.dropout_fields if spec.model.dropout is not None else [])
    theirs = (
        {"tie_word_embeddings": False} | family.assumed | {k: v for k, v in config.items() if v is not None}
    )
    model["config"] = {field: value for field, value in theirs.items() if field in kept} | model["config"]
    adopted = parse_spec(values)
    lora_targets(adopted.model)
    return adopted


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
