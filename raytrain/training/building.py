"""From a spec to a learner."""

from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from raytrain.errors import BadInput
from raytrain.spec import Spec, cost
from raytrain.spec.configs import config_of
from raytrain.training.devices import TURN
from raytrain.training.learner import Learner, Stepping
from raytrain.training.loss_scaling import Scaling
from raytrain.training.losses import PlainLoss
from raytrain.training.models import build_model, load_model
from raytrain.training.optimizers import Optimizer, Optimizing
from raytrain.training.own_code import OwnLoss, OwnModel, call_factory
from raytrain.training.own_optimizer import OwnOptimizer
from raytrain.training.team import Team

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def build_learner(
    spec: Spec,
    eos_id: int | None,
    device: torch.device,
    team: Team,
    weights: Path | None = None,
    packed: bool = False,
) -> Learner:
    train, settings = spec.train, spec.optimizer
    with TURN:
        model = _model(spec, eos_id, weights).to(device)
    stepping = Stepping(
        tokens=spec.tokens_per_step,
        micro_batch=cost.micro_batch_size(spec, cost.CPU_ACTIVATION_BYTES),
        clip=settings.clip,
        dtype=_DTYPES.get(train.precision, torch.float32),
        fused_loss=train.fused_loss is True,
        seed=train.seed,
        packed=packed,
        masked_id=_end_token(model, eos_id) if train.mask_end_tokens else None,
        scaling=Scaling(**dict(train.loss_scale)) if train.loss_scale and train.precision == "fp16" else None,
    )
    optimizing = Optimizing(
        *(settings.betas, settings.eps, settings.weight_decay),
        muon_momentum=settings.momentum if settings.name == "muon" else None,
        muon_dtype=torch.bfloat16 if train.precision == "bf16" else torch.float32,
        shard=settings.shard,
    )
    if settings.factory:
        built = call_factory(settings.factory, settings.options, getattr(model, "inner", model))
        optimizer: Optimizer = OwnOptimizer(model, built)
    else:
        optimizer = Optimizer(model, optimizing, team)
    criterion = spec.loss and spec.loss.factory and call_factory(spec.loss.factory, spec.loss.options)
    loss = OwnLoss(PlainLoss(model, packed), packed, criterion) if criterion else None
    return Learner(model, optimizer, stepping, team, loss)


def _model(spec: Spec, eos_id: int | None, weights: Path | None) -> Any:
    wanted, config = spec.model, config_of(spec, eos_id)
    if wanted.factory:
        torch.default_generator.manual_seed(spec.train.seed)
        return OwnModel(wanted.family, config, wanted.factory, wanted.options)
    if weights:
        model = load_model(wanted.family, config, weights)
    else:
        output_std = None if wanted.output_init is None else wanted.deviation(wanted.output_init)
        model = build_model(wanted.family, config, spec.train.seed, output_std)
    if wanted.lora:
        from raytrain.training.adapters import adapt  # peft takes seconds to import

        adapt(model, spec)
    if spec.train.activation_checkpointing:
        # transformers renamed it within the versions that are supported.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    return model


def _end_token(model: PreTrainedModel, eos_id: int | None) -> int:
    if not isinstance(found := model.config.eos_token_id if eos_id is None else eos_id, int):
        raise BadInput("train.mask_end_tokens needs a tokenizer, or model.config.eos_token_id")
    return found
