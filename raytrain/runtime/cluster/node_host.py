"""One node's host as the scheduler knows it: the memory that runs can have, its disk and its versions."""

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
from raytrain.utils.processes import own_space
from raytrain.utils.versions import node_versions

log = logging.getLogger(__name__)

READING_SECONDS = 5.0  # for another node; the service's own is read in every cycle
IDLE_READING_SECONDS = 300.0  # for one that no autoscaler would let go
SERVICE_BYTES, NODE_BYTES = 2**30, 2**28  # that raytrain and Ray keep for themselves
GRAIN = 2**26  # so that the cluster's view does not change with every page


class HostReading(NamedTuple):
    memory: Memory
    held: dict[int, int]  # by each of our processes
    free_bytes: int
    versions: dict[str, str]
    space: str


def read_host(pids: list[int]) -> HostReading:
    folder = next(each for each in (node_folder(), *node_folder().parents) if each.exists())
    return HostReading(
        host_memory(), private_bytes_of(pids), shutil.disk_usage(folder).free, node_versions(), own_space()
    )


class NodeHost:
    def __init__(self, node: str, is_here: bool, stays: bool = False) -> None:
        self._node, self._is_here, self._stays = node, is_here, stays
        self._answer: Any = None
        self._asked_at = -math.inf
        self.is_known = False
        self.capacity_bytes: int | None = None  # None if it cannot be read
        self.foreign_bytes = 0
        self.free_bytes: int | None = None
        self.versions: dict[str, str] = {}
        self.space: str | None = None

    @property
    def trouble(self) -> str | None:
        """Another raytrain would misread what it is sent. Ray itself refuses another Ray or Python."""
        ours, theirs = node_versions()["raytrain"], self.versions.get("raytrain")
        return None if theirs in (None, ours) else f"it has raytrain {theirs}, and the head {ours}"

    def update(self, grants: Mapping[int, float], is_wanted: bool, in_commands: int = 0) -> None:
        """`grants` is what each of our workers may hold, by process id. Any more counts as foreign."""
        try:
            if not (reading := self._read(list(grants), is_wanted)):
                return
        except Exception as error:
            log.warning("cannot read the host of node %s: %s", self._node[:8], actors.own_error(error))
        else:
            (total, available), held, free_bytes, self.versions, self.space = reading
            self.free_bytes = int(float(f"{free_bytes:.2g}"))
            ours = in_commands + sum(min(size, grants.get(pid, size)) for pid, size in held.items())
            capacity = max(0, total - (SERVICE_BYTES if self._is_here else NODE_BYTES))
            self.capacity_bytes = capacity // GRAIN * GRAIN
            self.foreign_bytes = int(max(0, capacity - available - ours)) // GRAIN * GRAIN
        self.is_known = True

    def _read(self, pids: list[int], is_wanted: bool) -> HostReading | None:
        """Another node is asked only while a run waits, because any task keeps it from being let go."""
        if self._is_here:
            return read_host(pids)
        if self._answer is None:
            is_stale = self._stays and time.monotonic() > self._asked_at + IDLE_READING_SECONDS
            if is_stale or (
                (is_wanted or not self.is_known) and time.monotonic() > self._asked_at + READING_SECONDS
            ):
                self._asked_at, self._answer = (
                    time.monotonic(),
                    actors.start_task(self._node, read_host, pids),
                )
            return None
        if not ray.wait([self._answer], timeout=0)[0]:
            return None
        answer, self._answer = self._answer, None
        reading: HostReading = ray.get(answer)
        return reading
