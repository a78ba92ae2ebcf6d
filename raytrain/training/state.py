"""A learner's whole state as files. The weights are already in the form that an export needs.

The schedule, the data position and the random state are functions of the spec and the step, so
the step stands for all three.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import GenerationConfig, PreTrainedConfig

from raytrain.training.learner import Learner

WEIGHTS, OPTIMIZER, PROGRESS = "model.safetensors", "optimizer.safetensors", "progress.json"
Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class State:
    weights: Tensors
    moments: Tensors
    config: PreTrainedConfig
    progress: dict[str, int]

    @classmethod
    def of(cls, learner: Learner, step: int) -> Self:
        """The learner's own tensors, so the next step changes them."""
        # named_parameters() lists a tied weight once, under the name that transformers ties from.
        named = dict(learner.model.named_parameters())
        moments = {
            f"{name}/{key}": tensor
            for name, weight in named.items()
            for key, tensor in learner.optimizer.state[weight].items()
        }
        progress = {"step": step, "seed": learner.stepping.seed, "bad_steps": int(learner.bad_steps)}
        return cls(
            {name: weight.detach() for name, weight in named.items()}, moments, learner.model.config, progress
        )

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.weights.values(), *self.moments.values()))

    def copy(self) -> Self:
        def on_host(tensors: Tensors) -> Tensors:
            return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}

        return replace(self, weights=on_host(self.weights), moments=on_host(self.moments))

    def write(self, folder: Path) -> None:
        save_file(self.weights, folder / WEIGHTS, {"format": "pt"})
        save_file(self.moments, folder / OPTIMIZER)
        self.config.to_json_file(folder / "config.json")
        GenerationConfig.from_model_config(self.config).to_json_file(folder / "generation_config.json")
        (folder / PROGRESS).write_text(json.dumps(self.progress))


@torch.no_grad()
def load_state(learner: Learner, folder: Path) -> int:
    """Returns the step."""
    named = dict(learner.model.named_parameters())
    with safe_open(folder / WEIGHTS, "pt") as weights:
        for name, weight in named.items():
            weight.copy_(weights.get_tensor(name))
    with safe_open(folder / OPTIMIZER, "pt") as moments:
        for full_name in moments.keys():  # noqa: SIM118  (it is no mapping)
            name, _, key = full_name.rpartition("/")
            learner.optimizer.state[named[name]][key] = moments.get_tensor(full_name).to(
                learner.device, copy=True
            )
    progress = json.loads((folder / PROGRESS).read_text())
    learner.bad_steps.fill_(progress["bad_steps"])
    return int(progress["step"])
