"""The usual objective: the cross-entropy of each next token, in rows of `seq_len + 1` flagged ids."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from raytrain.errors import BadInput
from raytrain.metrics import Record, of_source
from raytrain.training.fast.attention import mask_of
from raytrain.training.objectives.base import HeldOut, Objective
from raytrain.training.objectives.token_metrics import TokenMetrics, accuracy_and_entropy, in_chunks
from raytrain.types.fast_paths import StepPlan
from raytrain.types.token_flags import ID_BITS, NOT_A_TARGET, STARTS_EXAMPLE

if TYPE_CHECKING:
    from raytrain.data.loading.scoring import ValidationSet
    from raytrain.spec import Spec

IGNORED = -1  # stands for the target at a position that has no loss


def targets_of(rows: Tensor) -> Tensor:
    targets = rows[:, 1:].flatten().clamp(min=IGNORED)
    return targets.where(targets < NOT_A_TARGET, IGNORED)


def inputs_of(rows: Tensor, packed: bool, sparse: bool = False) -> dict[str, Any]:
    """In packed rows, each example counts its positions from 0 and attends only to itself."""
    flagged = rows[:, :-1].clamp(min=0)
    inputs = {"input_ids": flagged & ID_BITS, "use_cache": False}
    if not packed:
        return inputs
    columns = torch.arange(flagged.shape[1], device=rows.device)
    starts = columns.where((flagged & STARTS_EXAMPLE) > 0, 0).cummax(1).values
    return inputs | {"position_ids": columns - starts, "attention_mask": mask_of(starts, sparse)}


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")


class NextToken(Objective):
    """A subclass that trains on another function of the logits needs only `training_loss`."""

    validation_size = 3  # the loss, the targets that were the likeliest, and the entropy

    def __init__(self, model: Any, packed: bool = False, masked_id: int | None = None) -> None:
        """The token after `masked_id` is no target."""
        super().__init__(model)
        self._packed = packed
        self._masked_id = masked_id
        self._counts_targets = packed
        self._token_metrics = TokenMetrics()

    @classmethod
    def from_spec(cls, spec: "Spec", model: Any, plan: StepPlan, packed: bool, eos_id: int | None) -> Self:
        end_token = None
        if spec.train.mask_end_tokens:
            end_token = model.config.eos_token_id if eos_id is None else eos_id
            if not isinstance(end_token, int):
                raise BadInput("train.mask_end_tokens needs a tokenizer, or model.config.eos_token_id")
        objective = cls(model, packed, masked_id=end_token)
        # A transform may take the loss off some tokens, and the last batch of the last epoch is not full.
        objective._counts_targets |= bool(spec.data.transform or spec.train.epochs)
        return objective

    @property
    def compile_key(self) -> tuple[object, ...]:
        return type(self), self._packed

    def prepare(self, batch: NDArray[Any]) -> tuple[NDArray[Any], int | None]:
        if self._masked_id is not None:
            batch = batch.copy()
            follows_the_masked_id = (batch[:, :-1] & ID_BITS) == self._masked_id
            batch[:, 1:][follows_the_masked_id] |= NOT_A_TARGET
        elif not self._counts_targets:
            return batch, None
        return batch, int((batch[:, 1:] < NOT_A_TARGET).sum())

    def inputs(self, rows: Tensor) -> dict[str, Any]:
        # Sparse attention needs compiled code, which runs only in training mode.
        return inputs_of(rows, self._packed, sparse=self.has_sparse_attention and self.training)

    def forward(self, rows: Tensor) -> Tensor:
        logits = self.model(**self.inputs(rows)).logits.flatten(0, 1)
        targets = targets_of(rows)
        self.keep_for_metrics(logits, targets)
        logits = logits.float()  # Rebinding the name frees the 16-bit logits before the loss takes memory.
        return self.training_loss(logits, targets)

    def training_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Summed over the targets that are not `IGNORED`."""
        return cross_entropy(logits, targets)

    def keep_for_metrics(self, states: Tensor, targets: Tensor, head: Tensor | None = None) -> None:
        """Only a step's first micro-batch is kept."""
        if self.wants_metrics:
            self._token_metrics.keep(states, targets, head)
            self.wants_metrics = False

    def metrics(self) -> dict[str, Tensor]:
        return self._token_metrics.compute()

    def padded(self, rows: NDArray[Any], size: int) -> NDArray[Any]:
        padding = np.full((size - len(rows), rows.shape[1]), IGNORED, rows.dtype)
        return np.concatenate([rows, padding])

    def validation_sums(self, rows: Tensor) -> Tensor:
        """Always of the cross-entropy, so that runs with different training losses can be compared."""
        logits = self.model(**self.inputs(rows)).logits.detach().flatten(0, 1).float()
        targets = targets_of(rows)
        parts = [
            accuracy_and_entropy(chunk.log_softmax(1), chunk_targets)
            for chunk, chunk_targets in in_chunks(logits, targets)
        ]
        return torch.cat([cross_entropy(logits, targets)[None], torch.stack(parts).sum(0)])

    def validation_metrics(
        self, kind: HeldOut, sets: Sequence["ValidationSet"], sums: Sequence[Sequence[float]]
    ) -> Record:
        losses, correct, entropies = zip(*sums, strict=True)
        record = _loss_metrics(kind, sets, sum(losses))
        if kind == "val":
            targets = sum(each.targets for each in sets)
            record["val_accuracy"] = sum(correct) / targets
            record["val_entropy"] = sum(entropies) / targets
        if len(sets) > 1:
            for source, loss in zip(sets, losses, strict=True):
                for name, value in _loss_metrics(kind, [source], loss).items():
                    record[of_source(name, source.name)] = value
        return record


def _loss_metrics(kind: HeldOut, sets: Sequence["ValidationSet"], nats: float) -> Record:
    record: Record = {f"{kind}_loss": nats / sum(each.targets for each in sets)}
    if all(each.text_bytes for each in sets):
        record[f"{kind}_bpb"] = nats / math.log(2) / sum(each.text_bytes for each in sets)
    return record
