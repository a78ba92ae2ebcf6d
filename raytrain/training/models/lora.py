"""LoRA, through `peft`. The model keeps its class, with the chosen layers wrapped in place."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from raytrain.spec import Spec, cost


def adapt(model: Any, spec: Spec, also_trained: Sequence[Tensor] = ()) -> None:
    """`also_trained` has the weights that a patch added."""
    assert spec.model.lora
    lora = spec.model.lora
    name = str(spec.model.base)
    revision = ""
    if not name.startswith(("/", "run:", "stored:")):  # It is on the Hub.
        name, _, revision = name.partition("@")
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,  # type: ignore[arg-type]  # a scale, whole or not
        lora_dropout=lora.dropout,
        target_modules=cost.lora_targets(spec.model),
        fan_in_fan_out=spec.model.kind.transposed,
        base_model_name_or_path=name,
        revision=revision or None,
    )
    torch.default_generator.manual_seed(spec.train.seed)
    inject_adapter_in_model(config, model)
    if lora.embeddings:  # peft saves and loads them beside the adapter, under their plain names.
        model.get_input_embeddings().requires_grad_(True)
        model.get_output_embeddings().requires_grad_(True)
    for weight in also_trained:
        weight.requires_grad_(True)
    # These references stay on the host and in fp32, wherever the model goes.
    model.frozen_weights = {
        name: weight.detach() for name, weight in model.named_parameters() if not weight.requires_grad
    }


def config_json(model: Any) -> str:
    values = model.peft_config["default"].to_dict() | {"inference_mode": True}
    return json.dumps(values, indent=2, sort_keys=True, default=sorted)


def narrow_base(model: Any, dtype: torch.dtype) -> None:
    """Autocast would round the frozen matrices in every pass. Rounded once, they take far less room."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    for layer in model.modules():
        if isinstance(layer, nn.Linear | Conv1D) and layer is not head and not layer.weight.requires_grad:
            layer.weight.data = layer.weight.data.to(dtype)


def merged_weights(model: Any, trained: dict[str, Tensor]) -> dict[str, Tensor]:
    """By the plain model's names. It reads nothing that a step changes, so another thread can call it."""
    weights = {
        name.replace(".base_layer.", "."): weight.cpu()
        for name, weight in (model.frozen_weights | trained).items()
        if ".lora_" not in name
    }
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            down = trained[f"{name}.lora_A.default.weight"].cpu()
            up = trained[f"{name}.lora_B.default.weight"].cpu()
            update = up @ down
            if isinstance(layer.get_base_layer(), Conv1D):  # GPT-2 stores its matrices transposed.
                update = update.T
            weights[f"{name}.weight"] = weights[f"{name}.weight"] + update * layer.scaling["default"]
    return weights
