"""Turns Ray's node table into the machines that the scheduling policy and `raytrain status` work with."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray

from raytrain.runtime import ray_compat
from raytrain.runtime.cluster.gpus import label_of
from raytrain.runtime.cluster.node_gpus import NodeGpus
from raytrain.runtime.cluster.node_host import NodeHost
from raytrain.runtime.cluster.node_types import gpu_type_in
from raytrain.runtime.cluster.own_usage import OwnUsage
from raytrain.runtime.scheduler.pool import PooledWorker
from raytrain.scheduling.snapshot import Device, Node
from raytrain.store.attempts import OpenAttempt
from raytrain.store.queue import Scheduled
from raytrain.types.status import JOINED_LABEL, NodeStatus, Settings

_RayNode = dict[str, Any]  # an entry of `ray.nodes()`


@dataclass(frozen=True)
class Machine:
    node: Node
    host: str
    total_cpus: int
    total_gpus: int
    allowed_devices: tuple[Device, ...]  # The GPUs that the admin keeps from raytrain are left out.
    is_head: bool
    is_leaving: bool  # Ray has had notice that the node will be taken away.
    space: str | None = None  # Its boot id and pid namespace, once they have been read.


def find_machine(machines: Sequence[Machine], space: str | None, host: str) -> Machine | None:
    """A machine keeps its space when it is renamed, and its name when it reboots."""
    same_space = [machine for machine in machines if space and machine.space == space]
    same_name = [machine for machine in machines if machine.host == host]
    same_space_and_name = [machine for machine in same_space if machine.host == host]
    for candidates in (same_space_and_name, same_space, same_name):
        if candidates:
            return candidates[0]
    return None


class ClusterMonitor:
    """Keeps the latest readings of each live node's GPUs and host."""

    def __init__(self, home_node: str) -> None:
        self._home_node = home_node
        self._gpus: dict[str, NodeGpus] = {}
        self._hosts: dict[str, NodeHost] = {}
        self._ray_nodes: list[_RayNode] = []
        self._unusable_gpus: Mapping[str, str] = {}  # the fault of each, by "NODE:INDEX"
        self._gpu_bytes_past_grants = Counter[tuple[str, int | None]]()

    @property
    def has_read_all_nodes(self) -> bool:
        has_read_gpus = all(gpus.devices is not None for gpus in self._gpus.values())
        has_read_hosts = all(host.is_known for host in self._hosts.values())
        return has_read_gpus and has_read_hosts

    def survey(
        self,
        settings: Settings,
        attempts: Sequence[OpenAttempt],
        idle_workers: Sequence[PooledWorker],
        waiting: Sequence[Scheduled],
        unusable_gpus: Mapping[str, str],
        elastic_nodes: Collection[str],
    ) -> list[Machine]:
        """Refreshes the readings, and returns the live machines with the service's own first.

        A run may grow on the `elastic_nodes`, so those are read even while no run waits.
        """
        usage = OwnUsage(attempts, idle_workers)
        self._unusable_gpus = unusable_gpus
        self._gpu_bytes_past_grants = usage.gpu_bytes_past_grants()
        are_gpus_wanted = any(run.demand.gpu for run in waiting)

        self._ray_nodes = ray.nodes()
        alive = {ray_node["NodeID"]: ray_node for ray_node in self._ray_nodes if ray_node["Alive"]}
        self._update_gpus(alive, usage, alive if are_gpus_wanted else elastic_nodes)
        self._update_hosts(alive, usage, alive if waiting else elastic_nodes)

        available = ray_compat.available_resources()
        leaving = ray_compat.draining_nodes()
        return [
            self._machine(
                alive[node],
                available.get(node),
                settings,
                is_leaving=node in leaving,
                are_gpus_wanted=are_gpus_wanted,
            )
            for node in sorted(alive, key=lambda node: (node != self._home_node, node))
        ]

    def node_statuses(self, machines: Sequence[Machine]) -> list[NodeStatus]:
        """Lists the live nodes, and then the machines that came by `node join` and are lost.

        Ray keeps an entry for each time that a machine joined, and only one of them is listed.
        """

        def live_and_own_first(ray_node: _RayNode) -> tuple[bool, bool]:
            return not ray_node["Alive"], ray_node["NodeID"] != self._home_node

        machines_by_id = {machine.node.id: machine for machine in machines}
        statuses = []
        seen_hosts = set[str]()
        for ray_node in sorted(self._ray_nodes, key=live_and_own_first):
            hostname = ray_node["NodeManagerHostname"]
            machine = machines_by_id.get(ray_node["NodeID"])
            if machine or (JOINED_LABEL in ray_node["Labels"] and hostname not in seen_hosts):
                statuses.append(self._node_status(ray_node, machine))
            seen_hosts.add(hostname)
        return statuses

    def _node_status(self, ray_node: _RayNode, machine: Machine | None) -> NodeStatus:
        status = NodeStatus(
            id=ray_node["NodeID"],
            host=ray_node["NodeManagerHostname"],
            address=ray_node["NodeManagerAddress"],
            state="lost",
            cpus=int(ray_node["Resources"].get("CPU", 0)),
            gpus=int(ray_node["Resources"].get("GPU", 0)),
        )
        if not machine:
            return status
        host = self._hosts.get(status.id)
        if host:
            status = replace(status, free_bytes=host.free_bytes, versions=host.versions, trouble=host.trouble)
        if status.trouble:
            return replace(status, state="unusable")
        return replace(status, state="drained" if machine.node.drained else "ok")

    def _update_gpus(self, alive: Mapping[str, _RayNode], usage: OwnUsage, wanted: Collection[str]) -> None:
        current = {}
        for node, ray_node in alive.items():
            count = ray_node["Resources"].get("GPU")
            if count:
                is_local = node == self._home_node
                current[node] = self._gpus.get(node) or NodeGpus(node, int(count), is_local=is_local)
        self._gpus = current
        for node, gpus in self._gpus.items():
            gpus.update(usage.pids(node), usage.gpu_limits(node), is_wanted=node in wanted)

    def _update_hosts(self, alive: Mapping[str, _RayNode], usage: OwnUsage, wanted: Collection[str]) -> None:
        current = {}
        for node, ray_node in alive.items():
            is_local = node == self._home_node
            if is_local or ray_node["Resources"].get("CPU") or ray_node["Resources"].get("GPU"):
                current[node] = self._hosts.get(node) or NodeHost(
                    node, is_local=is_local, is_permanent=JOINED_LABEL in ray_node["Labels"]
                )
        self._hosts = current
        for node, host in self._hosts.items():
            host.update(
                usage.worker_memory_grants(node), usage.command_memory_bytes(node), is_wanted=node in wanted
            )

    def _machine(
        self,
        ray_node: _RayNode,
        available: Mapping[str, float] | None,
        settings: Settings,
        *,
        is_leaving: bool,
        are_gpus_wanted: bool,
    ) -> Machine:
        node_id = ray_node["NodeID"]
        resources = ray_node["Resources"]
        host = self._hosts.get(node_id)
        total_gpus = int(resources.get("GPU", 0))
        allowed_indexes: Collection[int] = range(total_gpus)
        if node_id == self._home_node and settings.devices is not None:
            allowed_indexes = settings.devices

        devices = tuple(
            self._with_restrictions(device, ray_node, settings, allowed_indexes)
            for device in self._devices_of(ray_node)
        )
        node = Node(
            id=node_id,
            # raytrain reserves nothing in Ray, so the cores that are reserved there belong to other jobs.
            cpus=math.ceil((available or resources).get("CPU", 0)),
            devices=devices,
            drained=is_leaving or _is_drained(ray_node, settings) or bool(host and host.trouble),
            closed=self._awaits_reading(node_id, are_gpus_wanted=are_gpus_wanted),
            memory_bytes=host.capacity_bytes if host else 0,
            foreign_bytes=host.foreign_bytes if host else 0,
            host=ray_node["NodeManagerHostname"],
        )
        return Machine(
            node=node,
            host=node.host,
            total_cpus=int(resources.get("CPU", 0)),
            total_gpus=total_gpus,
            allowed_devices=tuple(device for device in devices if device.index in allowed_indexes),
            is_head=ray_compat.HEAD_RESOURCE in resources,
            is_leaving=is_leaving,
            space=host.space if host else None,
        )

    def _devices_of(self, ray_node: _RayNode) -> list[Device]:
        """Returns the GPUs as they were read. Without a reading, they are logical ones of unknown size."""
        node_id = ray_node["NodeID"]
        count = int(ray_node["Resources"].get("GPU", 0))
        gpus = self._gpus.get(node_id)
        if gpus and gpus.devices:
            return gpus.devices[:count]
        kind = gpu_type_in(ray_node["Resources"]) or "logical GPU"
        is_local = node_id == self._home_node
        return [
            Device(index, kind, label=label_of(index) if is_local else str(index)) for index in range(count)
        ]

    def _with_restrictions(
        self, device: Device, ray_node: _RayNode, settings: Settings, allowed_indexes: Collection[int]
    ) -> Device:
        """Applies the device's fault, the admin's settings, and what commands hold beyond their grants."""
        node_id = ray_node["NodeID"]
        fault = self._unusable_gpus.get(f"{node_id}:{device.index}")
        is_drained = (
            device.drained
            or bool(fault)
            or device.index not in allowed_indexes  # This counts as drained, so that the runs on it move.
            or _is_drained(ray_node, settings, suffix=f":{device.index}")
        )
        foreign_bytes = device.foreign_bytes + self._gpu_bytes_past_grants[node_id, device.index]
        return replace(device, fault=fault, foreign_bytes=foreign_bytes, drained=is_drained)

    def _awaits_reading(self, node_id: str, *, are_gpus_wanted: bool) -> bool:
        """A node takes no run until it has been read, nor while a run waits for GPUs and theirs is stale."""
        gpus = self._gpus.get(node_id)
        if gpus and (gpus.devices is None or (are_gpus_wanted and not gpus.is_fresh)):
            return True
        host = self._hosts.get(node_id)
        return host is not None and not host.is_known


def _is_drained(ray_node: _RayNode, settings: Settings, suffix: str = "") -> bool:
    """The admin drains a node by its host name or its id, and one of its GPUs by adding `:INDEX`."""
    names = (ray_node["NodeManagerHostname"], ray_node["NodeID"])
    return any(f"{name}{suffix}" in settings.drained for name in names)
