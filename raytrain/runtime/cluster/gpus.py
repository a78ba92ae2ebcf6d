"""A node's GPUs, through NVML, which needs no CUDA context."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import psutil
import pynvml

from raytrain.types.status import GpuProcess
from raytrain.utils.formatting import storable

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


@dataclass(frozen=True)
class GpuReading:
    name: str
    memory_bytes: int
    used_bytes: int
    used_by: dict[int, int]  # by process id
    capability: float | None = None
    label: str = ""  # what selects it in CUDA_VISIBLE_DEVICES
    owners: dict[int, tuple[int, str, str]] = field(
        default_factory=dict
    )  # each one's parent, user and program

    def others(self, our_pids: Collection[int], our_limit: int) -> list[GpuProcess]:
        """None are named where ours cannot be told from them."""
        if our_limit and not self.used_by.keys() & our_pids and not self.owners:
            return []
        owners = {pid: self.owners.get(pid, (0, "?", "?")) for pid in self.used_by.keys() - set(our_pids)}
        return [
            GpuProcess(pid, user, name, self.used_by[pid] // 2**26 * 2**26)
            for pid, (parent, user, name) in sorted(owners.items())
            if parent not in our_pids
        ]

    def foreign_bytes(self, our_pids: Collection[int], our_limit: int, before: int) -> int:
        """What other programs hold. Ours hold `our_limit` at most, and `before` is the last answer."""
        if self.used_by.keys() & our_pids:
            return max(0, self.used_bytes - sum(self.used_by.get(pid, 0) for pid in set(our_pids)))
        if not our_limit:
            return self.used_bytes
        # In a container NVML gives the host's process ids, so ours cannot be told from the others.
        return min(self.used_bytes, max(before, self.used_bytes - our_limit))


def read_gpus(count: int) -> list[GpuReading | str]:
    """In the order in which a worker's torch numbers them, with the cause for each that cannot be read.

    `count` is Ray's. Without a driver the list is empty: the GPUs are logical.
    """
    try:
        # NVML is left open: on a GPU that nothing else uses, each new start would wake the driver.
        pynvml.nvmlInit()
        return [_reading(find, label_of(index)) for index, find in enumerate(_visible())]
    except pynvml.NVMLError as error:
        return [] if error.value in _NO_DRIVER else [str(error)] * count


def label_of(index: int) -> str:
    """For a process that does not inherit this one's list of devices."""
    listed = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    return listed[index] if index < len(listed) and listed[index] else str(index)


def card_and_driver(index: int) -> tuple[str, str]:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetName(_visible()[index]()), pynvml.nvmlSystemGetDriverVersion()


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
        handle = _visible()[index]()
        for name, read in sensors.items():
            with suppress(pynvml.NVMLError):
                values[name] = float(read(handle))
    return values


def _visible() -> list[Callable[[], Any]]:
    """What finds each one's handle. That fails for a GPU that is lost, and for it alone."""
    every = [
        partial(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(pynvml.nvmlDeviceGetCount())
    ]
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(every)
    visible: list[Callable[[], Any]] = []
    for name in map(str.strip, listed.split(",")):
        if name.startswith("MIG-"):
            visible.append(partial(pynvml.nvmlDeviceGetHandleByUUID, name))
        elif named := [
            find for index, find in enumerate(every) if name == str(index) or _has_uuid(find, name)
        ]:
            visible.append(named[0])
        else:
            break  # as CUDA does
    return visible


def _has_uuid(find: Callable[[], Any], start: str) -> bool:
    with suppress(pynvml.NVMLError):
        return start.startswith("GPU-") and bool(pynvml.nvmlDeviceGetUUID(find()).startswith(start))
    return False


def _reading(find: Callable[[], Any], label: str) -> GpuReading | str:
    try:
        handle, used_by = find(), {}
        with suppress(pynvml.NVMLError):  # WSL and some containers list no processes
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
            used_by = {process.pid: process.usedGpuMemory for process in processes if process.usedGpuMemory}
        name, capability = pynvml.nvmlDeviceGetName(handle), _capability(handle)
        return GpuReading(name, *_memory(handle), used_by, capability, label, _owners(used_by))
    except pynvml.NVMLError as error:
        return str(error)


def _owners(pids: Collection[int]) -> dict[int, tuple[int, str, str]]:
    owners = {}
    for pid in pids:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            owners[pid] = process.ppid(), storable(process.username()), storable(process.name())
    return owners


def _capability(handle: Any) -> float | None:
    with suppress(pynvml.NVMLError):  # a MIG slice does not tell
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        return float(major + minor / 10)
    return None


def _memory(handle: Any) -> tuple[int, int]:
    """Its size and the part in use."""
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
            raise
        system = psutil.virtual_memory()  # such a GPU shares the machine's
        return system.total, system.total - system.available
    return memory.total - memory.reserved, memory.used
