"""The scheduler's picture of the machines, for `status` and for admitting specs."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from raytrain.runtime.cluster.machines import Machine
from raytrain.store.attempts import OpenAttempt
from raytrain.types.runs import Slot
from raytrain.types.status import MachineType, WorkerStatus


def workers_of(machines: Sequence[Machine], attempts: Sequence[OpenAttempt]) -> list[WorkerStatus]:
    held: defaultdict[tuple[str, int | None], Counter[str]] = defaultdict(Counter)
    granted = Counter[tuple[str, int | None]]()
    for attempt in attempts:
        for slot in attempt.slots:
            granted[slot.node, None] += slot.memory_bytes
            if slot.cpus:
                held[slot.node, None][attempt.id.run] += slot.cpus
            if slot.device is not None:
                granted[slot.node, slot.device] += slot.gpu_bytes
                held[slot.node, slot.device][attempt.id.run] += slot.share  # type: ignore[assignment]
    workers = []
    for machine in machines:
        node = machine.node
        for device in machine.allowed:
            runs = held[node.id, device.index]
            workers.append(
                WorkerStatus(
                    node=node.id,
                    host=machine.host,
                    device=f"gpu:{device.index}",
                    kind=device.kind,
                    capacity=1,
                    allocated=round(runs.total(), 4),
                    state=_state(node.drained or device.drained, runs),
                    runs=list(runs),
                    memory_bytes=device.memory_bytes,
                    foreign_bytes=device.foreign_bytes if device.memory_bytes else None,
                    allocated_bytes=granted[node.id, device.index],
                    fault=device.fault,
                    others=list(device.others),
                )
            )
        if machine.total_cpus:
            runs = held[node.id, None]
            workers.append(
                WorkerStatus(
                    node=node.id,
                    host=machine.host,
                    device="cpu",
                    kind="CPU",
                    capacity=machine.total_cpus,
                    allocated=runs.total(),
                    state=_state(node.drained, runs),
                    runs=list(runs),
                    memory_bytes=node.memory_bytes,
                    foreign_bytes=None if node.memory_bytes is None else node.foreign_bytes,
                    allocated_bytes=granted[node.id, None],
                )
            )
    return workers


def _state(drained: bool, runs: Counter[str]) -> Literal["idle", "busy", "drained"]:
    return "drained" if drained else "busy" if runs else "idle"


def machine_types_of(machines: Sequence[Machine], launchable: Sequence[MachineType]) -> list[MachineType]:
    """The machines that are up, and as many more as the autoscaler may start."""
    up = Counter[MachineType]()
    for machine in machines:
        kinds = Counter((d.kind, d.memory_bytes, d.capability) for d in machine.allowed if not d.fault)
        for (kind, gpu_bytes, capability), gpus in kinds.items() or [((None, None, None), 0)]:
            memory = machine.node.memory_bytes
            up[MachineType(machine.total_cpus, gpus, kind, gpu_bytes, 1, memory, capability)] += 1
    return [*(replace(machine_type, count=count) for machine_type, count in up.items()), *launchable]


def describe(slots: Sequence[Slot], machines: Sequence[Machine]) -> str:
    hosts = {machine.node.id: machine.host for machine in machines}
    return ", ".join(
        f"{hosts[slot.node]} ({slot.cpus} core{'s' * (slot.cpus != 1)})"
        if slot.device is None
        else f"{hosts[slot.node]} ({slot.share:.0%} of GPU {slot.device})"
        for slot in slots
    )
