"""One node's memory as the scheduler knows it: what runs can have, and how much of that others hold."""

import logging
import math
import time
from collections.abc import Mapping
from typing import Any

import ray

from raytrain.runtime import actors
from raytrain.utils.memory import Memory, host_memory, private_bytes_of

log = logging.getLogger(__name__)

READING_SECONDS = 5.0  # for another node; the service's own is read in every cycle
SERVICE_BYTES, NODE_BYTES = 2**30, 2**28  # that raytrain and Ray keep for themselves
GRAIN = 2**26  # so that the cluster's view does not change with every page


def read_memory(pids: list[int]) -> tuple[Memory, dict[int, int]]:
    return host_memory(), private_bytes_of(pids)


class NodeMemory:
    def __init__(self, node: str, is_here: bool) -> None:
        self._node, self._is_here = node, is_here
        self._answer: Any = None
        self._asked_at = -math.inf
        self.is_known = False
        self.capacity_bytes: int | None = None  # None if it cannot be read
        self.foreign_bytes = 0

    def update(self, grants: Mapping[int, float], is_wanted: bool, in_commands: int = 0) -> None:
        """`grants` is what each of our workers may hold, by process id. Any more counts as foreign."""
        try:
            if not (reading := self._read(list(grants), is_wanted)):
                return
        except Exception as error:
            log.warning("cannot read the memory of node %s: %s", self._node[:8], actors.own_error(error))
        else:
            (total, available), held = reading
            ours = in_commands + sum(min(size, grants.get(pid, size)) for pid, size in held.items())
            capacity = max(0, total - (SERVICE_BYTES if self._is_here else NODE_BYTES))
            self.capacity_bytes = capacity // GRAIN * GRAIN
            self.foreign_bytes = int(max(0, capacity - available - ours)) // GRAIN * GRAIN
        self.is_known = True

    def _read(self, pids: list[int], is_wanted: bool) -> tuple[Memory, dict[int, int]] | None:
        """Another node is asked only while a run waits, because any task keeps it from being let go."""
        if self._is_here:
            return read_memory(pids)
        if self._answer is None:
            if (is_wanted or not self.is_known) and time.monotonic() > self._asked_at + READING_SECONDS:
                self._asked_at, self._answer = (
                    time.monotonic(),
                    actors.start_task(self._node, read_memory, pids),
                )
            return None
        if not ray.wait([self._answer], timeout=0)[0]:
            return None
        answer, self._answer = self._answer, None
        reading: tuple[Memory, dict[int, int]] = ray.get(answer)
        return reading
