"""One node's GPUs as the scheduler knows them: read now and then, with our own use taken out."""

import logging
import math
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import ray

from raytrain.runtime import actors
from raytrain.runtime.cluster.gpus import GpuReading, read_gpus
from raytrain.scheduling.snapshot import Device

log = logging.getLogger(__name__)

READING_SECONDS = 3.0
STALE_SECONDS = 20.0


class NodeGpus:
    def __init__(self, node: str, count: int, is_here: bool) -> None:
        self._node, self._count, self._is_here = node, count, is_here
        self._last_read: dict[int, Device] = {}
        self.devices: list[Device] | None = None  # None until they are read; empty if they are logical
        self._read_at = self._asked_at = -math.inf
        self._answer: Any = None
        self._our_pids: set[int] = set()
        self._our_limits = Counter[int]()

    @property
    def is_fresh(self) -> bool:
        return self.devices == [] or time.monotonic() - self._read_at < STALE_SECONDS

    def update(self, our_pids: Collection[int], our_limits: Counter[int], is_wanted: bool) -> None:
        """`our_limits` is the most that our processes hold on each device."""
        # All that was ours since the last reading counts, because a run's memory is freed after it ends.
        self._our_pids.update(our_pids)
        self._our_limits |= our_limits
        try:
            readings = self._read(is_wanted)
        except Exception as error:
            log.warning("cannot read the GPUs of node %s: %s", self._node[:8], actors.own_error(error))
            return
        if readings is not None:
            self._take(readings)
            self._our_pids, self._our_limits = set(our_pids), our_limits.copy()

    def _read(self, is_wanted: bool) -> list[GpuReading | str] | None:
        """Another node is asked only while a run waits, because any task keeps it from being let go."""
        if self._answer is not None:
            if not ray.wait([self._answer], timeout=0)[0]:
                return None
            answer, self._answer = self._answer, None
            return list(ray.get(answer))
        if self.devices == [] or time.monotonic() < self._asked_at + READING_SECONDS:
            return None
        if self._is_here:
            self._asked_at = time.monotonic()
            return read_gpus(self._count)
        if is_wanted or self.devices is None:
            self._asked_at = time.monotonic()
            self._answer = actors.start_task(self._node, read_gpus, self._count)
        return None

    def _take(self, readings: Sequence[GpuReading | str]) -> None:
        # GPUs that were real never become logical, or their runs would train on the CPU.
        readings = readings or ["its driver is gone"] * len(self.devices or ())
        self._read_at, self.devices = time.monotonic(), [self._device(*each) for each in enumerate(readings)]

    def _device(self, index: int, reading: GpuReading | str) -> Device:
        before = self._last_read.get(index, Device(index))
        if isinstance(reading, str):
            return replace(before, kind=f"{before.kind} (unreadable: {reading})", drained=True)
        foreign = reading.foreign_bytes(self._our_pids, self._our_limits[index], before.foreign_bytes)
        self._last_read[index] = Device(
            index,
            reading.name,
            reading.memory_bytes,
            foreign,
            capability=reading.capability,
            label=reading.label,
            others=tuple(reading.others(self._our_pids, self._our_limits[index])),
        )
        return self._last_read[index]
