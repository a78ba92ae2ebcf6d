"""What Ray's autoscaler is asked for, what it can add, and what it is adding."""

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
    TYPE_PREFIX,
    NodeTypes,
    config_of_local_autoscaler,
    read_node_types,
)
from raytrain.runtime.ray_compat import get_cluster_status
from raytrain.scheduling.scaling import nodes_for
from raytrain.scheduling.snapshot import ResourceBundle
from raytrain.types.status import ComingNodes, MachineType

log = logging.getLogger(__name__)

REPEAT_SECONDS = 2.0  # Ray keeps one request for the whole cluster, and other jobs may overwrite it
REREAD_SECONDS = 30.0  # `ray up` rewrites the config
LOOK_SECONDS = 1.0


class Autoscaler:
    def __init__(self, config: str | None) -> None:
        self._address = ray.get_runtime_context().gcs_address
        self._config = Path(config) if config else config_of_local_autoscaler(self._address)
        self._types = NodeTypes([], 0)
        self._asked: list[dict[str, float]] | None = None
        self._asked_at = self._looked_at = self._read_at = -math.inf
        self.launchable: list[MachineType] = []  # each with how many more it may start
        self.coming: list[ComingNodes] = []

    def steer(self, demand: Sequence[ResourceBundle], machines: Sequence[Machine]) -> None:
        now = time.monotonic()
        if self._config and now > self._read_at + REREAD_SECONDS:
            self._read_at = now
            try:
                self._types = read_node_types(self._config)
            except BadInput as error:
                log.warning("%s", error)
        if not self._types.kinds:
            return
        self.launchable = _still_launchable(self._types.kinds, machines)
        request = self._whole_nodes(demand, machines)
        if request != self._asked or (request and now > self._asked_at + REPEAT_SECONDS):
            request_resources(bundles=request)
            self._asked, self._asked_at = request, now
        if now > self._looked_at + LOOK_SECONDS:
            self._looked_at, self.coming = now, self._nodes_coming()

    def withdraw(self) -> None:
        """A request lasts until the next. Without a config none was made, and another job's may stand."""
        if self._config:
            request_resources(bundles=[])

    def _whole_nodes(
        self, demand: Sequence[ResourceBundle], machines: Sequence[Machine]
    ) -> list[dict[str, float]]:
        """In whole nodes, Ray's packing cannot differ from ours."""
        up = [
            MachineType(
                each.total_cpus,
                each.total_gpus,
                next((d.kind for d in each.node.devices), None),
                None,
                1,
                each.node.memory_bytes,
            )
            for each in machines
        ]
        kept, new = nodes_for(demand, up, self.launchable, self._types.max_nodes - (len(machines) - 1))
        staying = [replace(up[index], gpu_type=None) for index in kept if not machines[index].is_leaving]
        return [_resources_of(kind) for kind in (*staying, *new)]

    def _nodes_coming(self) -> list[ComingNodes]:
        try:
            status = get_cluster_status(self._address, timeout=2)
        except Exception as error:  # only `status` shows this
            log.warning("cannot ask the autoscaler what is coming: %s", error)
            return []
        kinds = Counter(node.ray_node_type_name for node in status.pending_nodes)
        for launch in status.pending_launches:
            kinds[launch.ray_node_type_name] += launch.count
        return [ComingNodes(kind, n) for kind, n in sorted(kinds.items()) if kind != self._types.head]


def _still_launchable(kinds: Sequence[MachineType], machines: Sequence[Machine]) -> list[MachineType]:
    sizes, left = Counter((each.total_cpus, each.total_gpus) for each in machines if not each.is_head), []
    for kind in kinds:
        started = min(kind.count, sizes[kind.cpus, kind.gpus])
        sizes[kind.cpus, kind.gpus] -= started
        if kind.count > started:
            left.append(replace(kind, count=kind.count - started))
    return left


def _resources_of(kind: MachineType) -> dict[str, float]:
    amounts = {"CPU": kind.cpus, "GPU": kind.gpus, f"{TYPE_PREFIX}{kind.gpu_type}": bool(kind.gpu_type)}
    return {name: float(amount) for name, amount in amounts.items() if amount}
