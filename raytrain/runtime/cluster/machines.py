"""Ray's nodes, as the scheduling policy and `status` need them."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray

from raytrain.runtime import ray_compat
from raytrain.runtime.cluster.gpus import label_of
from raytrain.runtime.cluster.node_gpus import NodeGpus
from raytrain.runtime.cluster.node_host import NodeHost
from raytrain.runtime.cluster.node_types import gpu_type_in
from raytrain.runtime.scheduler.pool import PooledWorker
from raytrain.scheduling.snapshot import Device, Node
from raytrain.spec.cost import CUDA_CONTEXT_BYTES
from raytrain.store.attempts import OpenAttempt
from raytrain.store.queue import Scheduled
from raytrain.types.runs import Worker
from raytrain.types.status import JOINED_LABEL, NodeStatus, Settings


@dataclass(frozen=True)
class Machine:
    node: Node
    host: str
    total_cpus: int
    total_gpus: int
    allowed: tuple[Device, ...]  # without those that the admin keeps from raytrain
    is_head: bool
    is_leaving: bool  # Ray has had notice that it will be taken away
    space: str | None = None  # its boot and its namespace of process ids, once they have been read


def find_machine(machines: Sequence[Machine], space: str | None, host: str) -> Machine | None:
    """A machine keeps its space when it is renamed, and its name when it reboots."""
    same_space = [each for each in machines if space and each.space == space]
    same_name = [each for each in machines if each.host == host]
    candidates = [each for each in same_space if each.host == host] or same_space or same_name
    return candidates[0] if candidates else None


class Machines:
    def __init__(self, home_node: str) -> None:
        self._home_node = home_node
        self._gpus: dict[str, NodeGpus] = {}
        self._hosts: dict[str, NodeHost] = {}
        self._entries: list[dict[str, Any]] = []
        self._unusable: Mapping[str, str] = {}
        self._excess = Counter[tuple[str, int | None]]()

    @property
    def has_read_all(self) -> bool:
        has_gpus = all(gpus.devices is not None for gpus in self._gpus.values())
        return has_gpus and all(host.is_known for host in self._hosts.values())

    def survey(
        self,
        settings: Settings,
        attempts: Sequence[OpenAttempt],
        idle: Sequence[PooledWorker],
        waiting: Sequence[Scheduled],
        unusable: Mapping[str, str],
    ) -> list[Machine]:
        self._unusable, self._excess = unusable, _held_past_grants(attempts)
        gpus_wanted = any(run.demand.gpu for run in waiting)
        self._entries = ray.nodes()
        alive = {entry["NodeID"]: entry for entry in self._entries if entry["Alive"]}
        self._gpus = {
            node: self._gpus.get(node) or NodeGpus(node, int(count), node == self._home_node)
            for node, entry in alive.items()
            if (count := entry["Resources"].get("GPU"))
        }
        for node, gpus in self._gpus.items():
            gpus.update(*_our_use(node, attempts, idle), gpus_wanted)
        self._hosts = {
            node: self._hosts.get(node)
            or NodeHost(node, node == self._home_node, JOINED_LABEL in entry["Labels"])
            for node, entry in alive.items()
            if entry["Resources"].get("CPU") or entry["Resources"].get("GPU") or node == self._home_node
        }
        for node, host in self._hosts.items():
            host.update(_our_grants(node, attempts, idle), bool(waiting), _held_by_commands(node, attempts))
        available, leaving = ray_compat.available_resources(), ray_compat.draining_nodes()
        return [
            self._machine(alive[node], available.get(node), node in leaving, settings, gpus_wanted)
            for node in sorted(alive, key=lambda node: (node != self._home_node, node))
        ]

    def statuses(self, machines: Sequence[Machine]) -> list[NodeStatus]:
        """A machine that has joined again is not also listed as lost."""
        by_id, listed = {machine.node.id: machine for machine in machines}, list[NodeStatus]()
        seen = set[str]()
        for entry in sorted(
            self._entries, key=lambda each: (not each["Alive"], each["NodeID"] != self._home_node)
        ):
            node, hostname, resources = entry["NodeID"], entry["NodeManagerHostname"], entry["Resources"]
            counts = (int(resources.get(name, 0)) for name in ("CPU", "GPU"))
            status = NodeStatus(node, hostname, entry["NodeManagerAddress"], "lost", *counts)  # type: ignore[arg-type]
            if machine := by_id.get(node):
                status = replace(status, state="drained" if machine.node.drained else "ok")
                if host := self._hosts.get(node):
                    status = replace(
                        status, free_bytes=host.free_bytes, versions=host.versions, trouble=host.trouble
                    )
                listed.append(replace(status, state="unusable") if status.trouble else status)
            elif JOINED_LABEL in entry["Labels"] and hostname not in seen:
                listed.append(status)
            seen.add(hostname)
        return listed

    def _machine(
        self, entry: Any, available: Any, is_leaving: bool, settings: Settings, gpus_wanted: bool
    ) -> Machine:
        node, hostname, resources = entry["NodeID"], entry["NodeManagerHostname"], entry["Resources"]
        gpus, count = self._gpus.get(node), int(resources.get("GPU", 0))
        kind, label = gpu_type_in(resources) or "logical GPU", label_of if node == self._home_node else str
        logical = [Device(index, kind, label=label(index)) for index in range(count)]
        devices = gpus.devices[:count] if gpus and gpus.devices else logical
        chosen = (
            settings.devices if node == self._home_node and settings.devices is not None else range(count)
        )

        def is_drained(suffix: str = "") -> bool:
            return any(f"{name}{suffix}" in settings.drained for name in (hostname, node))

        devices = [
            replace(
                d,
                fault=self._unusable.get(f"{node}:{d.index}"),
                foreign_bytes=d.foreign_bytes + self._excess[node, d.index],
            )
            for d in devices
        ]
        # A device that is not chosen counts as drained, so that the runs which are on it move.
        seen = tuple(
            replace(
                d, drained=d.drained or bool(d.fault) or d.index not in chosen or is_drained(f":{d.index}")
            )
            for d in devices
        )
        # raytrain reserves nothing in Ray, so what is reserved there belongs to other jobs.
        free_cpus = math.ceil((available or resources).get("CPU", 0))
        is_unknown = gpus is not None and (gpus.devices is None or (gpus_wanted and not gpus.is_fresh))
        host = self._hosts.get(node)
        return Machine(
            Node(
                id=node,
                cpus=free_cpus,
                devices=seen,
                drained=is_leaving or is_drained() or bool(host and host.trouble),
                closed=is_unknown or (host is not None and not host.is_known),
                memory_bytes=host.capacity_bytes if host else 0,
                foreign_bytes=host.foreign_bytes if host else 0,
                host=hostname,
            ),
            hostname,
            total_cpus=int(resources.get("CPU", 0)),
            total_gpus=count,
            allowed=tuple(device for device in seen if device.index in chosen),
            is_head=ray_compat.HEAD_RESOURCE in resources,
            is_leaving=is_leaving,
            space=host.space if host else None,
        )


def _our_grants(node: str, attempts: Sequence[OpenAttempt], idle: Sequence[PooledWorker]) -> dict[int, float]:
    """The host memory of each of our processes on the node. An idle worker's can be had by ending it."""
    grants = defaultdict[int, float](
        float, {each.pid: math.inf for each in idle if each.node == node and each.pid}
    )
    for attempt in attempts:
        for worker in (worker for worker in attempt.workers if worker.node == node and not attempt.holding):
            grants[worker.pid] += attempt.slots[0].memory_bytes
    return grants


def _held_by_commands(node: str, attempts: Sequence[OpenAttempt]) -> int:
    """The host memory that they hold within their grants, as their keepers tell."""
    return sum(
        min(attempt.holding.use.host_bytes, attempt.slots[0].memory_bytes)
        for attempt in attempts
        if attempt.holding and attempt.slots[0].node == node
    )


def _held_past_grants(attempts: Sequence[OpenAttempt]) -> Counter[tuple[str, int | None]]:
    """Nothing caps a command's share of a GPU, so what it takes besides is not given to another run."""
    excess = Counter[tuple[str, int | None]]()
    for attempt in attempts:
        for slot, held in zip(
            attempt.slots, attempt.holding.use.gpu_bytes if attempt.holding else (), strict=False
        ):
            excess[slot.node, slot.device] += max(0, held - slot.gpu_bytes)
    return excess


def _our_use(
    node: str, attempts: Sequence[OpenAttempt], idle: Sequence[PooledWorker]
) -> tuple[set[int], Counter[int]]:
    """Our processes on the node, and the most that they hold on each of its GPUs."""
    workers: list[Worker | PooledWorker] = [
        *(worker for attempt in attempts for worker in attempt.workers),
        *idle,
    ]
    limits = Counter[int]()
    for slot in (slot for attempt in attempts for slot in attempt.slots):
        if slot.node == node and slot.device is not None:
            limits[slot.device] += slot.gpu_bytes
    for warm in idle:
        if warm.node == node and warm.gpu is not None:
            limits[warm.gpu] += CUDA_CONTEXT_BYTES
    pids = {worker.pid for worker in workers if worker.node == node and worker.pid}
    for attempt in attempts:
        if attempt.holding and attempt.slots[0].node == node:
            pids.update(pid for pid, _ in attempt.holding.use.processes)
    return pids, limits
