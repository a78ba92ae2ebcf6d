"""What a worker's process, machine and GPU use. A thread reads it, so that no step waits for a driver."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import psutil

from raytrain.metrics import Record, rounded
from raytrain.runtime.cluster.gpus import read_sensors

READING_SECONDS = 2.0


class Meter:
    def __init__(self, gpu: int | None, tell: Callable[[Record], None]) -> None:
        self._gpu, self._tell, self._process = gpu, tell, psutil.Process()
        self._closed = threading.Event()
        self._cpu: tuple[float, float] | None = None
        self._host: tuple[float, float] | None = None
        self._first_joules: float | None = None

    def __enter__(self) -> Self:
        self._tell(self.read())
        threading.Thread(target=self._read_regularly, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    def read(self) -> Record:
        values = {"memory_bytes": float(self._process.memory_info().rss)}
        before, self._cpu = self._cpu, (time.process_time(), time.monotonic())
        values["host_memory"] = psutil.virtual_memory().percent / 100
        times, earlier = psutil.cpu_times(), self._host
        self._host = sum(times[:8]), times.idle + times.iowait  # the rest is counted in these
        if earlier and self._host[0] > earlier[0]:
            values["host_load"] = max(0.0, 1 - (self._host[1] - earlier[1]) / (self._host[0] - earlier[0]))
        if before:
            values["cpu_cores"] = (self._cpu[0] - before[0]) / (self._cpu[1] - before[1])
        values |= {} if self._gpu is None else read_sensors(self._gpu)
        if (joules := values.get("gpu_joules")) is not None:
            self._first_joules = joules if self._first_joules is None else self._first_joules
            values["gpu_joules"] -= self._first_joules
        return {name: round(value) if value > 9999 else rounded(value) for name, value in values.items()}

    def _read_regularly(self) -> None:
        with suppress(Exception):  # the attempt is over or the service is gone, which its reports find too
            while not self._closed.wait(READING_SECONDS):
                self._tell(self.read())
