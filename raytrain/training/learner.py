"""A model and its optimizer, and the two things that are done with them: a step and a score."""

import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from raytrain.data.shards import Ids
from raytrain.spec import Spec, cost
from raytrain.training.models import NextTokenLoss, build_model
from raytrain.training.optimizers import build_optimizer, learning_rate
from raytrain.training.team import Team


@dataclass(frozen=True)
class StepResult:
    """Tensors stay on the device, so that a step which is not logged never waits for it."""

    loss: torch.Tensor  # this worker's part of the batch's mean
    grad_norm: torch.Tensor
    lr: float


class Learner:
    _compiled_shape: ClassVar[object] = None  # what this process last compiled

    def __init__(self, spec: Spec, eos_id: int | None, device: torch.device, team: Team) -> None:
        self.spec, self.device, self._team = spec, device, team
        self.model = build_model(spec, eos_id).to(device).train()
        self.optimizer = build_optimizer(spec, self.model)
        self.bad_steps = torch.zeros((), device=device)  # in a row, each with a gradient that is not finite
        self._parameters = list(self.model.parameters())
        self._micro_batch = cost.micro_batch_size(spec, cost.CPU_ACTIVATION_BYTES)
        self._plain_loss = NextTokenLoss(self.model)
        self._loss: nn.Module = self._plain_loss

    def compile(self, batch: Ids) -> None:
        """Compiles now rather than in the first step, so that a failure leaves the weights untouched."""
        train = self.spec.train
        shape = self.spec.model, batch.shape, self._micro_batch, train.precision, train.deterministic
        shape += (self.device, torch.get_num_threads())  # type: ignore[assignment]
        compiled: Any = torch.compile(self._plain_loss, dynamic=False)
        if shape != Learner._compiled_shape:
            # Past its limit of shapes Dynamo would fall back to other numbers without a word.
            torch.compiler.reset()
            Learner._compiled_shape = None
            for rows in torch.from_numpy(batch).to(self.device).split(self._micro_batch)[-2:]:
                self._rehearse(compiled, rows)
            Learner._compiled_shape = shape
        self._loss = compiled

    def stay_uncompiled(self) -> None:
        self._loss = self._plain_loss

    def join_team(self, batch: Ids) -> None:
        if self._team.size > 1:
            self._loss = self._team.wrap(self._loss)
            # DDP lays its buckets out anew after the first pass, which changes the order of its sums.
            # A pass before any step gives a resumed run the layout of an uninterrupted one.
            self._rehearse(self._loss, torch.from_numpy(batch[: self._micro_batch]).to(self.device))

    def _rehearse(self, loss: nn.Module, rows: torch.Tensor) -> None:
        try:
            with self._autocast():
                total = loss(rows.clone())
            total.backward()
        finally:
            self.optimizer.zero_grad()

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.spec.train.precision == "bf16")

    def step(self, step: int, batch: Ids) -> StepResult:
        self._seed(step)
        loss = self._accumulate(torch.from_numpy(batch).to(self.device, non_blocking=True))
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        grad_norm = nn.utils.get_total_norm(gradients, foreach=True)
        if self.spec.optimizer.clip:
            nn.utils.clip_grads_with_norm_(
                self._parameters, self.spec.optimizer.clip, grad_norm, foreach=True
            )
        lr = learning_rate(self.spec, step)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        # The fused optimizer skips the update when this is set, so one bad batch spoils no weights.
        is_bad = (~grad_norm.isfinite()).float()
        self.optimizer.found_inf = is_bad  # type: ignore[attr-defined]
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.bad_steps = (self.bad_steps + 1) * is_bad
        return StepResult(loss, grad_norm, lr)

    def _accumulate(self, batch: torch.Tensor) -> torch.Tensor:
        """Every token weighs the same, however the batch is cut into workers and passes."""
        tokens, passes = self.spec.tokens_per_step, batch.split(self._micro_batch)
        mean = torch.zeros((), device=self.device)
        for index, rows in enumerate(passes, start=1):
            with self._team.holding_gradients(self._loss) if index < len(passes) else nullcontext():
                with self._autocast():
                    part = self._loss(rows.clone()) / tokens
                (part * self._team.size).backward()  # DDP takes the mean over workers
            mean += part.detach()
        return mean

    def _seed(self, step: int) -> None:
        """The random state is a function of the step, so a checkpoint's step restores it on any worker."""
        digest = hashlib.sha256(f"{self.spec.train.seed}:{step}:{self._team.rank}".encode()).digest()
        is_cuda = self.device.type == "cuda"
        generator = torch.cuda.default_generators[self.device.index] if is_cuda else torch.default_generator
        generator.manual_seed(int.from_bytes(digest[:7]))

    @torch.no_grad()
    def summed_loss(self, sequences: Ids, advance: Callable[[], None]) -> float:
        self.model.eval()
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        for start in range(0, len(sequences), self._micro_batch):
            with self._autocast():
                total += self._plain_loss(
                    torch.from_numpy(sequences[start : start + self._micro_batch]).to(self.device)
                )
            advance()  # a long validation is no hang
        self.model.train()
        return total.item()
