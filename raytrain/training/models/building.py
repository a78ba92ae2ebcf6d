"""Models come from `transformers`, so that an export needs no code of ours."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.utils import logging

from raytrain.errors import BadInput
from raytrain.spec.configs import config_of, spec_of_a_model
from raytrain.spec.families import FAMILIES
from raytrain.spec.rope import in_older_spelling
from raytrain.training.fast.attention import CAUSAL

OUTPUT_PROJECTIONS = ("o_proj", "down_proj", "dense", "dense_4h_to_h", "c_proj")
# transformers would otherwise load pickles, and fetch kernels from the Hub that no proof has tried.
WEIGHTS_ONLY: dict[str, Any] = {"use_safetensors": True, "trust_remote_code": False, "use_kernels": False}
_BLOCK_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")  # in a weight's name
_AS_TRAINED: dict[str, Any] = {"dtype": torch.float32, "attn_implementation": CAUSAL}


def build_model(
    family: str,
    config: dict[str, Any],
    seed: int,
    output_std: float | None = None,
    embedding_std: float | None = None,
    head_std: float | None = None,
    embedding_offset: float | None = None,
) -> PreTrainedModel:
    """On the CPU, so that a seed gives the same first weights on every device."""
    torch.default_generator.manual_seed(seed)
    with _blaming_the_spec("build this model"):
        model: PreTrainedModel = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(family, **config), **_AS_TRAINED
        )
    if output_std is not None:
        for name, layer in model.named_modules():
            if name.rpartition(".")[2] in OUTPUT_PROJECTIONS:
                torch.nn.init.normal_(layer.get_parameter("weight"), std=output_std)
    if embedding_std is not None:
        torch.nn.init.normal_(model.get_input_embeddings().get_parameter("weight"), std=embedding_std)
    if head_std is not None:
        torch.nn.init.normal_(model.get_output_embeddings().get_parameter("weight"), std=head_std)
    if embedding_offset:
        embedding = model.get_input_embeddings().get_parameter("weight").data
        embedding += embedding_offset * torch.randn(embedding.shape[1]).sign()
    model.config.architectures = [type(model).__name__]
    return model


def load_model(
    family: str, config: dict[str, Any], folder: Path, keep_layers: Sequence[int] | None = None
) -> PreTrainedModel:
    """The config is the spec's, not the folder's."""
    logging.disable_progress_bar()
    saved = json.loads((folder / "config.json").read_bytes())
    rows = saved["vocab_size"]
    if keep_layers and saved[FAMILIES[family].shape["layers"]] > len(keep_layers):
        return _load_some_layers(family, config, folder, keep_layers)
    with _blaming_the_spec("load the weights of model.from"):
        answer: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            config=AutoConfig.for_model(family, **config | {"vocab_size": rows}),
            **WEIGHTS_ONLY,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **_AS_TRAINED,
        )
    model, loading_info = answer
    mismatched = [each[0] for each in loading_info["mismatched_keys"]]
    unloaded = sorted([*loading_info["missing_keys"], *mismatched])
    if unloaded:
        raise BadInput(
            f"model.from has no fitting weights for {len(unloaded)} tensors, such as {unloaded[0]}"
        )
    if config["vocab_size"] > rows:
        _grow_embeddings(model, rows, config["vocab_size"])
    # The weights are copied off the file's pages, whose alignment could change the order of a sum.
    for weight in model.parameters():
        weight.data = weight.data.clone()
    model.config.architectures = [type(model).__name__]
    model.config.name_or_path = ""
    loaded: PreTrainedModel = model
    return loaded


def load_unchanged(folder: Path) -> PreTrainedModel:
    """With the folder's own config, of which only the family's known fields are read."""
    spec = spec_of_a_model(json.loads((folder / "config.json").read_bytes()))
    return load_model(spec.model.family, config_of(spec, eos_id=None), folder)


def _load_some_layers(
    family: str, config: dict[str, Any], folder: Path, kept: Sequence[int]
) -> PreTrainedModel:
    whole = load_unchanged(folder)
    if config["vocab_size"] > whole.config.vocab_size:
        _grow_embeddings(whole, whole.config.vocab_size, config["vocab_size"])
    weights = whole.state_dict()
    model = build_model(family, config, seed=0)
    model.generation_config = whole.generation_config

    def name_in_the_whole(name: str) -> str:
        return _BLOCK_NUMBER.sub(lambda number: str(kept[int(number[0])]), name, count=1)

    model.load_state_dict({name: weights[name_in_the_whole(name)] for name in model.state_dict()})
    return model


@torch.no_grad()
def _grow_embeddings(model: Any, rows: int, wanted: int) -> None:
    """A new token starts as the mean of the others, so it is neither likely nor strange to the model."""
    model.resize_token_embeddings(wanted, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight[rows:] = layer.weight[:rows].mean(0)


def name_stop_tokens(model: Any, ids: Sequence[int]) -> None:
    """In both configs, beside those that the model had, so that every program stops where it learnt to."""
    in_config = as_ids(model.config.eos_token_id)
    in_generation_config = as_ids(model.generation_config.eos_token_id)
    wanted = list(dict.fromkeys([*in_config, *in_generation_config, *ids]))
    for config, known in ((model.config, in_config), (model.generation_config, in_generation_config)):
        if not set(ids) <= set(known):
            config.eos_token_id = wanted if len(wanted) > 1 else wanted[0]


def as_ids(eos_token_id: int | list[int] | None) -> list[int]:
    return [eos_token_id] if isinstance(eos_token_id, int) else list(eos_token_id or [])


def config_text(config: PreTrainedConfig) -> str:
    values = json.loads(config.to_json_string())
    values |= in_older_spelling(values.get("rope_parameters") or {})
    return json.dumps(values, indent=2, sort_keys=True) + "\n"


@contextmanager
def _blaming_the_spec(action: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, OSError):
        raise
    except Exception as error:  # transformers reports a bad setting with any type of error.
        raise BadInput(f"transformers cannot {action}: {type(error).__name__}: {error}") from error
