"""What a worker's process, machine and GPU use. A thread reads it, so that no step waits for a driver."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Self

import psutil

from raytrain.metrics import Record, rounded
from raytrain.runtime.cluster.gpus import read_sensors

READING_SECONDS = 2.0


class _Times(NamedTuple):
    """In seconds. Loads are taken from the differences between two readings."""

    wall: float
    process: float
    host_total: float
    host_idle: float

    @classmethod
    def now(cls) -> Self:
        host = psutil.cpu_times()
        total = sum(host[:8])  # The fields after these are counted within them.
        return cls(time.monotonic(), time.process_time(), total, host.idle + host.iowait)


class Meter:
    def __init__(self, gpu: int | None, tell: Callable[[Record], None]) -> None:
        self._gpu = gpu
        self._tell = tell
        self._process = psutil.Process()
        self._closed = threading.Event()
        self._last_times: _Times | None = None
        self._first_joules: float | None = None

    def __enter__(self) -> Self:
        self._tell(self.read())
        threading.Thread(target=self._read_regularly, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    def read(self) -> Record:
        values = {
            "memory_bytes": float(self._process.memory_info().rss),
            "host_memory": psutil.virtual_memory().percent / 100,
        }
        before = self._last_times
        now = _Times.now()
        self._last_times = now
        if before:
            if now.host_total > before.host_total:
                idle_share = (now.host_idle - before.host_idle) / (now.host_total - before.host_total)
                values["host_load"] = max(0.0, 1 - idle_share)
            values["cpu_cores"] = (now.process - before.process) / (now.wall - before.wall)
        if self._gpu is not None:
            values |= read_sensors(self._gpu)
        if "gpu_joules" in values:  # NVML counts from the driver's start, and a run from its own.
            if self._first_joules is None:
                self._first_joules = values["gpu_joules"]
            values["gpu_joules"] -= self._first_joules
        return {name: round(value) if value > 9999 else rounded(value) for name, value in values.items()}

    def _read_regularly(self) -> None:
        # An error means that the attempt is over or the service is gone, which the reporter finds too.
        with suppress(Exception):
            while not self._closed.wait(READING_SECONDS):
                self._tell(self.read())
