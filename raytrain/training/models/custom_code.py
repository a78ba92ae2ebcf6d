"""A spec's own factories, and the models that they build. Their folder is on the import path."""

import importlib
import json
import sys
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoConfig, GenerationConfig, PreTrainedModel

from raytrain.custom_metrics import NAME, log_metric
from raytrain.errors import BadInput
from raytrain.metrics import METRICS
from raytrain.training.models.building import config_text
from raytrain.training.models.stock import is_stock
from raytrain.training.models.unpacking import buckets_of, takes_packed_rows

RECIPE_FILE = "factory.json"


def call_factory(reference: str, options: dict[str, Any] | None, *arguments: Any) -> Any:
    file, _, name = reference.rpartition(":")
    module = importlib.import_module(Path(file).stem)
    factory = getattr(module, name, None)
    if not callable(factory):
        raise BadInput(f"{Path(file).name} has no function {name} (Python took it from {module.__file__})")
    return factory(*arguments, **(options or {}))


class CustomModel(nn.Module):
    """Any module that takes ids and gives logits, with as much of a transformers model as the loop needs."""

    def __init__(
        self, family: str, config: dict[str, Any], factory: str, options: dict[str, Any] | None
    ) -> None:
        super().__init__()
        self.recipe = json.dumps(
            {"family": family, "config": config, "factory": factory, "options": options}, indent=2
        )
        self.config = AutoConfig.for_model(family, **config)
        self.inner = call_factory(factory, options, AutoConfig.for_model(family, **config))
        if not isinstance(self.inner, nn.Module):
            raise BadInput(f"{factory} gave {type(self.inner).__name__}, not a torch module")
        self.generation_config = GenerationConfig(eos_token_id=self.config.eos_token_id)
        self._is_stock = is_stock(self.inner)
        self.takes_packed_rows = takes_packed_rows(self.inner)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def config_text(self) -> str:
        """Without a `model_type`, transformers refuses the export rather than load it as another model."""
        if self._is_stock and isinstance(self.inner, PreTrainedModel):
            config = deepcopy(self.inner.config)
            config.eos_token_id = self.generation_config.eos_token_id
            return config_text(config)
        return json.dumps({"built_by": RECIPE_FILE})

    def forward(self, input_ids: Tensor, use_cache: bool = False, **packing: Tensor) -> Any:
        if packing and not self.takes_packed_rows:
            return self._forward_unpacked(input_ids, packing["position_ids"])
        return self._forward(input_ids, **packing)

    def _forward_unpacked(self, input_ids: Tensor, position_ids: Tensor) -> Any:
        parts = []
        places = []
        aux_losses = []
        for bucket in buckets_of(input_ids, position_ids):
            output = self._forward(bucket.ids)
            parts.append(output.logits[bucket.is_token])
            places.append(bucket.places)
            if output.aux_loss is not None:
                aux_losses.append(output.aux_loss * len(bucket.places) / input_ids.numel())
        logits = torch.cat(parts)[torch.cat(places).argsort()].unflatten(0, input_ids.shape)
        return SimpleNamespace(logits=logits, aux_loss=sum(aux_losses) if aux_losses else None)

    def _forward(self, input_ids: Tensor, **packing: Tensor) -> Any:
        outputs = _named(self.inner(input_ids, **packing))
        _check_logits(outputs, (*input_ids.shape, self.config.vocab_size))
        aux_loss = outputs.get("aux_loss")
        if aux_loss is not None:
            if not _is_number(aux_loss):
                raise BadInput("the model's aux_loss must be one number, such as a mean over the tokens")
            # transformers' mixtures of experts return their balancing loss without its coefficient.
            aux_loss = getattr(getattr(self.inner, "config", None), "router_aux_loss_coef", 1) * aux_loss
        if self.training:
            for name, value in outputs.items():
                if _is_number(value) and name not in METRICS and NAME.fullmatch(name):
                    log_metric(name, value)
        return SimpleNamespace(logits=outputs["logits"], aux_loss=aux_loss)


def _check_logits(outputs: Mapping[str, Any], shape: tuple[int, ...]) -> None:
    if "logits" not in outputs:
        found = f"only {', '.join(outputs) or 'nothing'}"
    elif not isinstance(outputs["logits"], Tensor):
        found = type(outputs["logits"]).__name__
    elif outputs["logits"].shape != shape:
        found = str(tuple(outputs["logits"].shape))
    else:
        return
    raise BadInput(f"the model gave {found}, not logits of {shape}")


def _named(output: Any) -> Mapping[str, Any]:
    if isinstance(output, Mapping):
        return output
    if hasattr(output, "_asdict"):
        return dict(output._asdict())
    if hasattr(output, "logits"):
        return {**vars(output), "logits": output.logits}
    return {"logits": output}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


def load_custom_model(folder: Path) -> CustomModel:
    """From an export. This runs its code."""
    sys.path.insert(0, str(folder / "code.zip"))
    model = CustomModel(**json.loads((folder / RECIPE_FILE).read_bytes()))
    # Not strict, since a tied weight is there once.
    model.inner.load_state_dict(load_file(folder / "model.safetensors"), strict=False)
    model.generation_config = GenerationConfig.from_pretrained(folder)
    return model.eval()
