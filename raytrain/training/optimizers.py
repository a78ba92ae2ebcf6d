"""The optimizer of a model: AdamW, with Muon beside it, whole or shared out among the workers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from raytrain.training.muon import Muon
from raytrain.training.team import Team


@dataclass(frozen=True)
class Optimizing:
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    muon_momentum: float | None = None  # None leaves all weights to AdamW
    muon_dtype: torch.dtype = torch.float32
    shard: bool = False


def named_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """By the names that an export has. A tied weight is listed once, under the name that it is tied from."""
    return dict(getattr(model, "inner", model).named_parameters())


class Optimizer:
    """Each step brings its own learning rate. With shards, only its owner updates a weight (ZeRO-1)."""

    def __init__(self, model: Any, settings: Optimizing, team: Team) -> None:
        self.trained = {name: weight for name, weight in named_weights(model).items() if weight.requires_grad}
        self._team, self._is_sharded = team, settings.shard and team.size > 1
        self._owners = _owners(self.trained, team.size) if self._is_sharded else {}
        own = [weight for name, weight in self.trained.items() if self.owns(name)]
        tables = {layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)}
        if isinstance(model, PreTrainedModel):
            tables.add(model.get_output_embeddings().weight)
        else:
            tables |= {weight for weight in own if model.config.vocab_size in weight.shape}
        self.parts: list[torch.optim.Optimizer] = []
        under_muon = [weight for weight in own if weight.ndim == 2 and weight not in tables]
        if settings.muon_momentum is not None and under_muon:
            self.parts.append(
                Muon(under_muon, settings.muon_momentum, settings.weight_decay, settings.muon_dtype)
            )
            own = [weight for weight in own if weight.ndim != 2 or weight in tables]
        groups = [
            {"params": [weight for weight in own if weight.ndim >= 2], "weight_decay": settings.weight_decay},
            {"params": [weight for weight in own if weight.ndim < 2], "weight_decay": 0.0},
        ]
        self.parts.append(
            torch.optim.AdamW(groups, lr=0.0, betas=settings.betas, eps=settings.eps, fused=True)
        )

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for part in self.parts for group in part.param_groups]

    def owns(self, name: str) -> bool:
        return self._owners.get(name, self._team.rank) == self._team.rank

    def set_rate(self, lr: float) -> None:
        for group in self.groups:
            group["lr"] = lr

    def step(self, skip: Tensor) -> None:
        for part in self.parts:
            part.found_inf = skip  # type: ignore[attr-defined]
            part.step()
        if self._is_sharded:
            self._team.spread([(self.trained[name].data, owner) for name, owner in self._owners.items()])

    def zero_grad(self) -> None:
        for weight in self.trained.values():
            weight.grad = None

    def moments(self) -> dict[str, Tensor]:
        """Every worker must call this. The leader gets them all, so a checkpoint knows nothing of shards."""
        own = {
            f"{name}/{key}": tensor
            for name, weight in self.trained.items()
            for part in self.parts
            for key, tensor in part.state.get(weight, {}).items()
        }
        return self._team.collect(own) if self._is_sharded else own

    def restore(self, name: str, key: str, tensor: Tensor) -> None:
        weight, part = self.trained[name], self.parts[0 if key == "momentum" else -1]
        part.state[weight][key] = tensor.to(weight.device, copy=True)


def _owners(weights: dict[str, nn.Parameter], workers: int) -> dict[str, int]:
    """The largest first, each to the worker that has least."""
    loads, owners = [0] * workers, {}
    for name in sorted(weights, key=lambda name: -weights[name].numel()):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += weights[name].numel()
    return owners
