"""What is free on each node and each device. Ray only sums fractions, so this is kept here."""

import math
from bisect import bisect_left, insort
from collections.abc import Collection, Iterable, Sequence
from copy import copy

from raytrain.scheduling.snapshot import Device, Node
from raytrain.types.runs import Demand, Slot

WHOLE = 10_000  # shares are counted in these parts of a device, so that sums are exact
IN_USE_BYTES = 5 * 2**29  # Other programs that hold more of a GPU than a desktop does are computing on it.


def parts(share: float) -> int:
    # Rounded down, so that three thirds fit.
    return max(1, int(share * WHOLE + 1e-6))


def has_type(kind: str, wanted: str | None) -> bool:
    return wanted is None or wanted.lower() in kind.lower()


class Ledger:
    def __init__(self, nodes: Iterable[Node], *, count_foreign: bool = True) -> None:
        open_nodes = [node for node in nodes if not node.drained and not node.closed]
        self._devices: list[tuple[str, Device]] = [
            (node.id, device) for node in open_nodes for device in node.devices if not device.drained
        ]
        self._positions = {(node, device.index): i for i, (node, device) in enumerate(self._devices)}
        self._positions_by_node = {
            node.id: [self._positions[node.id, each.index] for each in node.devices if not each.drained]
            for node in open_nodes
        }
        self._has_gpus = {node.id: bool(node.devices) for node in open_nodes}
        self._hosts = {node.id: node.host for node in open_nodes}
        self._cpus = {node.id: node.cpus for node in open_nodes}
        # A worker on a real GPU keeps a core busy, even if it reserves none.
        self._feeders = {node.id: max(node.cpus, len(node.devices)) for node in open_nodes}
        self._memory = {
            node.id: math.inf
            if node.memory_bytes is None
            else node.memory_bytes - count_foreign * node.foreign_bytes
            for node in open_nodes
        }
        self._parts = [WHOLE] * len(self._devices)
        self._bytes = [
            (device.memory_bytes or 0) - count_foreign * device.foreign_bytes for _, device in self._devices
        ]
        self._fullest_first = [(WHOLE, i) for i in range(len(self._devices))]

    def copy(self) -> "Ledger":
        other = copy(self)
        other._cpus = dict(self._cpus)
        other._memory = dict(self._memory)
        other._parts = list(self._parts)
        other._bytes = list(self._bytes)
        other._fullest_first = list(self._fullest_first)
        other._feeders = dict(self._feeders)
        return other

    def with_idle_cores(self) -> "Ledger":
        other = self.copy()
        other._feeders = dict.fromkeys(self._feeders, len(self._devices))
        return other

    def without(self, nodes: Collection[str]) -> "Ledger":
        """For `also_in`: a copy in which nothing is free on those nodes."""
        other = self.copy()
        other._cpus |= {node: 0 for node in nodes if node in self._cpus}
        other._parts = [
            0 if node in nodes else free for (node, _), free in zip(self._devices, self._parts, strict=True)
        ]
        return other

    @property
    def free_gpus(self) -> float:
        return sum(max(0, free) for free in self._parts) / WHOLE

    @property
    def free_cpus(self) -> int:
        return sum(max(0, free) for free in self._cpus.values())

    @property
    def free_memory(self) -> float:
        return sum(max(0, free) for free in self._memory.values())

    def take(self, slots: Iterable[Slot]) -> None:
        self._change(slots, -1)

    def give_back(self, slots: Iterable[Slot]) -> None:
        self._change(slots, 1)

    def _change(self, slots: Iterable[Slot], sign: int) -> None:
        for slot in slots:
            if slot.node in self._cpus:
                self._cpus[slot.node] += sign * slot.cpus
                self._memory[slot.node] += sign * slot.memory_bytes
                self._feeders[slot.node] += sign * (slot.gpu_bytes > 0)
            if slot.device is not None and (i := self._positions.get((slot.node, slot.device))) is not None:
                del self._fullest_first[bisect_left(self._fullest_first, (self._parts[i], i))]
                self._parts[i] += sign * parts(slot.share)
                self._bytes[i] += sign * slot.gpu_bytes
                insort(self._fullest_first, (self._parts[i], i))

    def find(self, demand: Demand, also_in: Sequence["Ledger"] = ()) -> tuple[Slot, ...] | None:
        """Slots for all of the workers or None. They must be free in the other ledgers too."""
        ledgers = (self, *also_in)
        return self._find_gpus(demand, ledgers) if demand.gpu else self._find_cpus(demand, ledgers)

    def idle_gpus(
        self, node: str, kind: str, demand: Demand, extra_processes: int, also_in: Sequence["Ledger"]
    ) -> list[Slot]:
        """Slots on the node's whole GPUs that nobody uses, for as many workers as its host can take.

        `extra_processes` are those of such workers that must fit in the host's memory besides.
        """
        ledgers = (self, *also_in)
        slots: list[Slot] = []
        for i in self._positions_by_node.get(node, ()):
            if self._parts[i] < WHOLE:
                continue
            device = self._devices[i][1]
            workers = len(slots) + 1
            free_bytes = min(ledger._bytes[i] for ledger in ledgers)
            is_idle = device.foreign_bytes <= IN_USE_BYTES and all(
                each._parts[i] == WHOLE for each in ledgers
            )
            is_too_small = device.memory_bytes and free_bytes < demand.gpu_bytes
            if device.kind != kind or not is_idle or is_too_small:
                continue
            has_room = all(
                ledger._cpus[node] >= workers * demand.cpus
                and ledger._memory[node] >= (workers + extra_processes) * demand.memory_bytes
                and (ledger._feeders[node] >= workers or not device.memory_bytes)
                for ledger in ledgers
            )
            if not has_room:
                break
            granted = free_bytes if device.memory_bytes else 0
            slots.append(Slot(node, demand.cpus, device.index, 1.0, granted, demand.memory_bytes))
        return slots

    def _find_cpus(self, demand: Demand, ledgers: Sequence["Ledger"]) -> tuple[Slot, ...] | None:
        free = {
            node: min(ledger._cpus[node] for ledger in ledgers)
            for node, cpus in self._cpus.items()
            if cpus >= demand.cpus and demand.host in (None, self._hosts[node])
        }
        # Best fit, and nodes without GPUs first.
        by_node = {}
        for node in sorted(free, key=lambda node: (self._has_gpus[node], free[node])):
            places = min(demand.workers, free[node] // demand.cpus)
            if demand.memory_bytes:
                places = int(min(places, *(each._memory[node] / demand.memory_bytes for each in ledgers)))
            by_node[node] = [Slot(node, demand.cpus, memory_bytes=demand.memory_bytes)] * places
        return _on_fewest_nodes(by_node, demand.workers)

    def _find_gpus(self, demand: Demand, ledgers: Sequence["Ledger"]) -> tuple[Slot, ...] | None:
        """The fullest devices that fit, which keeps whole ones free for big runs."""
        by_node: dict[str, list[Slot]] = {}
        fullest_first = self._fullest_first
        least = parts(demand.gpu)
        for position in range(bisect_left(fullest_first, (least, 0)), len(fullest_first)):
            i = fullest_first[position][1]
            node, device = self._devices[i]
            if demand.host and demand.host != self._hosts[node]:
                continue
            memory = device.memory_bytes
            needed = max(least, math.ceil(WHOLE * demand.gpu_bytes / memory)) if memory else least
            workers, is_further_card = divmod(len(by_node.get(node, ())), demand.cards)
            workers += 1
            cpus = workers * demand.cpus
            host_bytes = workers * demand.memory_bytes
            for ledger in ledgers:
                if (
                    ledger._parts[i] < needed
                    or (memory and (ledger._bytes[i] < demand.gpu_bytes or ledger._feeders[node] < workers))
                    or (cpus and ledger._cpus[node] < cpus)
                    or (host_bytes and ledger._memory[node] < host_bytes)
                ):
                    break
            else:
                if has_type(device.kind, demand.gpu_type):
                    granted = (
                        min(memory * needed // WHOLE, *(each._bytes[i] for each in ledgers)) if memory else 0
                    )
                    slots = by_node.setdefault(node, [])
                    cores, host_bytes = (0, 0) if is_further_card else (demand.cpus, demand.memory_bytes)
                    slots.append(Slot(node, cores, device.index, needed / WHOLE, granted, host_bytes))
                    if len(slots) == demand.workers * demand.cards:
                        return tuple(slots)
        return _on_fewest_nodes(by_node, demand.workers) if demand.cards == 1 else None


def _on_fewest_nodes(by_node: dict[str, list[Slot]], workers: int) -> tuple[Slot, ...] | None:
    slots = [slot for each in sorted(by_node.values(), key=len, reverse=True) for slot in each]
    return tuple(slots[:workers]) if len(slots) >= workers else None
