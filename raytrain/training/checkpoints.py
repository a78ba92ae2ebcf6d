"""A learner's whole state as files, written while training goes on.

The weights are already in the form that an export needs.
The schedule, the data position and the random state are functions of the spec and the step, so
the step stands for all three.
"""

import json
import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from raytrain.training.interfaces import CheckpointStorage
from raytrain.training.models.building import config_text
from raytrain.training.models.custom_code import RECIPE_FILE, CustomModel
from raytrain.training.process_group import ProcessGroup
from raytrain.training.step import Learner
from raytrain.utils.memory import host_memory

WEIGHTS = "model.safetensors"
ADAPTER = "adapter_model.safetensors"
OPTIMIZER = "optimizer.safetensors"
PROGRESS = "progress.json"
MAX_SHARE_OF_FREE_MEMORY = 0.25  # that a checkpoint's copy may take, so that training can go on meanwhile
Tensors = dict[str, torch.Tensor]


class BestCheckpoint(NamedTuple):
    val_loss: float
    step: int


@dataclass(frozen=True)
class TrainingState:
    tensors: dict[str, Tensors]  # by file
    texts: dict[str, str]
    lora_model: Any = None  # Its adapter is merged into the weights as the files are written.

    @classmethod
    def of(cls, learner: Learner, optimizer_state: Tensors, step: int, best: BestCheckpoint | None) -> Self:
        """It holds the learner's own tensors, so the next step changes them."""
        model = learner.model
        progress: dict[str, Any] = {
            "step": step,
            "seed": learner.config.seed,
            "bad_steps": int(learner.bad_steps),
            "best": best,
        }
        if learner.loss_scale:
            progress["loss_scale"] = learner.loss_scale.state.tolist()
        texts = {"generation_config.json": model.generation_config.to_json_string()}
        if isinstance(model, CustomModel):
            texts |= {"config.json": model.config_text, RECIPE_FILE: model.recipe}
        else:
            texts["config.json"] = config_text(model.config)
        texts[PROGRESS] = json.dumps(progress)
        trained = _trained_tensors(learner)
        if not _has_lora(learner):
            return cls({WEIGHTS: trained, OPTIMIZER: optimizer_state}, texts)
        from raytrain.training.models import lora

        texts["adapter_config.json"] = lora.config_json(model)
        return cls({ADAPTER: trained, OPTIMIZER: optimizer_state}, texts, lora_model=model)

    @property
    def size(self) -> int:
        files = list(self.tensors.values())
        if self.lora_model:
            files.append(self.lora_model.frozen_weights)
        return sum(tensor.nbytes for tensors in files for tensor in tensors.values())

    def copy(self) -> Self:
        def on_host(tensors: Tensors) -> Tensors:
            return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}

        return replace(self, tensors={file: on_host(tensors) for file, tensors in self.tensors.items()})

    def write(self, folder: Path) -> None:
        files = dict(self.tensors)
        if self.lora_model:
            from raytrain.training.models import lora

            files[WEIGHTS] = lora.merged_weights(self.lora_model, files[ADAPTER])
            files[ADAPTER] = {_adapter_name(name): weight for name, weight in files[ADAPTER].items()}
        for file, tensors in files.items():
            contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
            save_file(contiguous, folder / file, metadata={"format": "pt"})
        for file, text in self.texts.items():
            (folder / file).write_text(text, encoding="utf-8")


def _trained_tensors(learner: Learner) -> Tensors:
    """What training may change. In a model of the spec's own, that is its buffers too."""
    if isinstance(learner.model, CustomModel):
        inner = learner.model.inner
        return {name: each.detach() for name, each in (*inner.named_parameters(), *_kept_buffers(inner))}
    return {name: weight.detach() for name, weight in learner.optimizer.trained.items()}


def _kept_buffers(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    persistent = module.state_dict().keys()
    return ((name, buffer) for name, buffer in module.named_buffers() if name in persistent)


def _has_lora(learner: Learner) -> bool:
    return hasattr(learner.model, "peft_config")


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


class Saver:
    """One checkpoint is under way at a time. Leaving the block waits for it."""

    def __init__(
        self, checkpoints: CheckpointStorage, process_group: ProcessGroup, best: BestCheckpoint | None
    ) -> None:
        self._checkpoints = checkpoints
        self._process_group = process_group
        self._best = best
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._thread.shutdown()
        if kind is None:
            self._wait()

    def note_validation(self, step: int, val_loss: float | None) -> bool:
        """True if it is the best so far, so that this step must be saved."""
        lowest = self._best.val_loss if self._best else math.inf
        if val_loss is None or not val_loss < lowest:  # A NaN is never the best.
            return False
        self._best = BestCheckpoint(val_loss, step)
        return True

    def save(self, learner: Learner, step: int, *, is_final: bool) -> None:
        """Every worker must call this, since each may hold a part of the optimizer's state."""
        self._wait()
        optimizer_state = learner.optimizer.state_dict()
        if not self._process_group.is_leader:
            return
        state = TrainingState.of(learner, optimizer_state, step, self._best)
        best_step = self._best.step if self._best else None
        if is_final or state.size > MAX_SHARE_OF_FREE_MEMORY * host_memory().available_bytes:
            self._checkpoints.save(step, state.write, best_step)
        else:
            self._pending = self._thread.submit(self._checkpoints.save, step, state.copy().write, best_step)

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self._wait()

    def _wait(self) -> None:
        pending = self._pending
        self._pending = None
        if pending:
            pending.result()
