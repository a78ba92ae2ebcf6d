"""The optimizer."""

import torch
from torch import nn


def build_adamw(
    model: nn.Module, betas: tuple[float, float], eps: float, weight_decay: float
) -> torch.optim.Optimizer:
    """Each step brings its own learning rate."""
    matrices = [parameter for parameter in model.parameters() if parameter.ndim >= 2]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim < 2]
    groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=0.0, betas=betas, eps=eps, fused=True)
