"""An export as one GGUF file, for llama.cpp."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from safetensors import safe_open

from raytrain.artifacts.gguf_tokenizer import add_tokenizer
from raytrain.errors import BadInput
from raytrain.spec.families import FAMILIES

Array = np.ndarray[Any, Any]
_BY_NAME = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
_ARCHITECTURES = {name: _BY_NAME[family.gguf] for name, family in FAMILIES.items() if family.gguf}
_FILE_TYPES = {"f16": gguf.LlamaFileType.MOSTLY_F16, "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}


def write_gguf(folder: Path, target: Path, quantization: str, name: str, chats: Sequence[str] = ()) -> None:
    """`chats` are a few that the model's template has rendered. Without any, it is written without one."""
    config = json.loads((folder / "config.json").read_bytes())
    _check(config)
    architecture = _ARCHITECTURES[config["model_type"]]
    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[architecture])
    # llama.cpp changes how it tokenizes by words in the name, such as "phi-3", so the run's is the base name.
    writer.add_name("raytrain model")
    writer.add_basename(name)
    writer.add_file_type(_FILE_TYPES[quantization])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, config)
    ends = (
        each.get("eos_token_id")
        for each in (config, json.loads((folder / "generation_config.json").read_bytes()))
    )
    stops = [int(number) for each in ends if each is not None for number in np.atleast_1d(each)]
    add_tokenizer(writer, folder, config["vocab_size"], stops, chats)
    # The header comes first, so the tensors are listed, and then converted one at a time.
    for tensor_name, values in _tensors(folder, config):
        kind = _kind_of(values, quantization)
        shape = gguf.quant_shape_to_byte_shape(values.shape, kind)
        writer.add_tensor_info(tensor_name, shape, np.dtype(np.uint8), math.prod(shape), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor_name, values in _tensors(folder, config):
        if not np.abs(values).max() <= np.finfo(np.float16).max:
            raise BadInput(f"its tensor {tensor_name} has values that f16 cannot hold")
        writer.write_tensor_data(gguf.quantize(values, _kind_of(values, quantization)))
    writer.close()


def _check(config: dict[str, Any]) -> None:
    if "auto_map" in config or "model_type" not in config:
        raise BadInput("its model is built or patched by its own code, which llama.cpp cannot run")
    family = config["model_type"]
    if family not in _ARCHITECTURES:
        raise BadInput(f"it is of the family {family}, and these are written: {', '.join(_ARCHITECTURES)}")
    window = config.get("use_sliding_window", True) and config.get("sliding_window")
    lacking = {
        f"the activation {config['hidden_act']}": config["hidden_act"] != "silu",
        "a sliding window": window and window < config["max_position_embeddings"],
        "attention_bias": FAMILIES[family].qk_norm and config.get("attention_bias"),
        "partial_rotary_factor": _rope(config).get("partial_rotary_factor", 1) != 1,
        f"rope scaling of the kind {_rope(config)['rope_type']}": _rope(config)["rope_type"]
        not in ("default", "linear", "llama3"),
        "a head_dim of its own": FAMILIES[family].qkv_bias
        and _head(config) * config["num_attention_heads"] != config["hidden_size"],
    }
    for what in filter(lacking.get, lacking):
        raise BadInput(f"it has {what}, which is not written for {family}")


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    older = {"rope_theta": config.get("rope_theta", 10_000.0), **(config.get("rope_scaling") or {})}
    return {"rope_type": older.get("type", "default"), **older, **(config.get("rope_parameters") or {})}


def _head(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(_head(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    rope = _rope(config)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])


def _tensors(folder: Path, config: dict[str, Any]) -> Iterator[tuple[str, Array]]:
    architecture = _ARCHITECTURES[config["model_type"]]
    rope = _rope(config)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    is_llama = architecture is gguf.MODEL_ARCH.LLAMA
    if rope["rope_type"] == "llama3":
        if not is_llama:
            raise BadInput(f"it has Llama 3's rope scaling, which is not written for {config['model_type']}")
        yield "rope_freqs.weight", _llama3_divisors(rope, _head(config))
    with safe_open(folder / "model.safetensors", "numpy") as file:
        for key in file.keys():  # noqa: SIM118
            name = names.get_name(key, try_suffixes=(".weight", ".bias"))
            if not name:
                raise BadInput(f"llama.cpp has no place for its tensor {key}")
            values = file.get_tensor(key).astype(np.float32, copy=False)
            # For Llama, llama.cpp rotates neighbours in a head, where transformers pairs its two halves.
            if is_llama and key.split(".")[-2] in ("q_proj", "k_proj"):
                halves = values.reshape(-1, 2, _head(config) // 2, *values.shape[1:])
                values = halves.swapaxes(1, 2).reshape(values.shape)
            yield name, values


def _llama3_divisors(rope: dict[str, Any], head: int) -> Array:
    """Long waves are slowed by the factor, short ones not at all, and those between by a blend."""
    turns = rope["original_max_position_embeddings"] / (
        2 * np.pi * rope["rope_theta"] ** (np.arange(0, head, 2) / head)
    )
    kept = np.clip(
        (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1
    )
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), np.float32)


def _kind_of(values: Array, quantization: str) -> Kind:
    """q8_0 takes rows in blocks of 32."""
    if values.ndim == 1:
        return Kind.F32
    return Kind.Q8_0 if quantization == "q8_0" and not values.shape[1] % 32 else Kind.F16
