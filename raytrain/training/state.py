"""A learner's whole state as files. The weights are already in the form that an export needs.

The schedule, the data position and the random state are functions of the spec and the step, so
the step stands for all three.
"""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import GenerationConfig

from raytrain.training.learner import Learner

WEIGHTS, OPTIMIZER, PROGRESS = "model.safetensors", "optimizer.safetensors", "progress.json"


def save_state(learner: Learner, step: int, folder: Path) -> None:
    # named_parameters() lists a tied weight once, under the name that transformers ties from.
    named = dict(learner.model.named_parameters())
    save_file({name: weight.detach() for name, weight in named.items()}, folder / WEIGHTS, {"format": "pt"})
    moments = {
        f"{name}/{key}": tensor
        for name, weight in named.items()
        for key, tensor in learner.optimizer.state[weight].items()
    }
    save_file(moments, folder / OPTIMIZER)
    learner.model.config.to_json_file(folder / "config.json")
    GenerationConfig.from_model_config(learner.model.config).to_json_file(folder / "generation_config.json")
    progress = {"step": step, "seed": learner.spec.train.seed, "bad_steps": int(learner.bad_steps)}
    (folder / PROGRESS).write_text(json.dumps(progress))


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
