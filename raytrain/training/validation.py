"""The passes of a validation. The host queues them all, and reads from the device once, at their end."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from raytrain.training.devices import INFERENCE_LOCK, sent_to
from raytrain.training.fast.graphs import GraphedCall
from raytrain.training.objectives.base import Objective
from raytrain.types.fast_paths import StepPlan

# A forward pass keeps no activations, so twice the micro-batch takes less memory than a step does. On the
# CPU a larger pass is no faster.
MICRO_BATCHES_IN_A_PASS = {"cpu": 1, "cuda": 2}


class Validator:
    """Its passes are replayed if the step is a CUDA graph, and otherwise may run the step's compiled code."""

    def __init__(
        self, objective: Objective, plan: StepPlan, autocast: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self._objective = objective
        self._autocast = autocast
        self._device: torch.device = objective.model.device
        self._pass_size = plan.micro_batch_size
        # Whole logits, or a single block's activations, are as large in a forward pass as in a step.
        holds_one_block = plan.activation_checkpointing or objective.model.config.num_hidden_layers == 1
        if plan.uses("fused_loss") and not holds_one_block:
            self._pass_size *= MICRO_BATCHES_IN_A_PASS[self._device.type]
        self._runs_compiled_code = False
        self._graph: GraphedCall | None = None

    def use_compiled_code(self, micro_batch_size: int) -> None:
        """Code for inference would have to be compiled apart, and validation is too short to repay that.

        So it runs the forward half of the step's code: in training mode, with autograd on, in the step's
        shape. The model must compute the same in both modes.
        """
        self._pass_size = micro_batch_size
        self._runs_compiled_code = True

    def capture(self, batch: NDArray[Any], beside: GraphedCall) -> None:
        rows = self._objective.completed(self._objective.padded(batch[:1], self._pass_size))
        with self._mode():
            self._graph = GraphedCall(self._sums_of, torch.tensor(rows, device=self._device), beside=beside)

    def sums(self, sets: Sequence[NDArray[Any]], heartbeat: Callable[[], None]) -> list[list[float]]:
        """The objective's sums over each set of sequences."""
        shape = (len(sets), self._objective.validation_size)
        totals = torch.zeros(shape, dtype=torch.float64, device=self._device)
        with self._mode():
            for total, sequences in zip(totals, sets, strict=True):
                for start in range(0, len(sequences), self._pass_size):
                    with INFERENCE_LOCK:
                        total.add_(self._pass(sequences[start : start + self._pass_size]))
                    heartbeat()  # The watchdog must not take a long validation for a hang.
        sums: list[list[float]] = totals.tolist()
        return sums

    def _pass(self, rows: NDArray[Any]) -> Tensor:
        has_a_fixed_shape = self._graph or self._runs_compiled_code
        if has_a_fixed_shape and len(rows) < self._pass_size:
            rows = self._objective.padded(rows, self._pass_size)
        rows = self._objective.completed(rows)
        if self._graph:
            return self._graph(torch.from_numpy(rows))
        return self._sums_of(sent_to(self._device, torch.from_numpy(rows)))

    def _sums_of(self, rows: Tensor) -> Tensor:
        with self._autocast(), torch.set_grad_enabled(self._runs_compiled_code):
            return self._objective.validation_sums(rows).detach()

    @contextmanager
    def _mode(self) -> Iterator[None]:
        if self._graph or self._runs_compiled_code:
            yield
            return
        self._objective.eval()
        try:
            yield
        finally:
            self._objective.train()
