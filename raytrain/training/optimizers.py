"""The optimizer and its learning rate."""

import math

import torch
from torch import nn

from raytrain.spec import Spec


def build_optimizer(spec: Spec, model: nn.Module) -> torch.optim.Optimizer:
    settings = spec.optimizer
    matrices = [parameter for parameter in model.parameters() if parameter.ndim >= 2]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim < 2]
    groups = [
        {"params": matrices, "weight_decay": settings.weight_decay},
        {"params": vectors, "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=settings.lr, betas=settings.betas, eps=settings.eps, fused=True)


def learning_rate(spec: Spec, step: int) -> float:
    """A function of the steps done before this one, as in Trainer, GPT-NeoX and nanotron."""
    done, warmup = step - 1, spec.schedule.warmup
    peak, floor = spec.optimizer.lr, spec.schedule.min_lr
    if done < warmup:
        return peak * done / warmup
    progress = (done - warmup) / (spec.train.steps - warmup)
    return floor + (peak - floor) * (1 + math.cos(math.pi * progress)) / 2
