"""A model and its optimizer, and what is done with them: a step and a score.

This module and those that it imports need only torch and transformers, so the speed benchmark
can take them to any machine.
"""

import hashlib
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from raytrain.training import compat
from raytrain.training.devices import LAUNCH_LOCK, sent_to, tf32
from raytrain.training.fast import compiling
from raytrain.training.fast.graphs import GraphedUpdate
from raytrain.training.objectives.next_token import FusedLoss, Loss, PlainLoss
from raytrain.training.optim.loss_scaling import LossScaleConfig, LossScaler
from raytrain.training.optim.optimizer import ModelOptimizer
from raytrain.training.process_group import ProcessGroup
from raytrain.types.token_flags import ID_BITS, NOT_A_TARGET


@dataclass(frozen=True)
class StepConfig:
    tokens: int  # in a step, over all workers
    micro_batch: int
    clip: float
    dtype: torch.dtype  # of the forward pass
    fused_loss: bool
    seed: int
    packed: bool = False  # rows may hold several examples, and tokens that are no targets
    masked_id: int | None = None  # what follows this token is no target
    scaling: LossScaleConfig | None = None
    sparse_attention: bool = False
    tf32: bool = False


class Learner:
    def __init__(
        self,
        model: Any,
        optimizer: ModelOptimizer,
        step_config: StepConfig,
        process_group: ProcessGroup,
        loss: Loss | None = None,
    ) -> None:
        self.model, self.optimizer, self.step_config, self._process_group = (
            model.train(),
            optimizer,
            step_config,
            process_group,
        )
        self.device = model.device
        self.bad_steps = torch.zeros((), device=self.device)  # in a row, with a gradient that is not finite
        self.optimizer_seconds: float | None = None  # in the last step that was timed
        self.compile_cost: dict[str, float] = {}
        self._is_warmup = torch.zeros((), device=self.device)
        self.loss_scale = LossScaler(step_config.scaling, self.device) if step_config.scaling else None
        self._targets = torch.tensor(
            float(step_config.tokens), device=self.device
        )  # of a step, on all workers
        self._parameters = list(optimizer.trained.values())
        self._own_loss = loss or (FusedLoss if step_config.fused_loss else PlainLoss)(
            model, step_config.packed, step_config.sparse_attention
        )
        self.token_metrics = self._own_loss.token_metrics
        self._loss: nn.Module = self._own_loss
        self._graphed: GraphedUpdate | None = None
        self._is_capturing = False

    def compile(self, batch: NDArray[Any]) -> None:
        """Compiles now rather than in the first step, so that a failure leaves the weights untouched."""

        def warmup_pass() -> None:
            for rows in torch.from_numpy(batch).to(self.device).split(self.step_config.micro_batch)[-2:]:
                self._warmup_pass(rows)

        with LAUNCH_LOCK:
            began, graphs = time.perf_counter(), compat.graphs_compiled()
            step_config = (
                replace(self.step_config, tokens=0, clip=0, seed=0),
                compat.has_activation_checkpointing(self.model),
            )
            weights = tuple(weight.shape for weight in self._parameters)
            place = self.device, torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
            compiling.compile_parts(self._own_loss)
            compiling.warm_up_once(
                (self.model.config.to_json_string(), weights, batch.shape, step_config, place), warmup_pass
            )
            seconds, graphs = round(time.perf_counter() - began, 2), compat.graphs_compiled() - graphs
            self.compile_cost = {"compile_seconds": seconds, "compilations": graphs}

    def stay_uncompiled(self) -> None:
        compiling.undo(self._own_loss)
        self._own_loss.sparse = False

    def join_group(self, batch: NDArray[Any]) -> None:
        if self._process_group.size > 1:
            self._loss = self._process_group.wrap(self._loss)
            # DDP lays its buckets out anew after the first pass, which changes the order of its sums.
            # A pass before any step gives a resumed run the layout of an uninterrupted one.
            self._warmup_pass(torch.from_numpy(batch[: self.step_config.micro_batch]).to(self.device))

    def capture(self, batch: NDArray[Any]) -> None:
        """Every later step replays one CUDA graph. The steps that this takes change no state."""
        with LAUNCH_LOCK:
            for group in self.optimizer.groups:
                group.update(lr=torch.zeros((), device=self.device), capturable=self.device.type == "cuda")
            counters = [self.bad_steps, *([self.loss_scale.state] if self.loss_scale else [])]
            before = [counter.clone() for counter in counters]
            self._is_warmup.fill_(1)
            self._is_capturing = True
            self._graphed = GraphedUpdate(self._update, torch.tensor(batch, device=self.device))
            self._is_warmup.zero_()
            compat.foreach_copy_(counters, before)

    def _warmup_pass(self, rows: Tensor) -> None:
        buffers = {buffer: buffer.clone() for buffer in self.model.buffers()}
        try:
            with self._matmul_precision():
                with self.autocast():
                    total = self._loss(rows.clone())
                total.backward()
        finally:
            self.optimizer.zero_grad()
            for buffer, before in buffers.items():
                buffer.data.copy_(before)

    def _matmul_precision(self) -> AbstractContextManager[None]:
        return tf32(True) if self.step_config.tf32 else nullcontext()

    def autocast(self) -> AbstractContextManager[Any]:
        # Casts that were cached before a capture would be stale in every replay.
        is_mixed = self.step_config.dtype != torch.float32
        dtype = self.step_config.dtype if is_mixed else None
        return torch.autocast(self.device.type, dtype, is_mixed, cache_enabled=False)

    def step(self, step: int, batch: NDArray[Any], lr: float, *, logged: bool = False) -> Tensor:
        """This worker's part of the mean loss, and the gradient's norm. Reading them waits for the device.

        A step that is `logged` is timed, and leaves its `token_metrics`.
        """
        if self.step_config.packed or self.step_config.masked_id is not None:
            batch = self._count_targets(batch)
        with LAUNCH_LOCK:
            self._seed(step)
            self.optimizer.set_rate(lr)
            if self._graphed:
                return self._graphed(torch.from_numpy(batch))
            return self._update(sent_to(self.device, torch.from_numpy(batch)), logged)

    def _count_targets(self, batch: NDArray[Any]) -> NDArray[Any]:
        if self.step_config.masked_id is not None:
            batch = batch.copy()
            batch[:, 1:][batch[:, :-1] & ID_BITS == self.step_config.masked_id] |= NOT_A_TARGET
        self._targets.fill_(max(1, self._process_group.sum([float((batch[:, 1:] < NOT_A_TARGET).sum())])[0]))
        return batch

    def _update(self, batch: Tensor, logged: bool = False) -> Tensor:
        self.token_metrics.is_wanted = logged or self._is_capturing
        with self._matmul_precision():
            loss = self._accumulate(batch)
        began = self._clock() if logged else None
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        if self.loss_scale:
            compat.foreach_div_(gradients, self.loss_scale.factor)
        grad_norm = nn.utils.get_total_norm(gradients, foreach=True)
        if self.step_config.clip:
            nn.utils.clip_grads_with_norm_(self._parameters, self.step_config.clip, grad_norm, foreach=True)
        is_bad = ~grad_norm.isfinite()  # such a step is skipped, so one bad batch spoils no weights
        self.optimizer.step(skip=is_bad.float().maximum(self._is_warmup))
        self.optimizer.zero_grad()
        if self.loss_scale:
            is_bad = is_bad & ~self.loss_scale.update(is_bad)
        self.bad_steps.add_(1).mul_(is_bad)
        self.optimizer_seconds = began and self._clock() - began
        return torch.stack([loss, grad_norm])

    def _clock(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        return time.perf_counter()

    def _accumulate(self, batch: Tensor) -> Tensor:
        """Every token weighs the same, however the batch is cut into workers and passes."""
        passes = batch.split(self.step_config.micro_batch)
        mean = torch.zeros((), device=self.device)
        # DDP takes the mean over workers.
        factor = self._process_group.size * (self.loss_scale.factor if self.loss_scale else 1)
        for index, rows in enumerate(passes, start=1):
            with self._process_group.no_sync(self._loss) if index < len(passes) else nullcontext():
                with self.autocast():
                    part = self._loss(rows.clone()) / self._targets
                (part * factor).backward()
            mean += part.detach()
        return mean

    def _seed(self, step: int) -> None:
        """The random state is a function of the step, so a checkpoint's step restores it on any worker."""
        digest = hashlib.sha256(
            f"{self.step_config.seed}:{step}:{self._process_group.rank}".encode()
        ).digest()
        is_cuda = self.device.type == "cuda"
        generator = torch.cuda.default_generators[self.device.index] if is_cuda else torch.default_generator
        generator.manual_seed(int.from_bytes(digest[:7]))

    def summed_loss(self, sequences: NDArray[Any], heartbeat: Callable[[], None]) -> float:
        return self.validation_sums(sequences, heartbeat)[0]

    @torch.no_grad()
    def validation_sums(self, sequences: NDArray[Any], heartbeat: Callable[[], None]) -> list[float]:
        """Over the targets: the loss, those that are the likeliest, and the entropy."""
        self._own_loss.eval()
        total = torch.zeros(3, dtype=torch.float64, device=self.device)
        for start in range(0, len(sequences), self.step_config.micro_batch):
            rows = torch.from_numpy(sequences[start : start + self.step_config.micro_batch])
            with LAUNCH_LOCK, self.autocast():
                total[0] += self._own_loss(rows.to(self.device))
                total[1:] += torch.stack(self._own_loss.sums).sum(0)
                self._own_loss.sums.clear()
            heartbeat()  # a long validation is no hang
        self._own_loss.train()
        return total.tolist()
