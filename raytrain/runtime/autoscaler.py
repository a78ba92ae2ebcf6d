"""What Ray's autoscaler is asked for, what it can add, and what it is adding."""

import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import ray
from ray.autoscaler.sdk import request_resources
from ray.autoscaler.v2.sdk import get_cluster_status

from raytrain.errors import BadInput
from raytrain.runtime.node_types import TYPE_PREFIX, config_of_local_autoscaler, read_node_types
from raytrain.scheduling.ledger import has_type
from raytrain.scheduling.snapshot import Bundle
from raytrain.status import ComingNodes, NodeShape

log = logging.getLogger(__name__)

REPEAT_SECONDS = 2.0  # Ray keeps one request for the whole cluster, and Ray Train overwrites it
REREAD_SECONDS = 30.0  # `ray up` rewrites the config


class Autoscaler:
    def __init__(self, config: str | None) -> None:
        self._config = (
            Path(config) if config else config_of_local_autoscaler(ray.get_runtime_context().gcs_address)
        )
        self._read_at = -math.inf
        self._asked: Counter[Bundle] | None = None
        self._asked_at = self._looked_at = -math.inf
        self.shapes: list[NodeShape] = []  # each with the most that it may start
        self.coming: list[ComingNodes] = []

    def ask(self, demand: Sequence[Bundle]) -> None:
        now = time.monotonic()
        if Counter(demand) != self._asked or (demand and now - self._asked_at > REPEAT_SECONDS):
            request_resources(bundles=[self._resources(bundle) for bundle in demand])
            self._asked, self._asked_at = Counter(demand), now

    def _resources(self, bundle: Bundle) -> dict[str, float]:
        amounts: dict[str, float] = {"CPU": bundle.cpus, "GPU": bundle.gpus}
        if bundle.gpu_type:
            kinds = (s.gpu_type for s in self.shapes if s.gpu_type and has_type(s.gpu_type, bundle.gpu_type))
            amounts[f"{TYPE_PREFIX}{next(kinds, bundle.gpu_type)}"] = 0.001
        return {name: amount for name, amount in amounts.items() if amount}

    def look(self) -> None:
        if time.monotonic() - self._looked_at < 1:
            return
        self._looked_at = time.monotonic()
        if self._config and self._looked_at > self._read_at + REREAD_SECONDS:
            self._read_at = self._looked_at
            try:
                self.shapes = read_node_types(self._config)
            except BadInput as error:
                log.warning("%s", error)
        self.coming = _coming() if self.shapes else []


def _coming() -> list[ComingNodes]:
    try:
        status = get_cluster_status(ray.get_runtime_context().gcs_address, timeout=2)
    except Exception as error:  # only `status` shows this
        log.warning("cannot ask the autoscaler what is coming: %s", error)
        return []
    kinds = Counter(node.ray_node_type_name for node in status.pending_nodes)
    for launch in status.pending_launches:
        kinds[launch.ray_node_type_name] += launch.count
    return [ComingNodes(kind, count) for kind, count in sorted(kinds.items())]
