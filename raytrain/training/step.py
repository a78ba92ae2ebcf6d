"""One optimizer step: forward and backward with gradient accumulation, clipping, and the update.

This module and those that it imports need only torch and transformers, so the speed benchmark
can take them to any machine.
"""

import hashlib
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from raytrain.training import compat
from raytrain.training.devices import STEP_LOCK, Marker, autocast_of, exclusively, sent_to, tf32
from raytrain.training.fast import compiling
from raytrain.training.fast.graphs import GraphedCall
from raytrain.training.objectives.base import Objective
from raytrain.training.optim.loss_scaling import LossScaleConfig, LossScaler
from raytrain.training.optim.optimizer import ModelOptimizer
from raytrain.training.process_group import ProcessGroup
from raytrain.training.validation import Validator
from raytrain.types.fast_paths import StepPlan


@dataclass(frozen=True)
class StepConfig:
    tokens: int  # in a step, over all workers
    clip: float
    seed: int
    loss_scale: LossScaleConfig | None = None
    tf32: bool = False
    has_a_training_mode: bool = False  # As with dropout, the model may compute otherwise in a validation.


class StepNumbers:
    """What a step measured, on its way to the host. Making it does not wait for the device."""

    def __init__(
        self, names: list[str], values: Tensor, optimizer_span: tuple[Marker, Marker] | None
    ) -> None:
        self._names = names
        self._copy = values.to("cpu", non_blocking=True, copy=True)
        self._optimizer_span = optimizer_span
        self.arrival = Marker(values.device)

    @cached_property
    def values(self) -> dict[str, float]:
        self.arrival.wait()
        return dict(zip(self._names, self._copy.tolist(), strict=True))

    @property
    def optimizer_seconds(self) -> float | None:
        """A graph does not tell its optimizer's time."""
        if not self._optimizer_span:
            return None
        start, end = self._optimizer_span
        return end.seconds_since(start)


class Learner:
    """A model under its objective, with its optimizer."""

    def __init__(
        self,
        objective: Objective,
        optimizer: ModelOptimizer,
        plan: StepPlan,
        config: StepConfig,
        process_group: ProcessGroup,
    ) -> None:
        self.objective = objective.train()
        self.objective.has_sparse_attention = plan.uses("sparse_attention")
        self.objective.process_group = process_group
        self.model = objective.model
        self.optimizer = optimizer
        self.plan = plan
        self.config = config
        self.device = self.model.device
        self.loss_scale = LossScaler(config.loss_scale, self.device) if config.loss_scale else None
        self.validator = Validator(objective, plan, self.autocast)
        self.compile_cost: dict[str, float] = {}
        self._process_group = process_group
        self._parameters = list(optimizer.trained.values())
        self._loss: nn.Module = objective  # With several workers, DDP wraps it.
        self._graph: GraphedCall | None = None
        self._numbers_graph: GraphedCall | None = None
        self._number_names: list[str] = []
        self._optimizer_span: tuple[Marker, Marker] | None = None  # of the last step, if it was logged
        self._has_graph = False  # true from the start of the capture
        # These change between steps, and are tensors so that a CUDA graph reads their current values.
        self.bad_steps = torch.zeros((), device=self.device)  # in a row, with a gradient that is not finite
        self._skips_update = torch.zeros((), device=self.device)
        self._targets = torch.tensor(float(config.tokens), device=self.device)

    def step(self, step: int, batch: NDArray[Any], lr: float, *, logged: bool = False) -> Tensor:
        """This worker's part of the mean loss, and the gradient's norm. Reading them waits for the device.

        A step that is `logged` is timed, and leaves its objective's metrics to be read.
        """
        batch, own_targets = self.objective.prepare(batch)
        if own_targets is not None:
            (targets,) = self._process_group.sum([float(own_targets)])
            self._targets.fill_(max(1, targets))
        with STEP_LOCK:
            if self.config.has_a_training_mode or not self._graph:  # Otherwise it draws no random number.
                self._seed(step)
            self.optimizer.set_rate(lr)
            if self._graph:
                return self._graph(torch.from_numpy(batch))
            return self._update(sent_to(self.device, torch.from_numpy(batch)), logged)

    @property
    def runs_ahead(self) -> bool:
        """Whether `step` only queues its work, and returns before that is done."""
        return self.device.type == "cuda" or self._graph is not None

    def numbers(self, loss_and_norm: Tensor, *, with_metrics: bool) -> StepNumbers:
        """Of the step that was just taken. Only a logged step has its objective's metrics."""
        with STEP_LOCK:
            if self._numbers_graph:
                values = self._numbers_graph()
            else:
                values = self._stack_numbers(loss_and_norm, with_metrics)
            return StepNumbers(self._number_names, values, self._optimizer_span)

    def _stack_numbers(self, loss_and_norm: Tensor, with_metrics: bool = True) -> Tensor:
        loss, grad_norm = loss_and_norm
        numbers = {"loss": loss, "grad_norm": grad_norm, "bad_steps": self.bad_steps}
        if self.loss_scale:
            numbers["loss_scale"] = self.loss_scale.factor
        if with_metrics:
            numbers |= self.objective.metrics()
        self._number_names = list(numbers)
        return torch.stack(list(numbers.values()))

    def _seed(self, step: int) -> None:
        """The random state is a function of the step, so a checkpoint's step restores it on any worker."""
        digest = hashlib.sha256(f"{self.config.seed}:{step}:{self._process_group.rank}".encode()).digest()
        is_cuda = self.device.type == "cuda"
        generator = torch.cuda.default_generators[self.device.index] if is_cuda else torch.default_generator
        generator.manual_seed(int.from_bytes(digest[:7]))

    def _update(self, batch: Tensor, logged: bool = False) -> Tensor:
        # A graph cannot tell which of its replays are logged, so each keeps the metrics.
        self.objective.wants_metrics = logged or self._has_graph
        with self._matmul_precision():
            loss = self._accumulate_gradients(batch)
        optimizer_start = Marker(self.device) if logged else None
        grad_norm = self._unscale_and_clip()
        # A step with a gradient that is not finite is skipped, so that one bad batch spoils no weights.
        is_bad = ~grad_norm.isfinite()
        self.optimizer.step(skip=is_bad.float().maximum(self._skips_update))
        self.optimizer.zero_grad()
        if self.loss_scale:
            can_scale_down = self.loss_scale.update(is_bad)
            is_bad = is_bad & ~can_scale_down
        self.bad_steps.add_(1).mul_(is_bad)
        self._optimizer_span = (optimizer_start, Marker(self.device)) if optimizer_start else None
        return torch.stack([loss, grad_norm])

    def _accumulate_gradients(self, batch: Tensor) -> Tensor:
        """Every target weighs the same, however the batch is cut into workers and micro-batches."""
        micro_batches = batch.split(self.plan.micro_batch_size)
        mean_loss = torch.zeros((), device=self.device)
        # DDP averages the workers' gradients, and their sum is what is wanted.
        factor = self._process_group.size * (self.loss_scale.factor if self.loss_scale else 1)
        for number, rows in enumerate(micro_batches, start=1):
            is_last = number == len(micro_batches)
            with nullcontext() if is_last else self._process_group.no_sync(self._loss):
                with self.autocast():
                    loss = self._loss(rows.clone()) / self._targets
                (loss * factor).backward()
            mean_loss += loss.detach()
        return mean_loss

    def _unscale_and_clip(self) -> Tensor:
        """Returns the gradient's norm before clipping."""
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        if self.loss_scale:
            compat.foreach_div_(gradients, self.loss_scale.factor)
        grad_norm = nn.utils.get_total_norm(gradients, foreach=True)
        if self.config.clip:
            nn.utils.clip_grads_with_norm_(self._parameters, self.config.clip, grad_norm, foreach=True)
        return grad_norm

    def _matmul_precision(self) -> AbstractContextManager[None]:
        return tf32(True) if self.config.tf32 else nullcontext()

    def autocast(self) -> AbstractContextManager[Any]:
        return autocast_of(self.plan.precision, self.device)

    def summed_loss(self, sequences: NDArray[Any], heartbeat: Callable[[], None]) -> float:
        """As a validation has it."""
        (sums,) = self.validator.sums([sequences], heartbeat)
        return sums[0]

    # Before the first step, in this order

    def compile(self, batch: NDArray[Any]) -> None:
        """Compiles now rather than in the first step, so that a failure leaves the weights untouched."""
        batch = self.objective.completed(batch)

        def warm_up() -> None:
            micro_batches = torch.from_numpy(batch).to(self.device).split(self.plan.micro_batch_size)
            for rows in micro_batches[-2:]:  # The last one may be smaller than the others.
                self._warmup_pass(rows)

        with exclusively():
            began = time.perf_counter()
            graphs_before = compat.graphs_compiled()
            compiling.compile_parts(self.objective)
            compiling.warm_up_once(self._compile_key(batch), warm_up)
            self.compile_cost = {
                "compile_seconds": round(time.perf_counter() - began, 2),
                "compilations": compat.graphs_compiled() - graphs_before,
            }

    def _compile_key(self, batch: NDArray[Any]) -> tuple[object, ...]:
        """All that Dynamo's guards look at. With an equal key, this process has the compiled code."""
        return (
            self.model.config.to_json_string(),
            tuple(weight.shape for weight in self._parameters),
            self.objective.compile_key,
            batch.shape,
            self.plan,
            self.config.tf32,
            self.device,
            torch.get_num_threads(),
            torch.are_deterministic_algorithms_enabled(),
        )

    def stay_uncompiled(self) -> None:
        compiling.undo(self.objective)
        self.objective.has_sparse_attention = False
        self.plan = self.plan.without("compile", "sparse_attention")

    def join_group(self, batch: NDArray[Any]) -> None:
        """Turns data parallelism on, if there are several workers."""
        if self._process_group.size > 1:
            self._loss = self._process_group.wrap(self._loss)
            # DDP lays its buckets out anew after the first pass, which changes the order of its sums.
            # A pass before any step gives a resumed run the layout of an uninterrupted one.
            rows = self.objective.completed(batch[: self.plan.micro_batch_size])
            self._warmup_pass(torch.from_numpy(rows).to(self.device))

    def validate_compiled(self, batch: NDArray[Any]) -> None:
        """For compiled steps that no graph replays."""
        if not (self.config.has_a_training_mode or self.config.tf32):
            self.validator.use_compiled_code(min(len(batch), self.plan.micro_batch_size))

    def capture(self, batch: NDArray[Any]) -> None:
        """Every later step, and each pass of a validation, replays one CUDA graph. It changes no state."""
        with exclusively():
            self.optimizer.keep_rates_on(self.device)
            counters = [self.bad_steps]
            if self.loss_scale:
                counters.append(self.loss_scale.state)
            before = [counter.clone() for counter in counters]
            self._skips_update.fill_(1)
            self._has_graph = True
            rows = torch.tensor(self.objective.completed(batch), device=self.device)
            graph = GraphedCall(self._update, rows)
            self._graph = graph
            self._numbers_graph = GraphedCall(lambda: self._stack_numbers(graph.result), beside=graph)
            self.validator.capture(batch, beside=graph)
            self._skips_update.zero_()
            compat.foreach_copy_(counters, before)

    def _warmup_pass(self, rows: Tensor) -> None:
        """A forward and a backward pass that leave no trace, not even in a running mean."""
        buffers = {buffer: buffer.clone() for buffer in self.model.buffers()}
        try:
            with self._matmul_precision():
                with self.autocast():
                    loss = self._loss(rows.clone())
                loss.backward()
        finally:
            self.optimizer.zero_grad()
            for buffer, before in buffers.items():
                buffer.data.copy_(before)
