"""A learner's whole state as files.

The weights are already in the form that an export needs.
The schedule, the data position and the random state are functions of the spec and the step, so
the step stands for all three. A timed run's schedule also needs its clock.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from raytrain.training.devices import Marker
from raytrain.training.models.building import config_text
from raytrain.training.models.custom_code import CustomModel, inner_of
from raytrain.training.step import Learner

WEIGHTS = "model.safetensors"
ADAPTER = "adapter_model.safetensors"
OPTIMIZER = "optimizer.safetensors"
PROGRESS = "progress.json"
Tensors = dict[str, torch.Tensor]


class BestCheckpoint(NamedTuple):
    val_loss: float
    step: int


@dataclass(frozen=True)
class TrainingState:
    step: int
    seed: int
    best: BestCheckpoint | None
    counters: Tensors  # They go into the progress file.
    tensors: dict[str, Tensors]  # by file
    texts: dict[str, str]
    more_progress: dict[str, Any]  # such as a timed run's clock
    lora_model: Any = None  # Its adapter is merged into the weights as the files are written.
    copied: Marker | None = None  # The device has made the copy once it is past this.

    @classmethod
    def of(
        cls,
        learner: Learner,
        optimizer_state: Tensors,
        step: int,
        best: BestCheckpoint | None,
        more_progress: dict[str, Any] | None = None,
    ) -> Self:
        """It holds the learner's own tensors, so the next step changes them."""
        model = learner.model
        counters = {"bad_steps": learner.bad_steps}
        if learner.loss_scale:
            counters["loss_scale"] = learner.loss_scale.state
        texts = {"generation_config.json": model.generation_config.to_json_string()}
        if isinstance(model, CustomModel):
            texts |= model.texts
        else:
            texts["config.json"] = config_text(model.config)
        lora_model = inner_of(model) if _has_lora(learner) else None
        if lora_model:
            from raytrain.training.models import lora

            texts["adapter_config.json"] = lora.config_json(lora_model)
        tensors = {ADAPTER if lora_model else WEIGHTS: _trained_tensors(learner), OPTIMIZER: optimizer_state}
        return cls(step, learner.config.seed, best, counters, tensors, texts, more_progress or {}, lora_model)

    @cached_property
    def size(self) -> int:
        files = list(self.tensors.values())
        if self.lora_model:
            files.append(self.lora_model.frozen_weights)
        return sum(tensor.nbytes for tensors in files for tensor in tensors.values())

    @property
    def is_a_copy(self) -> bool:
        return self.copied is not None

    def copy(self, device: torch.device, *, waits: bool) -> Self:
        """On the host. Unless it `waits`, the copy only joins the device's queue, ahead of the next step."""

        def on_host(tensors: Tensors) -> Tensors:
            return {name: each.to("cpu", non_blocking=not waits, copy=True) for name, each in tensors.items()}

        counters = on_host(self.counters)
        tensors = {file: on_host(tensors) for file, tensors in self.tensors.items()}
        return replace(self, counters=counters, tensors=tensors, copied=Marker(device))

    def write(self, folder: Path) -> None:
        if self.copied:
            self.copied.wait()
        files = dict(self.tensors)
        if self.lora_model:
            from raytrain.training.models import lora

            files[WEIGHTS] = lora.merged_weights(self.lora_model, files[ADAPTER])
            files[ADAPTER] = {_adapter_name(name): weight for name, weight in files[ADAPTER].items()}
        for file, tensors in files.items():
            contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
            save_file(contiguous, folder / file, metadata={"format": "pt"})
        for file, text in (self.texts | {PROGRESS: self._progress()}).items():
            (folder / file).write_text(text, encoding="utf-8")

    def _progress(self) -> str:
        progress: dict[str, Any] = {
            "step": self.step,
            "seed": self.seed,
            "bad_steps": int(self.counters["bad_steps"]),
            "best": self.best,
        }
        if "loss_scale" in self.counters:
            progress["loss_scale"] = self.counters["loss_scale"].tolist()
        return json.dumps(progress | self.more_progress)


def _trained_tensors(learner: Learner) -> Tensors:
    """What training may change. In a model of the spec's own, that is its buffers too."""
    if isinstance(learner.model, CustomModel):
        inner = learner.model.inner
        weights = learner.optimizer.trained.items() if _has_lora(learner) else inner.named_parameters()
        return {name: each.detach() for name, each in (*weights, *_kept_buffers(inner))}
    return {name: weight.detach() for name, weight in learner.optimizer.trained.items()}


def _kept_buffers(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    persistent = module.state_dict().keys()
    return ((name, buffer) for name, buffer in module.named_buffers() if name in persistent)


def _has_lora(learner: Learner) -> bool:
    return hasattr(inner_of(learner.model), "frozen_weights")


def _adapter_name(name: str) -> str:
    """As peft saves it."""
    return f"base_model.model.{name.replace('.default.', '.')}"


@torch.no_grad()
def load_state(learner: Learner, folder: Path) -> tuple[int, BestCheckpoint | None]:
    """Returns the step, and the best validation up to it."""
    has_lora = _has_lora(learner)
    with safe_open(folder / (ADAPTER if has_lora else WEIGHTS), "pt") as weights:
        for name, weight in _trained_tensors(learner).items():
            weight.copy_(weights.get_tensor(_adapter_name(name) if has_lora else name))
    with safe_open(folder / OPTIMIZER, "pt") as optimizer_state:
        for full_name in optimizer_state.keys():  # noqa: SIM118  (it is no mapping)
            name, _, key = full_name.rpartition("/")
            if learner.optimizer.owns(name):
                learner.optimizer.restore(name, key, optimizer_state.get_tensor(full_name))
    progress = json.loads((folder / PROGRESS).read_text())
    learner.bad_steps.fill_(progress["bad_steps"])
    if learner.loss_scale and "loss_scale" in progress:
        learner.loss_scale.state.copy_(torch.tensor(progress["loss_scale"]))
    best = BestCheckpoint(*progress["best"]) if progress["best"] else None
    return int(progress["step"]), best


def saved_clock(folder: Path) -> dict[str, Any] | None:
    """None unless a timed run wrote the checkpoint."""
    clock: dict[str, Any] | None = json.loads((folder / PROGRESS).read_text()).get("clock")
    return clock
