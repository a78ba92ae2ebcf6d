"""From a spec to a learner."""

import pkgutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from raytrain.errors import BadInput
from raytrain.spec import Spec, cost
from raytrain.spec.configs import config_of
from raytrain.spec.sections.optimizer import SCALES
from raytrain.training import compat
from raytrain.training.devices import LAUNCH_LOCK, tf32
from raytrain.training.models.building import build_model, load_model, name_stop_tokens
from raytrain.training.models.custom_code import CustomLoss, CustomModel, call_factory
from raytrain.training.optim.custom import CustomOptimizer
from raytrain.training.optim.loss_scaling import LossScaleConfig
from raytrain.training.optim.optimizer import ModelOptimizer, OptimizerConfig, OptimizerPart, RateScales
from raytrain.training.process_group import ProcessGroup
from raytrain.training.step import Learner, StepConfig

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
NARROW_BASE_ON = ("cuda",)  # the host keeps the fp32 weights in any case


def build_learner(
    spec: Spec,
    eos_id: int | None,
    device: torch.device,
    process_group: ProcessGroup,
    weights: Path | None = None,
    packed: bool = False,
    stop_ids: Sequence[int] = (),
) -> Learner:
    train, settings = spec.train, spec.optimizer
    with LAUNCH_LOCK:
        model = _model(spec, eos_id, weights)
        if spec.model.lora and train.precision in _DTYPES and device.type in NARROW_BASE_ON:
            from raytrain.training.models.lora import narrow_base

            narrow_base(model, _DTYPES[train.precision])
        model.to(device)
    has_tf32 = (
        device.type == "cuda" and train.precision == "fp32" and not (train.deterministic or spec.factories)
    )
    for rotary in compat.rotary_embeddings(model) if has_tf32 else ():
        rotary.forward = tf32(False)(rotary.forward)  # its angles need all their digits
    masked_id = _end_token(model, eos_id) if train.mask_end_tokens else None
    name_stop_tokens(model, [*([] if eos_id is None else [eos_id]), *stop_ids])
    step_config = StepConfig(
        tokens=spec.tokens_per_step,
        micro_batch=cost.micro_batch_size(spec, cost.CPU_ACTIVATION_BYTES),
        clip=settings.clip,
        dtype=_DTYPES.get(train.precision, torch.float32),
        fused_loss=train.fused_loss is True,
        seed=train.seed,
        packed=packed,
        masked_id=masked_id,
        scaling=LossScaleConfig(**dict(train.loss_scale))
        if train.loss_scale and train.precision == "fp16"
        else None,
        sparse_attention=train.sparse_attention is True,
        tf32=has_tf32,
    )
    if settings.factory:
        built = call_factory(settings.factory, settings.options, getattr(model, "inner", model))
        optimizer: ModelOptimizer = CustomOptimizer(model, built)
    else:
        optimizer = ModelOptimizer(model, _optimizer_config(spec), process_group)
    criterion = spec.loss and spec.loss.factory and call_factory(spec.loss.factory, spec.loss.options)
    is_own = criterion or spec.model.factory
    loss = CustomLoss(model, packed, criterion or None) if is_own else None
    return Learner(model, optimizer, step_config, process_group, loss)


def _optimizer_config(spec: Spec) -> OptimizerConfig:
    settings = spec.optimizer
    parts = [
        OptimizerPart(
            partial(pkgutil.resolve_name(each.target), **each.arguments(settings, spec.train.precision)),
            each.takes,
            each.reads_found_inf,
        )
        for each in settings.algorithms
    ]
    scales = RateScales(*(getattr(settings, key) or 1.0 for key in SCALES))
    return OptimizerConfig(parts, settings.weight_decay, settings.shard, scales)


def _model(spec: Spec, eos_id: int | None, weights: Path | None) -> Any:
    wanted, config = spec.model, config_of(spec, eos_id)
    if wanted.factory:
        torch.default_generator.manual_seed(spec.train.seed)
        return CustomModel(wanted.family, config, wanted.factory, wanted.options)
    if weights:
        model = load_model(wanted.family, config, weights)
    else:
        output_std = None if wanted.output_init is None else wanted.deviation(wanted.output_init)
        tables = wanted.embedding_init, wanted.head_init, wanted.embedding_offset
        model = build_model(wanted.family, config, spec.train.seed, output_std, *tables)
    compat.skip_host_checks(model, spec.train.seq_len)
    if wanted.lora:
        from raytrain.training.models.lora import adapt  # peft takes seconds to import

        adapt(model, spec)
    if spec.train.activation_checkpointing:
        compat.enable_activation_checkpointing(model)
    return model


def _end_token(model: PreTrainedModel, eos_id: int | None) -> int:
    if not isinstance(found := model.config.eos_token_id if eos_id is None else eos_id, int):
        raise BadInput("train.mask_end_tokens needs a tokenizer, or model.config.eos_token_id")
    return found
