"""What to ask of the autoscaler."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from raytrain.scheduling.ledger import WHOLE, has_type, parts
from raytrain.scheduling.snapshot import Node, ResourceBundle
from raytrain.types.runs import Demand, Slot
from raytrain.types.status import MachineType

MAX_NEW_WORKERS = 1000


def demand_for(
    nodes: Sequence[Node], taken: Iterable[Slot], unplaced: Sequence[Demand]
) -> list[ResourceBundle]:
    """Ray wants the total that the cluster must hold, so what is in use is asked for as well.

    Shares are packed here and asked for as whole GPUs, because Ray would add up fractions that no
    single device can hold.
    """
    wanted = list(_packed([demand for demand in unplaced if not demand.host]))
    if not wanted:
        return []
    slots = list(taken)
    bundles = [ResourceBundle(slot.cpus, 0, None, slot.memory_bytes) for slot in slots if slot.cpus]
    if any(bundle.gpus for bundle in wanted):
        busy = Counter[tuple[str, int | None]]()  # the host memory that goes with each GPU
        for slot in slots:
            busy[slot.node, slot.device] += 0 if slot.cpus else slot.memory_bytes
        bundles += [
            ResourceBundle(0, 1, None, busy[node.id, device.index])
            for node in nodes
            for device in node.devices
            if (node.id, device.index) in busy
            or node.drained
            or device.drained
            or _is_half_taken(device.foreign_bytes, device.memory_bytes)
        ]
    return bundles + [ResourceBundle(node.cpus, 0) for node in nodes if node.drained and node.cpus] + wanted


def _is_half_taken(foreign_bytes: int, memory_bytes: int | None) -> bool:
    return memory_bytes is not None and 2 * foreign_bytes > memory_bytes


def _packed(demands: Sequence[Demand]) -> Iterable[ResourceBundle]:
    room: dict[tuple[str | None, float], int] = {}  # on the last device opened for each share
    count = 0
    for demand in demands:
        if count >= MAX_NEW_WORKERS:
            return
        kind = (demand.gpu_type, demand.gpu)
        needed = parts(demand.gpu)
        if demand.gpu and demand.workers == demand.cards == 1 and not demand.cpus:
            if room.get(kind, 0) >= needed:
                room[kind] -= needed
                continue
            room[kind] = WHOLE - needed
        count += demand.workers
        yield from [
            ResourceBundle(demand.cpus, demand.cards * (demand.gpu > 0), demand.gpu_type, demand.memory_bytes)
        ] * demand.workers


def _room_on(node: MachineType) -> tuple[float, float, float]:
    return node.cpus, node.gpus, math.inf if node.memory_bytes is None else node.memory_bytes


def nodes_for(
    demand: Sequence[ResourceBundle],
    up: Sequence[MachineType],
    launchable: Sequence[MachineType],
    max_new: int,
) -> tuple[list[int], list[MachineType]]:
    """Which of the nodes that are up to keep, and which to add, to hold as much of the demand as can be.

    Ray's autoscaler ignores a request altogether if any part of it cannot be met.
    """
    nodes = list(up)
    left = {kind: kind.count for kind in launchable}
    room = list(map(_room_on, nodes))
    used: set[int] = set()
    no_room: set[ResourceBundle] = set()

    def holds(bundle: ResourceBundle, node: MachineType, cpus: float, gpus: float, memory: float) -> bool:
        fits = cpus >= bundle.cpus and gpus >= bundle.gpus and memory >= bundle.memory_bytes
        return fits and has_type(node.gpu_type or "", bundle.gpu_type)

    for bundle in (bundle for bundle in demand if bundle not in no_room):
        index = next((i for i, node in enumerate(nodes) if holds(bundle, node, *room[i])), len(nodes))
        if index == len(nodes):
            kinds = [kind for kind in left if left[kind] and holds(bundle, kind, *_room_on(kind))]
            if not kinds or len(nodes) - len(up) >= max_new:
                no_room.add(bundle)
                continue
            smallest = min(kinds, key=lambda kind: (kind.gpus, kind.cpus))
            left[smallest] -= 1
            nodes.append(smallest)
            room.append(_room_on(smallest))
        used.add(index)
        cpus, gpus, memory = room[index]
        room[index] = cpus - bundle.cpus, gpus - bundle.gpus, memory - bundle.memory_bytes
    return sorted(index for index in used if index < len(up)), nodes[len(up) :]
