"""The objective of a spec that brings its own loss, or its own model, which may have an auxiliary loss."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from raytrain.errors import BadInput
from raytrain.spec import Spec
from raytrain.training.models.custom_code import call_factory
from raytrain.training.objectives.next_token import IGNORED, NextToken, cross_entropy, targets_of
from raytrain.types.fast_paths import StepPlan


class CustomLoss(NextToken):
    _criterion: Callable[[Tensor, Tensor], Tensor] | None

    @classmethod
    def from_spec(cls, spec: Spec, model: Any, plan: StepPlan, packed: bool, eos_id: int | None) -> Self:
        objective = super().from_spec(spec, model, plan, packed, eos_id)
        if spec.loss and spec.loss.factory:
            objective._criterion = call_factory(spec.loss.factory, spec.loss.options)
        else:
            objective._criterion = None
        return objective

    def forward(self, rows: Tensor) -> Tensor:
        targets = targets_of(rows)
        output = self.model(**self.inputs(rows))
        logits = output.logits.flatten(0, 1)
        has_loss = targets != IGNORED
        self.keep_for_metrics(logits, targets)
        if self._criterion is None:
            total = cross_entropy(logits.float(), targets)
        else:
            losses = self._criterion(logits[has_loss].float(), targets[has_loss])
            if losses.shape != targets[has_loss].shape:
                raise BadInput(
                    f"the loss has the shape {tuple(losses.shape)}, and needs one value for each token"
                )
            total = losses.sum()
        aux_loss = getattr(output, "aux_loss", None)
        if aux_loss is None:
            return total
        # The auxiliary loss is a mean, and the step will divide the total by its number of targets.
        return total + torch.as_tensor(aux_loss).float().sum() * has_loss.sum()
