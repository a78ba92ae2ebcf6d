"""Loads a model that was trained with raytrain, and that its author's own code builds or patches.

An export has a copy of this file, which transformers runs with `trust_remote_code=True`. So it needs only
torch, transformers and safetensors. `factory.json` says which functions of `code.zip` make the model.
"""

import importlib
import importlib.util
import json
import sys
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import ModelOutput, cached_file  # type: ignore[attr-defined]

RECIPE_FILE = "factory.json"
CODE_FILE = "code.zip"
WEIGHTS_FILE = "model.safetensors"
MODULE = "modeling_raytrain"  # this file's name in an export
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


class OwnCodeError(ValueError):
    pass


def function_of(reference: str) -> Any:
    """`reference` is FILE.py:FUNCTION, and the file's folder is on the import path."""
    file, _, name = reference.rpartition(":")
    module = importlib.import_module(Path(file).stem)
    function = getattr(module, name, None)
    if not callable(function):
        raise OwnCodeError(
            f"{Path(file).name} has no function {name} (Python took it from {module.__file__})"
        )
    return function


def apply_step(step: Mapping[str, Any], argument: Any) -> nn.Module:
    """A factory's argument is a config. A patch's is the model, which it may change in place."""
    function = function_of(step["function"])
    # With its seed, a step draws the same values again, also those that no checkpoint holds.
    torch.default_generator.manual_seed(step["seed"])
    result = function(argument, **(step.get("options") or {}))
    if result is None and not step["is_factory"]:
        result = argument
    if not isinstance(result, nn.Module):
        code = getattr(function, "__code__", None)
        place = f"{Path(code.co_filename).name}:{code.co_firstlineno}: " if code else ""
        raise OwnCodeError(f"{place}{step['function']} gave {type(result).__name__}, not a torch module")
    return result


def rebuild(
    family: str, config: Mapping[str, Any], steps: Sequence[Mapping[str, Any]], attention: str = "sdpa"
) -> nn.Module:
    """With untrained weights."""
    model: Any = AutoConfig.for_model(family, **config)
    with torch.random.fork_rng(devices=[]):
        if not steps[0]["is_factory"]:
            model = AutoModelForCausalLM.from_config(
                model, dtype=torch.float32, attn_implementation=attention
            )
        for step in steps:
            model = apply_step(step, model)
    built: nn.Module = model
    return built


def load_weights(model: nn.Module, saved: Mapping[str, Tensor]) -> None:
    """A tied weight is saved under one of its names."""
    tensors = model.state_dict(keep_vars=True)
    loaded = {id(tensor) for name, tensor in tensors.items() if name in saved}
    missing = [name for name, each in tensors.items() if isinstance(each, Tensor) and id(each) not in loaded]
    surplus = [name for name in saved if name not in tensors]
    if missing or surplus:
        fault = f"has no saved {missing[0]}" if missing else f"has no place for {surplus[0]}"
        raise OwnCodeError(f"the model that the code builds now {fault}")
    model.load_state_dict(saved, strict=False)


def import_from(code_file: Path) -> None:
    """Makes its modules the ones that are imported, also after another model had modules of those names."""
    with zipfile.ZipFile(code_file) as archive:
        names = {name.partition("/")[0].removesuffix(".py") for name in archive.namelist()}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in names and ".zip/" in (getattr(module, "__file__", None) or ""):
            del sys.modules[name]
    sys.path.insert(0, str(code_file))
    importlib.invalidate_caches()


def _stand_in_for_raytrain() -> None:
    """The code may log metrics through raytrain, which has no use for them here."""
    if "raytrain" not in sys.modules and importlib.util.find_spec("raytrain") is None:
        stand_in = ModuleType("raytrain")
        vars(stand_in)["log_metric"] = lambda name, value: None
        sys.modules["raytrain"] = stand_in


class OwnCodeConfig(PreTrainedConfig):
    model_type = "raytrain_own_code"


@dataclass
class OwnCodeOutput(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None


class OwnCodeForCausalLM(PreTrainedModel, GenerationMixin):
    """It generates without a KV cache, since the code may mix positions in ways that a cache would miss."""

    config_class = OwnCodeConfig

    def __init__(self, config: OwnCodeConfig, inner: nn.Module) -> None:
        super().__init__(config)
        self.inner = inner

    @classmethod
    def from_pretrained(cls, name: Any, *_: Any, config: Any = None, **options: Any) -> Any:  # type: ignore[override]
        hub = {key: options[key] for key in _HUB_OPTIONS if key in options}

        def path_of(file: str) -> Path:
            return Path(str(cached_file(name, file, **hub)))

        recipe = json.loads(path_of(RECIPE_FILE).read_bytes())
        _stand_in_for_raytrain()
        import_from(path_of(CODE_FILE))
        inner = rebuild(recipe["family"], recipe["config"], recipe["steps"])
        load_weights(inner, load_file(path_of(WEIGHTS_FILE)))
        model: Any = cls(config or OwnCodeConfig.from_pretrained(name, **hub), inner)
        model.generation_config = GenerationConfig.from_pretrained(name, **hub)
        model.generation_config.use_cache = False
        dtype = options.get("dtype") or options.get("torch_dtype") or "auto"
        if dtype != "auto":
            model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
        return model.to(_device_of(options.get("device_map"))).eval()

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any
    ) -> dict[str, Any]:
        return {"input_ids": input_ids, "attention_mask": attention_mask}

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **_: Any
    ) -> Any:
        starts = [0] if attention_mask is None else attention_mask.int().argmax(1).tolist()
        if any(starts):  # The model knows no padding on the left, so each row goes alone and without it.
            rows = [self._logits(ids[None, start:]) for ids, start in zip(input_ids, starts, strict=True)]
            padded = [
                nn.functional.pad(row, (0, 0, start, 0)) for row, start in zip(rows, starts, strict=True)
            ]
            logits: Any = torch.cat(padded)
        else:
            logits = self._logits(input_ids)
        loss: Any = None
        if labels is not None:
            loss = nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        return OwnCodeOutput(loss=loss, logits=logits)

    def _logits(self, ids: Tensor) -> Tensor:
        output = self.inner(ids)
        logits: Tensor = (
            output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)
        )
        return logits


def _device_of(device_map: Any) -> Any:
    """The whole model goes to one device."""
    if isinstance(device_map, Mapping):
        return next(iter(device_map.values()))
    if device_map == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    return "cpu" if device_map is None else device_map
