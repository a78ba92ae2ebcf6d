"""The scheduler's readings of one node's GPUs, with raytrain's own use taken out."""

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
    def __init__(self, node: str, count: int, *, is_local: bool) -> None:
        self._node = node
        self._count = count
        self._is_local = is_local
        self.devices: list[Device] | None = None  # None until they are read, and empty if they are logical.
        self._last_readable: dict[int, Device] = {}
        self._requested_at = -math.inf
        self._read_at = -math.inf
        self._readings_ref: Any = None  # Ray's reference to a remote reading that is under way.
        self._our_pids: set[int] = set()
        self._our_limits = Counter[int]()

    @property
    def is_fresh(self) -> bool:
        return self._are_logical or time.monotonic() - self._read_at < STALE_SECONDS

    @property
    def _are_logical(self) -> bool:
        return self.devices == []

    def update(self, our_pids: Collection[int], our_limits: Counter[int], *, is_wanted: bool) -> None:
        """`our_limits` is the most that our processes hold on each GPU. `is_wanted` says that a run waits."""
        # All that was ours since the last reading counts, because a run's memory is freed after it ends.
        self._our_pids.update(our_pids)
        self._our_limits |= our_limits
        try:
            readings = self._poll(is_wanted)
        except Exception as error:
            log.warning("cannot read the GPUs of node %s: %s", self._node[:8], actors.own_error(error))
            return
        if readings is not None:
            self._apply(readings)
            self._our_pids = set(our_pids)
            self._our_limits = our_limits.copy()

    def _poll(self, is_wanted: bool) -> list[GpuReading | str] | None:
        """Returns new readings if there are any. It never waits for a remote node."""
        if self._readings_ref is not None:
            return self._take_remote_readings()
        if self._are_logical or time.monotonic() < self._requested_at + READING_SECONDS:
            return None
        if self._is_local:
            self._requested_at = time.monotonic()
            return read_gpus(self._count)
        # Any task keeps the autoscaler from removing its node, so a remote node is read only when needed.
        if is_wanted or self.devices is None:
            self._requested_at = time.monotonic()
            self._readings_ref = actors.start_task(self._node, read_gpus, self._count)
        return None

    def _take_remote_readings(self) -> list[GpuReading | str] | None:
        ready, _ = ray.wait([self._readings_ref], timeout=0)
        if not ready:
            return None
        self._readings_ref = None
        return list(ray.get(ready[0]))

    def _apply(self, readings: Sequence[GpuReading | str]) -> None:
        if not readings and self.devices:
            # GPUs that were real never become logical, or their runs would train on the CPU.
            readings = ["its driver is gone"] * len(self.devices)
        self._read_at = time.monotonic()
        self.devices = [self._device_from(index, reading) for index, reading in enumerate(readings)]

    def _device_from(self, index: int, reading: GpuReading | str) -> Device:
        previous = self._last_readable.get(index, Device(index))
        if isinstance(reading, str):
            return replace(previous, kind=f"{previous.kind} (unreadable: {reading})", drained=True)
        our_limit = self._our_limits[index]
        device = Device(
            index=index,
            kind=reading.name,
            memory_bytes=reading.memory_bytes,
            foreign_bytes=reading.foreign_bytes(self._our_pids, our_limit, previous.foreign_bytes),
            capability=reading.capability,
            label=reading.label,
            others=tuple(reading.foreign_processes(self._our_pids, our_limit)),
        )
        self._last_readable[index] = device
        return device
