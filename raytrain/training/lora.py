"""LoRA, through `peft`. The model keeps its class, with the chosen layers wrapped in place."""

import json
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from raytrain.spec import Spec, cost


def adapt(model: PreTrainedModel, spec: Spec) -> None:
    assert spec.model.lora
    lora, base = spec.model.lora, str(spec.model.base)
    name, _, revision = (base, "", "") if base.startswith(("/", "run:", "stored:")) else base.partition("@")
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
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if lora.embeddings else ():
        layer.requires_grad_(True)  # peft saves and loads them beside the adapter, under their plain names


def config_json(model: Any) -> str:
    values = model.peft_config["default"].to_dict() | {"inference_mode": True}
    return json.dumps(values, indent=2, sort_keys=True, default=sorted)


@torch.no_grad()
def merged_weights(model: nn.Module) -> dict[str, Tensor]:
    """By the plain model's names. The model is left as it is, so that training goes on to the same bits."""
    weights = {
        name.replace(".base_layer.", "."): weight.detach()
        for name, weight in model.named_parameters()
        if ".lora_" not in name
    }
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            update = layer.get_delta_weight("default")  # type: ignore[attr-defined]
            weights[f"{name}.weight"] = (weights[f"{name}.weight"] + update).contiguous().cpu()
    return weights
