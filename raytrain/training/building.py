"""From a spec to a learner."""

from typing import Any

import torch

from raytrain.spec import Spec, cost
from raytrain.spec.model import SHAPE_FIELDS
from raytrain.training.devices import TURN
from raytrain.training.learner import Learner, Stepping
from raytrain.training.models import build_model
from raytrain.training.optimizers import build_adamw
from raytrain.training.team import Team


def config_of(spec: Spec, eos_id: int | None) -> dict[str, Any]:
    fields = {field: getattr(spec.model, key) for field, key in SHAPE_FIELDS.items()}
    fields |= {"tie_word_embeddings": True, "max_position_embeddings": spec.train.seq_len}
    return fields | {"bos_token_id": eos_id, "eos_token_id": eos_id} | spec.model.config


def build_learner(spec: Spec, eos_id: int | None, device: torch.device, team: Team) -> Learner:
    train, settings = spec.train, spec.optimizer
    stepping = Stepping(
        tokens=spec.tokens_per_step,
        micro_batch=cost.micro_batch_size(spec, cost.CPU_ACTIVATION_BYTES),
        clip=settings.clip,
        bf16=train.precision == "bf16",
        fused_loss=train.fused_loss is True,
        seed=train.seed,
    )
    with TURN:
        model = build_model(spec.model.family, config_of(spec, eos_id), train.seed).to(device)
    return Learner(
        model, build_adamw(model, settings.betas, settings.eps, settings.weight_decay), stepping, team
    )
