"""Models, optimizers and losses that a spec's own factories build. Their folder is on the import path."""

import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedModel

from raytrain.errors import BadInput
from raytrain.training.losses import IGNORED, inputs_of, targets_of

RECIPE_FILE = "factory.json"


def call_factory(reference: str, options: dict[str, Any] | None, *arguments: Any) -> Any:
    file, _, name = reference.rpartition(":")
    module = importlib.import_module(Path(file).stem)
    if not callable(factory := getattr(module, name, None)):
        raise BadInput(f"{Path(file).name} has no function {name} (Python took it from {module.__file__})")
    return factory(*arguments, **(options or {}))


class CustomModel(nn.Module):
    """Any module that takes ids and gives logits, with as much of a transformers model as the loop needs."""

    is_gradient_checkpointing = False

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

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def config_text(self) -> str:
        """Without a `model_type`, transformers refuses the export rather than load it as another model."""
        if isinstance(self.inner, PreTrainedModel):
            return self.inner.config.to_json_string()
        return json.dumps({"built_by": RECIPE_FILE})

    def forward(self, input_ids: Tensor, use_cache: bool = False, **packing: Tensor) -> Any:
        logits = getattr(output := self.inner(input_ids, **packing), "logits", output)
        if not isinstance(logits, Tensor) or logits.shape != (*input_ids.shape, self.config.vocab_size):
            found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise BadInput(
                f"the model gave {found}, not logits of {(*input_ids.shape, self.config.vocab_size)}"
            )
        return SimpleNamespace(logits=logits)


def load_custom_model(folder: Path) -> CustomModel:
    """From an export. This runs its code."""
    sys.path.insert(0, str(folder / "code.zip"))
    model = CustomModel(**json.loads((folder / RECIPE_FILE).read_bytes()))
    # Not strict, since a tied weight is there once.
    model.inner.load_state_dict(load_file(folder / "model.safetensors"), strict=False)
    return model.eval()


class CustomLoss(nn.Module):
    """In training only: validation stays the cross-entropy, so that runs can be compared."""

    def __init__(self, plain: nn.Module, packed: bool, criterion: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.plain, self.packed, self._criterion = plain, packed, criterion

    def forward(self, rows: Tensor) -> Tensor:
        plain: Any = self.plain
        if not self.training:
            return torch.as_tensor(plain(rows))
        targets = targets_of(rows)
        logits = plain.model(**inputs_of(rows, self.packed)).logits.flatten(0, 1)[targets != IGNORED].float()
        losses = self._criterion(logits, targets[targets != IGNORED])
        if losses.shape != logits.shape[:1]:
            raise BadInput(
                f"the loss has the shape {tuple(losses.shape)}, and needs one value for each token"
            )
        return losses.sum()
