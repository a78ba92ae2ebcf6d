"""Ray's nodes, as the scheduling policy and `status` need them."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray._private.state import state as ray_state

from raytrain.runtime import actors
from raytrain.runtime.gpus import GpuReading, read_gpus
from raytrain.runtime.node_types import gpu_type_in
from raytrain.runtime.pool import PooledWorker
from raytrain.scheduling.snapshot import Device, Node
from raytrain.spec.cost import CUDA_CONTEXT_BYTES
from raytrain.status import Settings
from raytrain.store.attempts import OpenAttempt

log = logging.getLogger(__name__)

READING_SECONDS = 3.0
STALE_READING_SECONDS = 20.0


@dataclass(frozen=True)
class Machine:
    node: Node
    host: str
    total_cpus: int
    total_gpus: int
    allowed: tuple[Device, ...]  # without those that the admin keeps from raytrain
    is_head: bool
    is_leaving: bool  # Ray has had notice that it will be taken away


@dataclass
class _Gpus:
    readings: list[GpuReading] | None = None
    read_at: float = -math.inf
    asked_at: float = -math.inf
    answer: Any = None
    foreign: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))


class Machines:
    def __init__(self, home_node: str) -> None:
        self._home_node = home_node
        self._gpus: defaultdict[str, _Gpus] = defaultdict(_Gpus)

    @property
    def has_read_all_gpus(self) -> bool:
        return all(gpus.readings is not None for gpus in self._gpus.values())

    def survey(
        self,
        settings: Settings,
        attempts: Sequence[OpenAttempt],
        idle: Sequence[PooledWorker],
        gpus_wanted: bool,
    ) -> list[Machine]:
        alive = [entry for entry in ray.nodes() if entry["Alive"]]
        for gone in self._gpus.keys() - {entry["NodeID"] for entry in alive}:
            del self._gpus[gone]
        available, leaving = ray_state.available_resources_per_node(), ray_state.get_draining_nodes()
        machines = []
        for entry in sorted(alive, key=lambda entry: (entry["NodeID"] != self._home_node, entry["NodeID"])):
            node, host, resources = entry["NodeID"], entry["NodeManagerHostname"], entry["Resources"]
            drained = {
                place.replace(host, node, 1)
                for place in settings.drained
                if place.partition(":")[0] in (host, node)
            }
            devices, is_known = self._devices(node, resources, drained, attempts, idle, gpus_wanted)
            if node == self._home_node and settings.devices is not None:
                barred = [device for device in devices if device.index not in settings.devices]
            else:
                barred = []
            allowed = tuple(device for device in devices if device not in barred)
            # Barred devices are passed on as drained, so that runs which are on them move.
            seen = (*allowed, *(Device(device.index, device.kind, drained=True) for device in barred))
            # raytrain reserves nothing in Ray, so what is reserved there belongs to other jobs.
            free_cpus = math.ceil(available.get(node, resources).get("CPU", 0))
            is_drained = node in drained or node in leaving
            machines.append(
                Machine(
                    Node(node, free_cpus, seen, is_drained, closed=not is_known),
                    *(host, int(resources.get("CPU", 0)), int(resources.get("GPU", 0)), allowed),
                    is_head="node:__internal_head__" in resources,
                    is_leaving=node in leaving,
                )
            )
        return machines

    def _devices(
        self,
        node: str,
        resources: dict[str, float],
        drained: set[str],
        attempts: Sequence[OpenAttempt],
        idle: Sequence[PooledWorker],
        gpus_wanted: bool,
    ) -> tuple[list[Device], bool]:
        """The node's GPUs, and whether enough is known of them to place a run there."""
        if not (count := int(resources.get("GPU", 0))):
            return [], True
        gpus = self._read(node, gpus_wanted)
        if not gpus.readings:
            kind = gpu_type_in(resources) or "logical GPU"
            logical = [Device(index, kind, drained=f"{node}:{index}" in drained) for index in range(count)]
            return logical, gpus.readings is not None
        pids = [worker.pid for attempt in attempts for worker in attempt.workers if worker.node == node]
        pids += [worker.pid for worker in idle if worker.node == node and worker.pid]
        slots = [slot for attempt in attempts for slot in attempt.slots if slot.node == node]
        devices = []
        for index, reading in enumerate(gpus.readings[:count]):
            limit = sum(slot.gpu_bytes for slot in slots if slot.device == index)
            limit += CUDA_CONTEXT_BYTES * sum((worker.node, worker.gpu) == (node, index) for worker in idle)
            foreign = gpus.foreign[index] = reading.foreign_bytes(pids, limit, gpus.foreign[index])
            devices.append(
                Device(index, reading.name, reading.memory_bytes, foreign, f"{node}:{index}" in drained)
            )
        return devices, not gpus_wanted or time.monotonic() - gpus.read_at < STALE_READING_SECONDS

    def _read(self, node: str, gpus_wanted: bool) -> _Gpus:
        """Another node is asked only while a run waits, because any task keeps it from being let go."""
        gpus, now = self._gpus[node], time.monotonic()
        is_due = now - gpus.asked_at > READING_SECONDS and gpus.readings != []
        try:
            if node == self._home_node:
                if is_due:
                    gpus.asked_at = now
                    gpus.readings, gpus.read_at = read_gpus(), now
            elif gpus.answer is not None:
                if ray.wait([gpus.answer], timeout=0)[0]:
                    answer, gpus.answer = gpus.answer, None
                    gpus.readings, gpus.read_at = ray.get(answer), now
            elif is_due and (gpus_wanted or gpus.readings is None):
                gpus.asked_at, gpus.answer = now, actors.start_task(node, read_gpus)
        except Exception as error:
            log.warning("cannot read the GPUs of node %s: %s", node[:8], actors.own_error(error))
        return gpus
