"""The optimizer of a model: one algorithm or several side by side, whole or shared out among the workers."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from raytrain.training import compat
from raytrain.training.models.custom_code import heads_of, inner_of
from raytrain.training.process_group import ProcessGroup


@dataclass(frozen=True)
class OptimizerPart:
    build: Callable[..., torch.optim.Optimizer]  # from groups of weights, and `lr`
    takes: Literal["all", "matrices", "head"] = "all"  # the matrices are the blocks'
    reads_found_inf: bool = True


class RateScales(NamedTuple):
    matrices: float = 1.0
    embedding: float = 1.0
    head: float = 1.0

    @property
    def tied(self) -> float:
        return min(self.embedding, self.head)


@dataclass(frozen=True)
class OptimizerConfig:
    parts: Sequence[OptimizerPart]  # each takes what it can of the weights that the earlier ones left
    weight_decay: float
    shard: bool = False
    scales: RateScales = RateScales()  # noqa: RUF009  (it is immutable)


def named_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """By the names that an export has. A tied weight is listed once, under the name that it is tied from."""
    return dict(inner_of(model).named_parameters())


class ModelOptimizer:
    """Each step brings its own learning rate. With shards, only its owner updates a weight (ZeRO-1)."""

    _rates_on_device: tuple[Tensor, Tensor] | None = None  # each group's scale, and its rate

    def __init__(self, model: Any, settings: OptimizerConfig, process_group: ProcessGroup) -> None:
        self.trained = {name: weight for name, weight in named_weights(model).items() if weight.requires_grad}
        self._process_group = process_group
        self._is_sharded = settings.shard and process_group.size > 1
        self._owners = _owners(self.trained, process_group.size) if self._is_sharded else {}
        left = [weight for name, weight in self.trained.items() if self.owns(name)]
        roles = _roles(model, left)
        self.parts: list[torch.optim.Optimizer] = []
        self._ignores_found_inf: list[torch.optim.Optimizer] = []  # Only the host can skip their steps.
        self._part_of: dict[Tensor, torch.optim.Optimizer] = {}
        for part in settings.parts:
            taken = [weight for weight in left if part.takes in ("all", roles.get(weight))]
            if not taken:
                continue
            optimizer = part.build(_groups(taken, roles, settings), lr=0.0)
            self.parts.append(optimizer)
            if not part.reads_found_inf:
                self._ignores_found_inf.append(optimizer)
            self._part_of |= dict.fromkeys(taken, optimizer)
            left = [weight for weight in left if weight not in self._part_of]

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for part in self.parts for group in part.param_groups]

    def owns(self, name: str) -> bool:
        return self._owners.get(name, self._process_group.rank) == self._process_group.rank

    def keep_rates_on(self, device: torch.device) -> None:
        """A captured step reads its rates from tensors. They are views of one, which one launch sets."""
        scales = [group["lr_scale"] for group in self.groups]
        rates = torch.zeros(len(scales), device=device)
        self._rates_on_device = (torch.tensor(scales, dtype=rates.dtype, device=device), rates)
        for group, rate in zip(self.groups, rates, strict=True):
            group.update(lr=rate, capturable=device.type == "cuda")

    def set_rate(self, lr: float) -> None:
        if self._rates_on_device:
            scales, rates = self._rates_on_device
            torch.mul(scales, lr, out=rates)
            return
        for group in self.groups:
            if isinstance(group.get("lr"), Tensor):  # A spec's own optimizer may keep it so.
                group["lr"].fill_(lr * group.get("lr_scale", 1))
            else:
                group["lr"] = lr * group.get("lr_scale", 1)

    def step(self, skip: Tensor) -> None:
        for part in self.parts:
            if part not in self._ignores_found_inf:
                compat.set_found_inf(part, skip)
                part.step()
            elif not skip:
                part.step()
        if self._is_sharded:
            self._process_group.broadcast(
                [(self.trained[name].data, owner) for name, owner in self._owners.items()]
            )

    def zero_grad(self) -> None:
        for weight in self.trained.values():
            weight.grad = None

    def state_dict(self) -> dict[str, Tensor]:
        """Every worker must call this. The leader gets them all, so a checkpoint knows nothing of shards."""
        own = {
            f"{name}/{key}": tensor
            for name, weight in self.trained.items()
            for part in self.parts
            for key, tensor in part.state.get(weight, {}).items()
        }
        return self._process_group.collect(own) if self._is_sharded else own

    def restore(self, name: str, key: str, tensor: Tensor) -> None:
        weight = self.trained[name]
        part = self._part_of[weight]
        # torch's unfused optimizers count their steps on the host.
        is_on_host = key == "step" and part in self._ignores_found_inf
        part.state[weight][key] = tensor.to("cpu" if is_on_host else weight.device, copy=True)


def _roles(model: Any, weights: Sequence[Tensor]) -> dict[Tensor, str]:
    """What each weight of two dimensions is, by the names in `RateScales`. A tied head is the embedding."""
    matrices = [weight for weight in weights if weight.ndim == 2]
    embeddings = [layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)]
    tied: list[Tensor] = []
    if isinstance(model, PreTrainedModel):
        heads = [model.get_output_embeddings().weight]
    else:
        vocab = model.config.vocab_size
        heads = heads_of(model, vocab)
        if not model.config.tie_word_embeddings:
            # If own code ties the two, the recipe's rate for an embedding is far too high.
            tied = [each for each in embeddings if len(each) == vocab and _is_also_the_head(each, heads)]
        if model.has_a_factory:
            heads = [weight for weight in matrices if vocab in weight.shape]
    roles = dict.fromkeys(matrices, "matrices") | dict.fromkeys(heads, "head")
    return roles | dict.fromkeys(embeddings, "embedding") | dict.fromkeys(tied, "tied")


def _is_also_the_head(embedding: Tensor, heads: Sequence[Tensor]) -> bool:
    return not heads or any(embedding is head for head in heads)


def _groups(
    weights: Sequence[Tensor], roles: dict[Tensor, str], settings: OptimizerConfig
) -> list[dict[str, Any]]:
    """torch multiplies the weight decay by the rate, so the decay is divided by the rate's scale."""
    alike = defaultdict[tuple[float, float], list[Tensor]](list)
    for weight in weights:
        if weight.ndim < 2:  # Norms and biases take the plain rate, and do not decay.
            alike[1.0, 0.0].append(weight)
        else:
            scale = getattr(settings.scales, roles.get(weight, "matrices"))
            alike[scale, settings.weight_decay / scale].append(weight)
    return [
        {"params": each, "lr_scale": scale, "weight_decay": decay} for (scale, decay), each in alike.items()
    ]


def _owners(weights: dict[str, nn.Parameter], workers: int) -> dict[str, int]:
    """The largest first, each to the worker that has least."""
    loads = [0] * workers
    owners = {}
    for name in sorted(weights, key=lambda name: -weights[name].numel()):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += weights[name].numel()
    return owners
