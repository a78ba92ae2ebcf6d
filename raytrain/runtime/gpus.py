"""A node's GPUs, through NVML, which needs no CUDA context."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pynvml


@dataclass(frozen=True)
class GpuReading:
    name: str
    memory_bytes: int
    used_bytes: int
    used_by: dict[int, int]  # by process id

    def foreign_bytes(self, our_pids: Collection[int], our_limit: int, before: int) -> int:
        """What other programs hold. Ours hold `our_limit` at most, and `before` is the last answer."""
        if self.used_by.keys() & our_pids:
            return max(0, self.used_bytes - sum(self.used_by.get(pid, 0) for pid in set(our_pids)))
        if not our_limit:
            return self.used_bytes
        # In a container NVML gives the host's process ids, so ours cannot be told from the others.
        return min(self.used_bytes, max(before, self.used_bytes - our_limit))


def read_gpus() -> list[GpuReading]:
    """In the order in which a worker's torch numbers them. Empty without a driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    # NVML is left open: on a GPU that nothing else uses, each new start would wake the driver.
    return [_reading(handle) for handle in _visible()]


def read_sensors(index: int) -> dict[str, float]:
    """What this GPU cannot tell is left out. The energy is that since the driver was loaded."""
    sensors: dict[str, Callable[[Any], float]] = {
        "gpu_load": lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
        "gpu_memory_bytes": lambda gpu: (
            pynvml.nvmlDeviceGetMemoryInfo(gpu, version=pynvml.nvmlMemory_v2).used
        ),
        "gpu_celsius": lambda gpu: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
        "gpu_watts": lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
        "gpu_joules": lambda gpu: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000,
    }
    values = {}
    with suppress(pynvml.NVMLError, IndexError):
        pynvml.nvmlInit()
        handle = _visible()[index]
        for name, read in sensors.items():
            with suppress(pynvml.NVMLError):
                values[name] = float(read(handle))
    return values


def _visible() -> list[Any]:
    handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return handles
    visible = []
    for name in map(str.strip, listed.split(",")):
        matching = [
            handle
            for index, handle in enumerate(handles)
            if name == str(index)
            or (name.startswith("GPU-") and pynvml.nvmlDeviceGetUUID(handle).startswith(name))
        ]
        if not matching:
            break  # as CUDA does
        visible.append(matching[0])
    return visible


def _reading(handle: Any) -> GpuReading:
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    used_by = {process.pid: process.usedGpuMemory for process in processes if process.usedGpuMemory}
    return GpuReading(pynvml.nvmlDeviceGetName(handle), memory.total - memory.reserved, memory.used, used_by)
