"""An optimizer from a spec's own factory. The schedule sets its rate, and its whole state is checkpointed."""

import json
from typing import Any

import torch
from torch import Tensor

from raytrain.errors import BadInput
from raytrain.training.optim.optimizer import ModelOptimizer, named_weights

_PLAIN = "plain"  # Under this name, the values that are no tensors are kept as the bytes of their JSON.


class CustomOptimizer(ModelOptimizer):
    def __init__(self, model: Any, optimizer: object) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise BadInput(f"optimizer.factory gave {type(optimizer).__name__}, not a torch optimizer")
        self.trained = {name: weight for name, weight in named_weights(model).items() if weight.requires_grad}
        self.parts = [optimizer]
        self._own = optimizer

    def owns(self, name: str) -> bool:
        return True

    def step(self, skip: Tensor) -> None:
        if not skip:
            self._own.step()

    def state_dict(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        plain: dict[str, Any] = {}
        for name, values in self._states().items():
            for key, value in values.items():
                if isinstance(value, Tensor):
                    tensors[f"{name}/{key}"] = value
                elif key != "params":
                    plain[f"{name}/{key}"] = value
        try:
            text = json.dumps(plain).encode()
        except TypeError as error:
            raise BadInput(
                f"the optimizer's state must be tensors and plain values, to be saved: {error}"
            ) from None
        copies = {
            name: tensor.detach().clone(memory_format=torch.contiguous_format)
            for name, tensor in tensors.items()
        }
        return copies | {f"{_PLAIN}/json": torch.tensor(list(text), dtype=torch.uint8)}

    def restore(self, name: str, key: str, tensor: Tensor) -> None:
        states = self._states()
        if name != _PLAIN:
            is_counter = key == "step" and not any(group.get("fused") for group in self.groups)
            device = "cpu" if is_counter else next(iter(self.trained.values())).device
            states[name][key] = tensor.to(device, copy=True)
            return
        for full_name, value in json.loads(bytes(tensor.tolist())).items():
            owner, _, key = full_name.rpartition("/")
            states[owner][key] = value

    def _states(self) -> dict[str, dict[str, Any]]:
        groups = {f"group-{index}": group for index, group in enumerate(self.groups)}
        held = {weight for group in self.groups for weight in group["params"]}
        return groups | {
            name: self._own.state[weight] for name, weight in self.trained.items() if weight in held
        }
