"""Fits a spec to the GPUs: its micro-batch, its share, and what it takes to fit at all."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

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
class _Need:
    """A worker's memory on one kind of card: the estimate, scaled to what a proof measured there."""

    spec: Spec
    card_bytes: int
    measure: Measure | None

    @classmethod
    def on(cls, machine: MachineType, spec: Spec, measures: Sequence[Measure]) -> "_Need":
        train = spec.train.model_copy(update={"precision": cost.gpu_precision(spec, machine.capability)})
        measure = next((each for each in measures if each.card == machine.gpu_type), None)
        return cls(spec.model_copy(update={"train": train}), machine.gpu_bytes or ASSUMED_GPU_BYTES, measure)

    @property
    def room(self) -> int:
        share = self.spec.resources.gpu
        return int(self.card_bytes * min(USABLE_GPU_MEMORY, 1 if share == "auto" else share))

    @property
    def least(self) -> int:
        return self.of(cost.micro_batch_size(self.spec, 0))

    def of(self, micro_batch: int) -> int:
        tensors = float(cost.gpu_bytes(self.spec, micro_batch) - cost.CUDA_CONTEXT_BYTES)
        if measure := self.measure:
            peak = MEASURED_SPARE * measure.peak_bytes
            scale = peak / (cost.gpu_bytes(self.spec, measure.micro_batch) - cost.CUDA_CONTEXT_BYTES)
            # The weights do not shrink with the micro-batch, so a saving counts only from there up.
            tensors = (
                scale * tensors if micro_batch >= measure.micro_batch else min(peak, max(1, scale) * tensors)
            )
        return cost.CUDA_CONTEXT_BYTES + int(tensors)

    def micro_batch(self) -> int:
        sizes = range(1, cost.worker_batch_size(self.spec) + 1)
        fitting = bisect_right(sizes, min(self.room, self.card_bytes - DESKTOP_BYTES), key=self.of)
        return cost.micro_batch_size(self.spec, fitting * cost.sequence_bytes(self.spec))


def suitable(spec: Spec, machines: Sequence[MachineType]) -> list[MachineType]:
    wanted = spec.resources.gpu_type
    return [machine for machine in machines if machine.gpus and has_type(machine.gpu_type or "", wanted)]


def with_remedies(spec: Spec) -> list[Spec]:
    """As it is, then with the fused loss, then with recomputation too. None changes what is learnt."""
    specs = [spec]
    for name, may in (
        ("fused_loss", spec.train.fused_loss == "auto" and not spec.factories),
        ("activation_checkpointing", not (spec.train.activation_checkpointing or spec.model.factory)),
    ):
        if may:
            specs.append(spec.model_copy(update={"train": specs[-1].train.model_copy(update={name: True})}))
    return specs


def fit_to_gpus(
    spec: Spec, machines: Sequence[MachineType], measures: Sequence[Measure], strict: bool
) -> int:
    """Resolves the spec for the smallest card that it can take. Returns each worker's bytes there."""
    resources = spec.resources
    if resources.cpus == "auto":
        resources.cpus = 0
    cards = _cards(spec, machines)
    for remedied in with_remedies(spec):
        needs = [(card, _Need.on(card, remedied, measures)) for card in cards]
        roomy = [(card, need) for card, need in needs if card.gpu_bytes is None or need.least <= need.room]
        if sum(card.count * card.gpus for card, _ in roomy) >= resources.workers:
            break
    else:
        if strict:
            raise _too_large(spec, [need for _, need in needs], len(roomy))
        remedied, roomy = (
            spec,
            [max(((card, _Need.on(card, spec, measures)) for card in cards), key=lambda pair: pair[1].room)],
        )
    if strict and (cores := resources.cpus):
        places = sum(card.count * min(card.gpus, card.cpus // cores) for card, _ in roomy)
        if places < resources.workers:
            raise SpecError.at(
                ("resources", "cpus"), f"the GPU nodes cannot give each worker {cores:,} cores"
            )
    need = min((need for _, need in roomy), key=lambda need: need.card_bytes)
    spec.train = remedied.train
    spec.train.micro_batch_size = micro_batch = need.micro_batch()
    if resources.gpu == "auto":
        share = max(cost.gpu_load(spec), need.of(micro_batch) / need.card_bytes)
        resources.gpu = min(1.0, math.ceil(share / cost.MIN_GPU_SHARE) * cost.MIN_GPU_SHARE)
    return min(need.of(micro_batch), int(min(resources.gpu, USABLE_GPU_MEMORY) * need.card_bytes))


def _cards(spec: Spec, machines: Sequence[MachineType]) -> list[MachineType]:
    resources = spec.resources
    if not any(machine.gpus for machine in machines):
        key = "gpu_type" if resources.gpu == "auto" else "gpu"
        raise SpecError.at(("resources", key), "asks for a GPU, but the cluster has none and can get none")
    if not (cards := suitable(spec, machines)):
        kinds = ", ".join(sorted({machine.gpu_type or "unnamed" for machine in machines if machine.gpus}))
        raise SpecError.at(("resources", "gpu_type"), f"the cluster has no such GPU; it has: {kinds}")
    if (gpus := sum(card.count * card.gpus for card in cards)) < resources.workers:
        raise SpecError.at(
            ("resources", "workers"),
            f"asks for {resources.workers:,} GPUs at once, but the cluster can have {gpus:,} at most",
        )
    return cards


def _too_large(spec: Spec, needs: Sequence[_Need], roomy: int) -> SpecError:
    """The needs are those with every remedy."""
    need, share = max(needs, key=lambda need: need.room), spec.resources.gpu
    needed = f"a worker needs about {fmt.gibibytes(need.least)}"
    if roomy:
        message = f"{needed}, and the cluster has fewer than {spec.resources.workers:,} such GPUs"
        return SpecError.at(("resources", "workers"), message)
    has = f"the largest GPU has {fmt.gibibytes(need.card_bytes)}, and it gets {fmt.gibibytes(need.room)}"
    if need.of(1) <= need.room:
        return SpecError.at(("train", "micro_batch_size"), f"{needed}, but {has}. Lower it, or leave it out")
    if share != "auto" and need.of(1) <= USABLE_GPU_MEMORY * need.card_bytes:
        return SpecError.at(("resources", "gpu"), f"{needed}, but {has}. Raise it, or leave it out")
    return SpecError.at(("model",), f"{needed}, but {has}. `raytrain plan` says what would help")
