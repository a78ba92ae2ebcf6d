"""Direct preference optimization (Rafailov et al., 2023), with the sigmoid loss.

A row is packed with pairs: the chosen side of each, and then its rejected side, as two examples. Every pair
weighs the same. A batch has a second plane of the same size beside its ids, which holds the reference's
log-probability of each example's answer, so that a CUDA graph takes both as one input.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from xxhash import xxh3_128_digest

from raytrain.data.loading.scoring import ValidationSet
from raytrain.metrics import Record, of_source
from raytrain.spec import Spec
from raytrain.training.devices import INFERENCE_LOCK, autocast_of, sent_to
from raytrain.training.models.custom_code import has_a_plain_head
from raytrain.training.objectives.base import HeldOut, Objective
from raytrain.training.objectives.custom import auxiliary_loss
from raytrain.training.objectives.fused_loss import chunks_of
from raytrain.training.objectives.next_token import IGNORED, inputs_of, targets_of
from raytrain.types.fast_paths import StepPlan
from raytrain.types.token_flags import NOT_A_TARGET, STARTS_EXAMPLE

# Choosing the answers' positions waits for the device, which only the CPU can afford.
PICKS_ANSWERS_ON = ("cpu",)
_METRICS = ("reward_accuracy", "reward_margin", "reward_chosen", "reward_rejected")
LogProbs = NDArray[np.float32]  # of a row's examples, in their order


class Dpo(Objective):
    validation_size = 2 + len(_METRICS)  # the loss, the pairs and the metrics

    def __init__(self, model: Any, beta: float, precision: str, reference_pass_size: int) -> None:
        """The model must still have its first weights, which are the reference."""
        super().__init__(model)
        self._beta = beta
        self._autocast = partial(autocast_of, precision, model.device)
        self._reference_pass_size = reference_pass_size
        self._has_a_plain_head = has_a_plain_head(model)
        changing = [*(each for each in model.parameters() if each.requires_grad), *model.buffers()]
        self._first_values = [(tensor, tensor.detach().clone()) for tensor in changing]
        self._known: dict[bytes, LogProbs] = {}  # by the hash of a row
        self._unshared: dict[bytes, LogProbs] = {}
        self._step_sums = torch.zeros(self.validation_size, device=model.device)

    @classmethod
    def from_spec(cls, spec: Spec, model: Any, plan: StepPlan, packed: bool, eos_id: int | None) -> Self:
        assert spec.dpo
        # A row's bits may depend on the others in its pass, and those differ after a resume.
        is_repeatable = model.device.type == "cpu" or spec.train.deterministic
        return cls(model, spec.dpo.beta, plan.precision, 1 if is_repeatable else plan.micro_batch_size)

    # On the host

    def prepare(self, batch: NDArray[Any]) -> tuple[NDArray[Any], int | None]:
        completed = self.completed(batch)
        for of_a_worker in self.process_group.gather(self._unshared):
            self._known |= of_a_worker
        self._unshared = {}
        return completed, sum(_examples_in(row) // 2 for row in batch)

    def completed(self, rows: NDArray[Any]) -> NDArray[Any]:
        """The reference scores a row only the first time that it comes."""
        keys = [xxh3_128_digest(row[:-1].tobytes()) for row in rows]  # Its last id is of another row.
        unknown = {key: row for key, row in zip(keys, rows, strict=True) if key not in self._known}
        if unknown:
            scored = dict(zip(unknown, self._score_by_reference(list(unknown.values())), strict=True))
            self._known |= scored
            self._unshared |= scored
        log_probs = np.zeros(rows.shape, np.float32)
        for place, key in zip(log_probs, keys, strict=True):
            place[: len(self._known[key])] = self._known[key]
        return np.stack([rows, log_probs.view(np.int32)], axis=1)

    def _score_by_reference(self, rows: list[NDArray[Any]]) -> list[LogProbs]:
        scored = []
        with INFERENCE_LOCK, self._as_the_reference(), torch.no_grad(), self._autocast():
            for start in range(0, len(rows), self._reference_pass_size):
                some = np.stack(rows[start : start + self._reference_pass_size])
                log_probs, _ = self._log_probs(sent_to(self.model.device, torch.from_numpy(some)))
                scored.append(log_probs)
            whole = torch.cat(scored).cpu().numpy()
        return [values[: _examples_in(row)].copy() for values, row in zip(whole, rows, strict=True)]

    @contextmanager
    def _as_the_reference(self) -> Iterator[None]:
        """Only the values are swapped. With LoRA, the frozen weights therefore need no second copy."""
        was_training = self.training
        current = [tensor.data for tensor, _ in self._first_values]
        try:
            self.eval()
            for tensor, first in self._first_values:
                tensor.data = first
            yield
        finally:
            for (tensor, _), values in zip(self._first_values, current, strict=True):
                tensor.data = values
            self.train(was_training)

    def padded(self, rows: NDArray[Any], size: int) -> NDArray[Any]:
        padding = np.full((size - len(rows), rows.shape[1]), IGNORED, rows.dtype)
        return np.concatenate([rows, padding])

    # On the device

    def forward(self, rows: Tensor) -> Tensor:
        log_probs, output = self._log_probs(rows[:, 0])
        sums = self._sums(rows, log_probs)
        if self.wants_metrics:
            self._step_sums.zero_()
            self.wants_metrics = False
        self._step_sums += sums.detach()  # Few pairs fit in a micro-batch, so all of a step's count.
        return sums[0] + auxiliary_loss(output, sums[1].detach())

    def metrics(self) -> dict[str, Tensor]:
        return dict(zip(_METRICS, self._step_sums[2:] / self._step_sums[1], strict=True))

    def validation_sums(self, rows: Tensor) -> Tensor:
        log_probs, _ = self._log_probs(rows[:, 0])
        return self._sums(rows, log_probs)

    def _sums(self, rows: Tensor, log_probs: Tensor) -> Tensor:
        """Over the pairs, in the order of `validation_size`."""
        ids = rows[:, 0]
        reference = rows[:, 1, : log_probs.shape[1]].int().view(torch.float32)
        rewards = self._beta * (log_probs - reference)
        chosen, rejected = rewards.view(len(ids), -1, 2).unbind(2)
        is_pair = _summed_by_example(ids, targets_of(ids) != IGNORED)[:, ::2] > 0
        margins = chosen - rejected
        values = [-functional.logsigmoid(margins), is_pair, margins > 0, margins, chosen, rejected]
        return torch.stack([each.float() for each in values]).where(is_pair, 0).sum((1, 2))

    def _log_probs(self, ids: Tensor) -> tuple[Tensor, Any]:
        """Of each example's answer, with a column for each example that a row could hold; and the output."""
        inputs = inputs_of(ids, packed=True, sparse=self.has_sparse_attention and self.training)
        targets = targets_of(ids)
        if self._has_a_plain_head:
            output = self.model.base_model(**inputs)
            of_tokens = self._log_probs_in_chunks(output.last_hidden_state.flatten(0, 1), targets)
        else:
            output = self.model(**inputs)
            of_tokens = _of_targets(output.logits.flatten(0, 1), targets)
        return _summed_by_example(ids, of_tokens), output

    def _log_probs_in_chunks(self, states: Tensor, targets: Tensor) -> Tensor:
        """A token's gradient depends on its whole pair, so the backward pass computes the logits again."""
        head = self.model.get_output_embeddings().weight
        places = torch.arange(len(targets), device=targets.device)
        if states.device.type in PICKS_ANSWERS_ON:
            places = places[targets != IGNORED]
        chunks = list(chunks_of(len(head), states[places], targets[places]))
        project = _projected
        if len(chunks) > 1 and torch.is_grad_enabled():
            project = partial(checkpoint, _projected, use_reentrant=False, preserve_rng_state=False)
        picked = torch.cat([project(some, head, some_targets) for some, some_targets in chunks])
        return picked.new_zeros(len(targets)).index_copy(0, places, picked)

    def validation_metrics(
        self, kind: HeldOut, sets: Sequence[ValidationSet], sums: Sequence[Sequence[float]]
    ) -> Record:
        record = _means(kind, [sum(each) for each in zip(*sums, strict=True)])
        if len(sets) > 1:
            for source, of_a_source in zip(sets, sums, strict=True):
                for name, value in _means(kind, of_a_source).items():
                    record[of_source(name, source.name)] = value
        return record


def _means(kind: HeldOut, sums: Sequence[float]) -> Record:
    loss, pairs, right, margin, *_ = sums
    return {
        f"{kind}_loss": loss / pairs,
        f"{kind}_reward_accuracy": right / pairs,
        f"{kind}_reward_margin": margin / pairs,
    }


def _projected(states: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    return _of_targets(functional.linear(states, head), targets)


def _of_targets(logits: Tensor, targets: Tensor) -> Tensor:
    """The log-probability of each target, and 0 where there is none."""
    return -functional.cross_entropy(logits.float(), targets, ignore_index=IGNORED, reduction="none")


def _summed_by_example(ids: Tensor, of_tokens: Tensor) -> Tensor:
    """The result has an even number of columns, so that they fall into pairs."""
    starts = (ids[:, :-1].clamp(min=0) & STARTS_EXAMPLE) > 0
    columns = starts.shape[1] + starts.shape[1] % 2
    examples = (starts.cumsum(1) - 1).clamp(min=0)
    sums = torch.zeros((len(ids), columns), device=ids.device)
    return sums.scatter_add(1, examples, of_tokens.float().view_as(examples))


def _examples_in(row: NDArray[Any]) -> int:
    """Those that have an answer. The filler at a row's end has none."""
    targets = np.flatnonzero((row >= 0) & (row < NOT_A_TARGET))
    return int(np.count_nonzero(row[: targets[-1]] & STARTS_EXAMPLE)) if len(targets) else 0
