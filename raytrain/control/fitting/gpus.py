"""Fits a spec to the GPUs: its micro-batch, its share, and what it takes to fit at all."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from raytrain.errors import SpecError
from raytrain.scheduling.ledger import has_type
from raytrain.spec import Spec, cost
from raytrain.store.proofs import Measure
from raytrain.types.status import MachineType
from raytrain.utils import formatting as fmt

ASSUMED_GPU_BYTES = 24 * cost.GIB  # for logical GPUs, and for machines that have not started yet
USABLE_GPU_MEMORY = 0.9
DESKTOP_BYTES = int(2.5 * cost.GIB)  # that a micro-batch of `auto` leaves to other programs
MEASURED_SPARE = 1.1


@dataclass(frozen=True)
class _MemoryNeed:
    """A worker's memory on one kind of card: the estimate, scaled to what a proof measured there."""

    spec: Spec
    card: MachineType
    measure: Measure | None

    @classmethod
    def on(cls, card: MachineType, spec: Spec, measures: Sequence[Measure]) -> Self:
        measure = next((each for each in measures if each.card == card.gpu_type), None)
        return cls(_with_train(spec, precision=cost.gpu_precision(spec, card.capability)), card, measure)

    @property
    def card_bytes(self) -> int:
        return self.card.gpu_bytes or ASSUMED_GPU_BYTES

    @property
    def room(self) -> int:
        share = self.spec.resources.gpu
        return int(self.card_bytes * min(USABLE_GPU_MEMORY, 1 if share == "auto" else share))

    @property
    def least(self) -> int:
        """With the spec's own micro-batch, or else with one sequence at a time."""
        return self.of(cost.micro_batch_size(self.spec, 0))

    @property
    def may_fit(self) -> bool:
        """A card of unknown size is given the benefit of the doubt."""
        return self.card.gpu_bytes is None or self.least <= self.room

    def of(self, micro_batch: int) -> int:
        tensors = float(cost.gpu_bytes(self.spec, micro_batch) - cost.CUDA_CONTEXT_BYTES)
        if self.measure:
            peak = MEASURED_SPARE * self.measure.peak_bytes
            estimated_peak = cost.gpu_bytes(self.spec, self.measure.micro_batch) - cost.CUDA_CONTEXT_BYTES
            scale = peak / estimated_peak
            if micro_batch >= self.measure.micro_batch:
                tensors = scale * tensors
            else:  # The weights do not shrink with the micro-batch, so a measured saving may not hold here.
                tensors = min(peak, max(1, scale) * tensors)
        return cost.CUDA_CONTEXT_BYTES + int(tensors)

    def micro_batch(self) -> int:
        sizes = range(1, cost.worker_batch_size(self.spec) + 1)
        fitting = bisect_right(sizes, min(self.room, self.card_bytes - DESKTOP_BYTES), key=self.of)
        return cost.micro_batch_size(self.spec, fitting * cost.sequence_bytes(self.spec))


def suitable(spec: Spec, machines: Sequence[MachineType]) -> list[MachineType]:
    wanted = spec.resources.gpu_type
    return [machine for machine in machines if machine.gpus and has_type(machine.gpu_type or "", wanted)]


def _with_train(spec: Spec, **changes: object) -> Spec:
    return spec.model_copy(update={"train": spec.train.model_copy(update=changes)})


def with_remedies(spec: Spec) -> list[Spec]:
    """As it is, then with the fused loss, then with activation checkpointing too. None changes the result."""
    specs = [spec]
    if spec.train.fused_loss == "auto" and spec.may_fuse_loss:
        specs.append(_with_train(specs[-1], fused_loss=True))
    if not (spec.train.activation_checkpointing or spec.model.has_a_factory):
        specs.append(_with_train(specs[-1], activation_checkpointing=True))
    return specs


def fit_to_gpus(
    spec: Spec, machines: Sequence[MachineType], measures: Sequence[Measure], strict: bool
) -> int:
    """Resolves the spec for the smallest card that it can take. Returns each worker's bytes there."""
    resources = spec.resources
    if resources.cpus == "auto":
        resources.cpus = 0
    remedied, needs = _first_that_fits(spec, _cards(spec, machines), measures, strict)
    cores = resources.cpus
    if strict and cores:
        places = sum(need.card.count * min(need.card.gpus, need.card.cpus // cores) for need in needs)
        if places < resources.least_workers:
            raise SpecError.at(
                ("resources", "cpus"), f"the GPU nodes cannot give each worker {cores:,} cores"
            )
    need = min(needs, key=lambda need: need.card_bytes)
    micro_batch = need.micro_batch()
    spec.train = remedied.train
    spec.train.micro_batch_size = micro_batch
    if resources.gpu == "auto":
        share = max(cost.gpu_load(spec), need.of(micro_batch) / need.card_bytes)
        resources.gpu = min(1.0, math.ceil(share / cost.MIN_GPU_SHARE) * cost.MIN_GPU_SHARE)
    return min(need.of(micro_batch), int(min(resources.gpu, USABLE_GPU_MEMORY) * need.card_bytes))


def _first_that_fits(
    spec: Spec, cards: Sequence[MachineType], measures: Sequence[Measure], strict: bool
) -> tuple[Spec, list[_MemoryNeed]]:
    """The spec with as few remedies as give it enough GPUs, and its need on each card that it fits."""
    for remedied in with_remedies(spec):
        needs = [_MemoryNeed.on(card, remedied, measures) for card in cards]
        fitting = [need for need in needs if need.may_fit]
        if sum(need.card.count * need.card.gpus for need in fitting) >= spec.resources.least_workers:
            return remedied, fitting
    if strict:
        raise _too_large(spec, needs, fits_some=bool(fitting))
    plain_needs = [_MemoryNeed.on(card, spec, measures) for card in cards]
    return spec, [max(plain_needs, key=lambda need: need.room)]


def _cards(spec: Spec, machines: Sequence[MachineType]) -> list[MachineType]:
    resources = spec.resources
    if not any(machine.gpus for machine in machines):
        key = "gpu_type" if resources.gpu == "auto" else "gpu"
        raise SpecError.at(("resources", key), "asks for a GPU, but the cluster has none and can get none")
    cards = suitable(spec, machines)
    if not cards:
        kinds = ", ".join(sorted({machine.gpu_type or "unnamed" for machine in machines if machine.gpus}))
        raise SpecError.at(("resources", "gpu_type"), f"the cluster has no such GPU; it has: {kinds}")
    gpus = sum(card.count * card.gpus for card in cards)
    if gpus < resources.least_workers:
        raise SpecError.at(
            ("resources", "workers"),
            f"asks for {resources.least_workers:,} GPUs at once, but the cluster can have {gpus:,} at most",
        )
    return cards


def _too_large(spec: Spec, needs: Sequence[_MemoryNeed], fits_some: bool) -> SpecError:
    """The needs are those with every remedy."""
    need = max(needs, key=lambda need: need.room)
    share = spec.resources.gpu
    needed = f"a worker needs about {fmt.gibibytes(need.least)}"
    if fits_some:
        message = f"{needed}, and the cluster has fewer than {spec.resources.least_workers:,} such GPUs"
        return SpecError.at(("resources", "workers"), message)
    has = f"the largest GPU has {fmt.gibibytes(need.card_bytes)}, and it gets {fmt.gibibytes(need.room)}"
    if need.of(1) <= need.room:
        return SpecError.at(("train", "micro_batch_size"), f"{needed}, but {has}. Lower it, or leave it out")
    if share != "auto" and need.of(1) <= USABLE_GPU_MEMORY * need.card_bytes:
        return SpecError.at(("resources", "gpu"), f"{needed}, but {has}. Raise it, or leave it out")
    return SpecError.at(("model",), f"{needed}, but {has}. `raytrain plan` says what would help")
