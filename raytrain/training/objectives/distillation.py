"""Distillation (Hinton et al., 2015): a student learns its teacher's predictions, beside the true tokens.

With the weight w and the temperature T, a token's loss is (1 - w) CE + w T² KL(teacher at T ‖ student at T).
"""

from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from raytrain.spec import Spec
from raytrain.training import compat
from raytrain.training.devices import exclusively
from raytrain.training.models.building import load_unchanged
from raytrain.training.models.custom_code import has_a_plain_head
from raytrain.training.objectives.custom import auxiliary_loss
from raytrain.training.objectives.fused_loss import ChunkLoss, FusedLoss, chunks_of, padded_head
from raytrain.training.objectives.next_token import NextToken, cross_entropy, inputs_of, targets_of
from raytrain.types.fast_paths import StepPlan


class Teacher:
    """It is no module, so that the student's training mode, compiling and data parallelism never reach it."""

    def __init__(self, model: Any, vocab: int) -> None:
        """Where the two embeddings are padded to different sizes, it predicts only ids that both have."""
        self._model = model.eval().requires_grad_(False)
        self.head: Tensor = model.get_output_embeddings().weight[:vocab]

    @torch.no_grad()
    def last_hidden_states(self, inputs: dict[str, Any]) -> Tensor:
        states: Tensor = self._model.base_model(**inputs).last_hidden_state
        return states.flatten(0, 1)


class Distillation(FusedLoss):
    """Validation stays the cross-entropy, so that a student compares with a plain run."""

    chunk_loss: "DistillationChunk"
    _teacher: Teacher

    def __init__(self, model: Any, packed: bool = False, masked_id: int | None = None) -> None:
        NextToken.__init__(self, model, packed, masked_id)
        self._is_fused = has_a_plain_head(model)

    @classmethod
    def from_spec(cls, spec: Spec, model: Any, plan: StepPlan, packed: bool, eos_id: int | None) -> Self:
        assert spec.distill
        objective = super().from_spec(spec, model, plan, packed, eos_id)
        trains_head = objective._is_fused and model.get_output_embeddings().weight.requires_grad
        objective.chunk_loss = DistillationChunk(
            model.config.vocab_size, trains_head, spec.distill.temperature, spec.distill.weight
        )
        return objective

    def load_teacher(self, folder: Path) -> None:
        with exclusively():
            model = load_unchanged(folder).to(self.model.device)
        compat.skip_host_checks(model, model.config.max_position_embeddings)
        self._teacher = Teacher(model, self.chunk_loss.vocab)

    @property
    def compile_key(self) -> tuple[object, ...]:
        chunk = self.chunk_loss
        return *super().compile_key, chunk.temperature, chunk.weight, self._teacher.head.shape

    def forward(self, rows: Tensor) -> Tensor:
        teacher_states = self._teacher.last_hidden_states(inputs_of(rows, self._packed))
        if not self._is_fused:
            return self._loss_of_whole_logits(rows, teacher_states)
        return self.fused_loss(rows, per_token=[teacher_states], shared=[self._teacher.head])

    def _loss_of_whole_logits(self, rows: Tensor, teacher_states: Tensor) -> Tensor:
        """A model with an output layer of its own gives its logits all at once."""
        output = self.model(**self.inputs(rows))
        logits = output.logits.flatten(0, 1)
        targets = targets_of(rows)
        self.keep_for_metrics(logits, targets)
        total = auxiliary_loss(output, (targets >= 0).sum())
        for chunk in chunks_of(logits.shape[1], logits, targets, teacher_states):
            some_logits, some_targets, some_states = chunk
            teacher_logits = some_states @ self._teacher.head.T
            total = total + self.chunk_loss.plain(some_logits.float(), some_targets, teacher_logits.float())
        return total

    def validation_sums(self, rows: Tensor) -> Tensor:
        return super().validation_sums(rows) if self._is_fused else NextToken.validation_sums(self, rows)


class DistillationChunk(ChunkLoss):
    def __init__(self, vocab: int, trains_head: bool, temperature: float, weight: float) -> None:
        super().__init__(vocab, trains_head)
        self.temperature = temperature
        self.weight = weight

    def plain(self, logits: Tensor, targets: Tensor, teacher_logits: Tensor) -> Tensor:
        """The same loss, for autograd."""
        teacher_log_probs = (teacher_logits / self.temperature).log_softmax(1)
        soft_log_probs = (logits / self.temperature).log_softmax(1)
        return self._mixed(cross_entropy(logits, targets), soft_log_probs, teacher_log_probs, targets)

    def loss_and_gradient(self, log_probs: Tensor, targets: Tensor, *more: Tensor) -> tuple[Tensor, Tensor]:
        teacher_states, teacher_head = more
        teacher_logits = (teacher_states @ padded_head(teacher_head).T)[:, : len(teacher_head)]
        teacher_log_probs = (teacher_logits.float() / self.temperature).log_softmax(1)
        if self.temperature == 1:
            soft_log_probs = log_probs.clone()  # The cross-entropy's gradient overwrites them.
        else:
            soft_log_probs = (log_probs / self.temperature).log_softmax(1)
        hard_loss, grad_logits = super().loss_and_gradient(log_probs, targets)
        loss = self._mixed(hard_loss, soft_log_probs, teacher_log_probs, targets)
        # The gradient of T² KL is T times the difference of the two softened distributions.
        soft_grad = soft_log_probs.exp_()
        soft_grad[:, : len(teacher_head)] -= teacher_log_probs.exp_()
        return loss, grad_logits.mul_(1 - self.weight).add_(soft_grad, alpha=self.weight * self.temperature)

    def _mixed(
        self, hard_loss: Tensor, soft_log_probs: Tensor, teacher_log_probs: Tensor, targets: Tensor
    ) -> Tensor:
        in_both = soft_log_probs[:, : teacher_log_probs.shape[1]]
        divergences = functional.kl_div(in_both, teacher_log_probs, reduction="none", log_target=True).sum(1)
        soft_loss = divergences.where(targets >= 0, 0).sum()
        return (1 - self.weight) * hard_loss + self.weight * self.temperature**2 * soft_loss
