"""The objective of a spec that brings its own loss, or its own model, which may have an auxiliary loss."""

from collections.abc import Callable
from inspect import signature
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn

from raytrain.errors import BadInput
from raytrain.spec import Spec
from raytrain.training.models.custom_code import call_factory
from raytrain.training.objectives.next_token import IGNORED, NextToken, cross_entropy, targets_of
from raytrain.types.fast_paths import StepPlan

EXTRAS = ("inputs", "outputs", "mask")  # A loss gets those that it has a parameter for.
_INPUTS = ("input_ids", "position_ids", "attention_mask")


class CustomLoss(NextToken):
    _criterion: Callable[..., Tensor] | None
    _wanted: list[str]  # of `EXTRAS`

    @classmethod
    def from_spec(cls, spec: Spec, model: Any, plan: StepPlan, packed: bool, eos_id: int | None) -> Self:
        objective = super().from_spec(spec, model, plan, packed, eos_id)
        objective._criterion = None
        objective._wanted = []
        if spec.loss and spec.loss.factory:
            criterion = call_factory(spec.loss.factory, spec.loss.options)
            if not callable(criterion):
                raise BadInput(f"{spec.loss.factory} gave {type(criterion).__name__}, not a function")
            objective._criterion = criterion
            objective._wanted = _extras_of(criterion)
        return objective

    def forward(self, rows: Tensor) -> Tensor:
        targets = targets_of(rows)
        inputs = self.inputs(rows)
        more = {"output_hidden_states": True} if "outputs" in self._wanted else {}
        output = self.model(**inputs, **more)
        logits = output.logits.flatten(0, 1)
        has_loss = targets != IGNORED
        self.keep_for_metrics(logits, targets)
        if self._criterion is None:
            total = cross_entropy(logits.float(), targets)
        else:
            extras = {
                "inputs": SimpleNamespace(**{name: inputs.get(name) for name in _INPUTS}),
                "outputs": output,
                "mask": has_loss.view(len(rows), -1),
            }
            named = {name: extras[name] for name in self._wanted}
            losses = self._criterion(logits[has_loss].float(), targets[has_loss], **named)
            shape = tuple(getattr(losses, "shape", ()))
            if shape != targets[has_loss].shape:
                raise BadInput(f"the loss has the shape {shape}, and needs one value for each token")
            total = losses.sum()
        return total + auxiliary_loss(output, has_loss.sum())


def auxiliary_loss(output: Any, targets: Tensor) -> Tensor:
    """A model's own is a mean, and the step will divide the total by its number of `targets`."""
    aux_loss = getattr(output, "aux_loss", None)
    if aux_loss is None:
        return torch.zeros((), device=targets.device)
    return torch.as_tensor(aux_loss).float().sum() * targets


def _extras_of(criterion: Callable[..., Tensor]) -> list[str]:
    """The first two parameters get the logits and the targets, whatever their names."""
    function = criterion.forward if isinstance(criterion, nn.Module) else criterion
    return [name for name in list(signature(function).parameters)[2:] if name in EXTRAS]
