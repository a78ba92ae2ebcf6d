"""Asks Ray's autoscaler for nodes, and tracks which nodes it can add and is adding."""

import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import ray
from ray.autoscaler.sdk import request_resources

from raytrain.errors import BadInput
from raytrain.runtime.cluster.machines import Machine
from raytrain.runtime.cluster.node_types import (
    ACCELERATOR_PREFIX,
    NodeTypes,
    config_of_local_autoscaler,
    read_node_types,
)
from raytrain.runtime.ray_compat import get_cluster_status
from raytrain.scheduling.scaling import nodes_for
from raytrain.scheduling.snapshot import ResourceBundle
from raytrain.types.status import ComingNodes, MachineType

log = logging.getLogger(__name__)

REPEAT_REQUEST_SECONDS = 2.0  # Ray keeps one request for the whole cluster, and other jobs may overwrite it.
REREAD_CONFIG_SECONDS = 30.0  # `ray up` rewrites the config.
POLL_STATUS_SECONDS = 1.0


class Autoscaler:
    """Without an autoscaling config the cluster has a fixed size, and this does nothing."""

    def __init__(self, config: str | None) -> None:
        self._gcs_address = ray.get_runtime_context().gcs_address
        self._config = Path(config) if config else config_of_local_autoscaler(self._gcs_address)
        self._node_types = NodeTypes(kinds=[], max_nodes=0)
        self._last_request: list[dict[str, float]] | None = None
        self._config_read_at = -math.inf
        self._requested_at = -math.inf
        self._status_polled_at = -math.inf
        self.launchable: list[MachineType] = []  # Each count says how many more may be started.
        self.pending_nodes: list[ComingNodes] = []

    def update(self, demand: Sequence[ResourceBundle], machines: Sequence[Machine]) -> None:
        now = time.monotonic()
        self._reread_config_if_due(now)
        if not self._node_types.kinds:
            return
        self.launchable = _still_launchable(self._node_types.kinds, machines)

        request = self._request_for(demand, machines)
        must_repeat = bool(request) and now > self._requested_at + REPEAT_REQUEST_SECONDS
        if request != self._last_request or must_repeat:
            request_resources(bundles=request)
            self._last_request = request
            self._requested_at = now

        if now > self._status_polled_at + POLL_STATUS_SECONDS:
            self.pending_nodes = self._poll_pending_nodes()
            self._status_polled_at = now

    def withdraw_request(self) -> None:
        """Ray keeps a request until the next one. Without a config, any that stands is another job's."""
        if self._config:
            request_resources(bundles=[])

    def _reread_config_if_due(self, now: float) -> None:
        if self._config and now > self._config_read_at + REREAD_CONFIG_SECONDS:
            self._config_read_at = now
            try:
                self._node_types = read_node_types(self._config)
            except BadInput as error:
                log.warning("%s", error)

    def _request_for(
        self, demand: Sequence[ResourceBundle], machines: Sequence[Machine]
    ) -> list[dict[str, float]]:
        """Each bundle is a whole node, so that Ray's bin packing cannot differ from ours."""
        running = [_type_of(machine) for machine in machines]
        worker_nodes = len(machines) - 1  # The head does not count against the limit.
        kept_indexes, new = nodes_for(
            demand, up=running, launchable=self.launchable, max_new=self._node_types.max_nodes - worker_nodes
        )
        kept = [
            replace(running[index], gpu_type=None) for index in kept_indexes if not machines[index].is_leaving
        ]
        return [_bundle_of(kind) for kind in (*kept, *new)]

    def _poll_pending_nodes(self) -> list[ComingNodes]:
        try:
            status = get_cluster_status(self._gcs_address, timeout=2)
        except Exception as error:  # The answer is only shown to users, so scheduling goes on without it.
            log.warning("cannot ask the autoscaler what is coming: %s", error)
            return []
        counts = Counter(node.ray_node_type_name for node in status.pending_nodes)
        for launch in status.pending_launches:
            counts[launch.ray_node_type_name] += launch.count
        return [
            ComingNodes(kind, count)
            for kind, count in sorted(counts.items())
            if kind != self._node_types.head
        ]


def _type_of(machine: Machine) -> MachineType:
    devices = machine.node.devices
    return MachineType(
        cpus=machine.total_cpus,
        gpus=machine.total_gpus,
        gpu_type=devices[0].kind if devices else None,
        gpu_bytes=None,
        count=1,
        memory_bytes=machine.node.memory_bytes,
    )


def _still_launchable(kinds: Sequence[MachineType], machines: Sequence[Machine]) -> list[MachineType]:
    """Takes the running nodes off the limits. A node is matched to its type by its cores and GPUs."""
    unmatched = Counter(
        (machine.total_cpus, machine.total_gpus) for machine in machines if not machine.is_head
    )
    launchable = []
    for kind in kinds:
        size = (kind.cpus, kind.gpus)
        started = min(kind.count, unmatched[size])
        unmatched[size] -= started
        if kind.count > started:
            launchable.append(replace(kind, count=kind.count - started))
    return launchable


def _bundle_of(kind: MachineType) -> dict[str, float]:
    bundle = {}
    if kind.cpus:
        bundle["CPU"] = float(kind.cpus)
    if kind.gpus:
        bundle["GPU"] = float(kind.gpus)
    if kind.gpu_type:
        bundle[f"{ACCELERATOR_PREFIX}{kind.gpu_type}"] = 1.0
    return bundle
