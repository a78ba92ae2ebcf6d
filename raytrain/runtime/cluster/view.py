"""Builds the cluster view, which `raytrain status` shows and against which specs are admitted."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from raytrain.runtime.cluster.machines import Machine
from raytrain.scheduling.snapshot import Device
from raytrain.store.attempts import OpenAttempt
from raytrain.types.runs import Slot
from raytrain.types.status import MachineType, WorkerStatus
from raytrain.utils import formatting as fmt


@dataclass
class _Allocation:
    """What is granted of one GPU, or of one node's cores and host memory."""

    by_run: dict[str, float] = field(default_factory=dict)  # Each run's share of the GPU, or its cores.
    memory_bytes: int = 0

    def add(self, run_id: str, amount: float) -> None:
        self.by_run[run_id] = self.by_run.get(run_id, 0) + amount

    @property
    def total(self) -> float:
        return sum(self.by_run.values())


def worker_statuses(machines: Sequence[Machine], attempts: Sequence[OpenAttempt]) -> list[WorkerStatus]:
    """Returns one row for each GPU, and one for each node's cores."""
    allocations = _allocations_of(attempts)
    statuses = []
    for machine in machines:
        for device in machine.allowed_devices:
            statuses.append(_gpu_status(machine, device, allocations[machine.node.id, device.index]))
        if machine.total_cpus:
            statuses.append(_cpu_status(machine, allocations[machine.node.id, None]))
    return statuses


def _allocations_of(attempts: Sequence[OpenAttempt]) -> defaultdict[tuple[str, int | None], _Allocation]:
    """The key is a node and a GPU's index, or None for the node's cores and host memory."""
    allocations = defaultdict[tuple[str, int | None], _Allocation](_Allocation)
    for attempt in attempts:
        for slot in attempt.slots:
            host = allocations[slot.node, None]
            host.memory_bytes += slot.memory_bytes
            if slot.cpus:
                host.add(attempt.id.run, slot.cpus)
            if slot.device is not None:
                gpu = allocations[slot.node, slot.device]
                gpu.memory_bytes += slot.gpu_bytes
                gpu.add(attempt.id.run, slot.share)
    return allocations


def _gpu_status(machine: Machine, device: Device, allocation: _Allocation) -> WorkerStatus:
    return WorkerStatus(
        node=machine.node.id,
        host=machine.host,
        device=f"gpu:{device.index}",
        kind=device.kind,
        capacity=1,
        allocated=round(allocation.total, 4),
        state=_state_of(allocation, is_drained=machine.node.drained or device.drained),
        runs=list(allocation.by_run),
        memory_bytes=device.memory_bytes,
        foreign_bytes=device.foreign_bytes if device.memory_bytes else None,
        allocated_bytes=allocation.memory_bytes,
        fault=device.fault,
        others=list(device.others),
    )


def _cpu_status(machine: Machine, allocation: _Allocation) -> WorkerStatus:
    node = machine.node
    return WorkerStatus(
        node=node.id,
        host=machine.host,
        device="cpu",
        kind="CPU",
        capacity=machine.total_cpus,
        allocated=allocation.total,
        state=_state_of(allocation, is_drained=node.drained),
        runs=list(allocation.by_run),
        memory_bytes=node.memory_bytes,
        foreign_bytes=None if node.memory_bytes is None else node.foreign_bytes,
        allocated_bytes=allocation.memory_bytes,
    )


def _state_of(allocation: _Allocation, *, is_drained: bool) -> Literal["idle", "busy", "drained"]:
    if is_drained:
        return "drained"
    return "busy" if allocation.by_run else "idle"


def machine_types_of(machines: Sequence[Machine], launchable: Sequence[MachineType]) -> list[MachineType]:
    """Returns the types of the running machines, and then those that the autoscaler may still start."""
    counts = Counter[MachineType]()
    for machine in machines:
        counts.update(_types_of(machine))
    running = [replace(machine_type, count=count) for machine_type, count in counts.items()]
    return [*running, *launchable]


def _types_of(machine: Machine) -> list[MachineType]:
    """A machine with several models of GPU has one type for each."""
    without_gpus = MachineType(
        cpus=machine.total_cpus,
        gpus=0,
        gpu_type=None,
        gpu_bytes=None,
        count=1,
        memory_bytes=machine.node.memory_bytes,
    )
    gpu_counts = Counter(
        (device.kind, device.memory_bytes, device.capability)
        for device in machine.allowed_devices
        if not device.fault
    )
    if not gpu_counts:
        return [without_gpus]
    return [
        replace(without_gpus, gpus=gpus, gpu_type=kind, gpu_bytes=gpu_bytes, capability=capability)
        for (kind, gpu_bytes, capability), gpus in gpu_counts.items()
    ]


def describe_slots(slots: Sequence[Slot], machines: Sequence[Machine]) -> str:
    """Says where an attempt runs, as in "box (50% of GPU 0)"."""
    hosts = {machine.node.id: machine.host for machine in machines}
    return ", ".join(f"{hosts[slot.node]} ({_describe_grant(slot)})" for slot in slots)


def _describe_grant(slot: Slot) -> str:
    if slot.device is None:
        return fmt.plural(slot.cpus, "core")
    return f"{slot.share:.0%} of GPU {slot.device}"
