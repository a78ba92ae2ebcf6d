"""A learner's whole state as files. The weights are already in the form that an export needs.

The schedule, the data position and the random state are functions of the spec and the step, so
the step stands for all three.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from raytrain.training.learner import Learner
from raytrain.training.own_code import RECIPE_FILE, OwnModel

WEIGHTS, ADAPTER, OPTIMIZER = "model.safetensors", "adapter_model.safetensors", "optimizer.safetensors"
PROGRESS = "progress.json"
Tensors = dict[str, torch.Tensor]


class Best(NamedTuple):
    val_loss: float
    step: int


@dataclass(frozen=True)
class State:
    tensors: dict[str, Tensors]  # by file
    texts: dict[str, str]

    @classmethod
    def of(cls, learner: Learner, moments: Tensors, step: int, best: Best | None) -> Self:
        """The learner's own tensors, so the next step changes them."""
        model = learner.model
        progress = {
            "step": step,
            "seed": learner.stepping.seed,
            "bad_steps": int(learner.bad_steps),
            "best": best,
        }
        if learner.loss_scale:
            progress["loss_scale"] = learner.loss_scale.state.tolist()  # type: ignore[assignment]
        if isinstance(model, OwnModel):
            texts = {
                "config.json": model.config_text,
                "generation_config.json": "{}",
                RECIPE_FILE: model.recipe,
            }
        else:
            texts = {"config.json": model.config.to_json_string()}
            texts["generation_config.json"] = model.generation_config.to_json_string()
        texts[PROGRESS], trained = json.dumps(progress), _changing(learner)
        if not _is_adapted(learner):
            return cls({WEIGHTS: trained, OPTIMIZER: moments}, texts)
        from raytrain.training import adapters

        adapter = {_adapter_name(name): weight for name, weight in trained.items()}
        return cls(
            {WEIGHTS: adapters.merged_weights(model), ADAPTER: adapter, OPTIMIZER: moments},
            texts | {"adapter_config.json": adapters.config_json(model)},
        )

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensors in self.tensors.values() for tensor in tensors.values())

    def copy(self) -> Self:
        def on_host(tensors: Tensors) -> Tensors:
            return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}

        return replace(self, tensors={file: on_host(tensors) for file, tensors in self.tensors.items()})

    def write(self, folder: Path) -> None:
        for file, tensors in self.tensors.items():
            save_file(
                {name: each.contiguous() for name, each in tensors.items()}, folder / file, {"format": "pt"}
            )
        for file, text in self.texts.items():
            (folder / file).write_text(text, encoding="utf-8")


def _changing(learner: Learner) -> Tensors:
    """What training may change. In a model of the spec's own, that is its buffers too."""
    if isinstance(learner.model, OwnModel):
        inner = learner.model.inner
        return {name: each.detach() for name, each in (*inner.named_parameters(), *_kept_buffers(inner))}
    return {name: weight.detach() for name, weight in learner.optimizer.trained.items()}


def _kept_buffers(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    persistent = module.state_dict().keys()
    return ((name, buffer) for name, buffer in module.named_buffers() if name in persistent)


def _is_adapted(learner: Learner) -> bool:
    return hasattr(learner.model, "peft_config")


def _adapter_name(name: str) -> str:
    """As peft saves it."""
    return f"base_model.model.{name.replace('.default.', '.')}"


@torch.no_grad()
def load_state(learner: Learner, folder: Path) -> tuple[int, Best | None]:
    """Returns the step, and the best validation up to it."""
    is_adapted, optimizer = _is_adapted(learner), learner.optimizer
    with safe_open(folder / (ADAPTER if is_adapted else WEIGHTS), "pt") as weights:
        for name, weight in _changing(learner).items():
            weight.copy_(weights.get_tensor(_adapter_name(name) if is_adapted else name))
    with safe_open(folder / OPTIMIZER, "pt") as moments:
        for full_name in moments.keys():  # noqa: SIM118  (it is no mapping)
            name, _, key = full_name.rpartition("/")
            if optimizer.owns(name):
                optimizer.restore(name, key, moments.get_tensor(full_name))
    progress = json.loads((folder / PROGRESS).read_text())
    learner.bad_steps.fill_(progress["bad_steps"])
    if learner.loss_scale and "loss_scale" in progress:
        learner.loss_scale.state.copy_(torch.tensor(progress["loss_scale"]))
    return int(progress["step"]), progress["best"] and Best(*progress["best"])
