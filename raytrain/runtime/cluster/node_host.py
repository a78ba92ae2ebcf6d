"""The scheduler's readings of one node's host: the memory that runs can have, the disk and the versions."""

import logging
import math
import shutil
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import ray

from raytrain.runtime import actors
from raytrain.runtime.service.environment import node_folder
from raytrain.utils.memory import Memory, host_memory, private_bytes_of
from raytrain.utils.processes import own_pid_space
from raytrain.utils.versions import node_versions

log = logging.getLogger(__name__)

READING_SECONDS = 5.0
WANTED_READING_SECONDS = 1.0  # This is for the service's own node, while a run waits.
IDLE_READING_SECONDS = 300.0  # This is for a permanent node, while no run waits.
# raytrain and Ray keep this much memory for themselves.
SERVICE_RESERVED_BYTES = 2**30
NODE_RESERVED_BYTES = 2**28
ROUNDING_BYTES = 2**26  # Memory is rounded, so that the cluster view does not change with every page.


class HostReading(NamedTuple):
    memory: Memory
    bytes_by_pid: dict[int, int]  # for each of our workers
    free_disk_bytes: int
    versions: dict[str, str]
    space: str


def read_host(pids: list[int]) -> HostReading:
    existing_folder = next(folder for folder in (node_folder(), *node_folder().parents) if folder.exists())
    return HostReading(
        memory=host_memory(),
        bytes_by_pid=private_bytes_of(pids),
        free_disk_bytes=shutil.disk_usage(existing_folder).free,
        versions=node_versions(),
        space=own_pid_space(),
    )


class NodeHost:
    """A permanent node is one that came by `node join`, so that no autoscaler would remove it."""

    def __init__(self, node: str, *, is_local: bool, is_permanent: bool = False) -> None:
        self._node = node
        self._is_local = is_local
        self._is_permanent = is_permanent
        self._reading_ref: Any = None  # Ray's reference to a remote reading that is under way.
        self._requested_at = -math.inf
        self.is_known = False  # A reading that failed counts too, so that the node does not stay closed.
        self.capacity_bytes: int | None = None  # It is None if it cannot be read.
        self.foreign_bytes = 0
        self.free_bytes: int | None = None  # on its disk
        self.versions: dict[str, str] = {}
        self.space: str | None = None

    @property
    def trouble(self) -> str | None:
        """Another version of raytrain would misread what it is sent. Ray checks its own and Python's."""
        head_version = node_versions()["raytrain"]
        node_version = self.versions.get("raytrain")
        if node_version in (None, head_version):
            return None
        return f"it has raytrain {node_version}, and the head {head_version}"

    def update(self, worker_grants: Mapping[int, float], command_bytes: int, *, is_wanted: bool) -> None:
        """`worker_grants` is the memory that each of our workers may hold, by pid. Any more is foreign."""
        try:
            reading = self._poll(list(worker_grants), is_wanted)
        except Exception as error:
            log.warning("cannot read the host of node %s: %s", self._node[:8], actors.own_error(error))
            self.is_known = True
            return
        if reading is not None:
            self._apply(reading, worker_grants, command_bytes)
            self.is_known = True

    def _apply(self, reading: HostReading, worker_grants: Mapping[int, float], command_bytes: int) -> None:
        self.versions = reading.versions
        self.space = reading.space
        self.free_bytes = int(float(f"{reading.free_disk_bytes:.2g}"))  # Two digits keep the view steady.

        worker_bytes = sum(
            min(held, worker_grants.get(pid, held)) for pid, held in reading.bytes_by_pid.items()
        )
        our_bytes = command_bytes + worker_bytes
        reserved_bytes = SERVICE_RESERVED_BYTES if self._is_local else NODE_RESERVED_BYTES
        capacity = max(0, reading.memory.total_bytes - reserved_bytes)
        self.capacity_bytes = _round_down(capacity)
        self.foreign_bytes = _round_down(max(0, capacity - reading.memory.available_bytes - our_bytes))

    def _poll(self, pids: list[int], is_wanted: bool) -> HostReading | None:
        """Returns a new reading if there is one. It never waits for a remote node."""
        if self._is_local:
            return self._read_here(pids, is_wanted)
        if self._reading_ref is None:
            if self._is_reading_due(is_wanted):
                self._reading_ref = actors.start_task(self._node, read_host, pids)
                self._requested_at = time.monotonic()
            return None
        ready, _ = ray.wait([self._reading_ref], timeout=0)
        if not ready:
            return None
        self._reading_ref = None
        reading: HostReading = ray.get(ready[0])
        return reading

    def _read_here(self, pids: list[int], is_wanted: bool) -> HostReading | None:
        """The kernel walks every page of each worker for a reading, which takes several milliseconds."""
        now = time.monotonic()
        if now < self._requested_at + (WANTED_READING_SECONDS if is_wanted else READING_SECONDS):
            return None
        self._requested_at = now
        return read_host(pids)

    def _is_reading_due(self, is_wanted: bool) -> bool:
        """Any task keeps the autoscaler from removing its node, so a remote node is read only when needed."""
        age = time.monotonic() - self._requested_at
        if is_wanted or not self.is_known:
            return age > READING_SECONDS
        return self._is_permanent and age > IDLE_READING_SECONDS


def _round_down(size: float) -> int:
    return int(size) // ROUNDING_BYTES * ROUNDING_BYTES
