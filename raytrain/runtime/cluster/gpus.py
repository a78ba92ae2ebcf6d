"""Reads this node's GPUs through NVML, which needs no CUDA context."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import psutil
import pynvml

from raytrain.types.status import GpuProcess
from raytrain.utils.formatting import storable

_NO_DRIVER_ERRORS = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_ROUNDING_BYTES = 2**26  # A process's memory is rounded, so that the cluster view does not keep changing.

# It returns NVML's handle of one GPU. The call is put off, so that a lost GPU fails alone.
_GetHandle = Callable[[], Any]


class ProcessOwner(NamedTuple):
    parent_pid: int
    user: str
    program: str


_UNKNOWN_OWNER = ProcessOwner(parent_pid=0, user="?", program="?")


@dataclass(frozen=True)
class GpuReading:
    name: str
    memory_bytes: int
    used_bytes: int
    used_by: dict[int, int]  # bytes by pid
    capability: float | None = None
    label: str = ""  # It selects this GPU in CUDA_VISIBLE_DEVICES.
    owners: dict[int, ProcessOwner] = field(default_factory=dict)  # by pid

    def foreign_processes(self, our_pids: Collection[int], our_limit: int) -> list[GpuProcess]:
        """Lists the processes that are neither ours nor children of ours, if those can be told apart."""
        has_foreign_pid_namespace = not self._lists_any(our_pids) and not self.owners
        if our_limit and has_foreign_pid_namespace:
            return []
        processes = []
        for pid in sorted(self.used_by.keys() - set(our_pids)):
            owner = self.owners.get(pid, _UNKNOWN_OWNER)
            if owner.parent_pid not in our_pids:
                rounded_bytes = self.used_by[pid] // _ROUNDING_BYTES * _ROUNDING_BYTES
                processes.append(
                    GpuProcess(pid=pid, user=owner.user, name=owner.program, bytes=rounded_bytes)
                )
        return processes

    def foreign_bytes(self, our_pids: Collection[int], our_limit: int, previous: int) -> int:
        """Returns the memory that other programs hold.

        Our processes hold `our_limit` bytes at most, and `previous` is the last answer.
        """
        if self._lists_any(our_pids):
            children = {pid for pid, owner in self.owners.items() if owner.parent_pid in our_pids}  # proofs
            our_bytes = sum(self.used_by.get(pid, 0) for pid in {*our_pids, *children})
            return max(0, self.used_bytes - our_bytes)
        if not our_limit:
            return self.used_bytes
        # In a container NVML gives the host's pids, so ours cannot be told from the others. The last answer
        # then stands, as far as the memory in use allows.
        return min(self.used_bytes, max(previous, self.used_bytes - our_limit))

    def _lists_any(self, pids: Collection[int]) -> bool:
        return not self.used_by.keys().isdisjoint(pids)


def read_gpus(count: int) -> list[GpuReading | str]:
    """Reads the GPUs in the order of a worker's torch. One that cannot be read gives its error's text.

    `count` is the number of GPUs that Ray knows of. Without a driver the list is empty: they are logical.
    """
    try:
        # NVML is left open: on a GPU that nothing else uses, each new start would wake the driver.
        pynvml.nvmlInit()
        return [_read_gpu(get_handle, label_of(index)) for index, get_handle in enumerate(_visible_gpus())]
    except pynvml.NVMLError as error:
        if error.value in _NO_DRIVER_ERRORS:
            return []
        return [str(error)] * count


def label_of(index: int) -> str:
    """Returns what selects this GPU in a process that does not inherit this one's CUDA_VISIBLE_DEVICES."""
    labels = [label.strip() for label in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    if index < len(labels) and labels[index]:
        return labels[index]
    return str(index)


def card_and_driver(index: int) -> tuple[str, str]:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetName(_handle_of(index)), pynvml.nvmlSystemGetDriverVersion()


def read_sensors(index: int) -> dict[str, float]:
    """A sensor that this GPU lacks is left out. The energy counts from when the driver was loaded."""
    sensors: dict[str, Callable[[Any], float]] = {
        "gpu_load": lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
        "gpu_memory_bytes": lambda gpu: _memory_info(gpu).used,
        "gpu_celsius": lambda gpu: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
        "gpu_watts": lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
        "gpu_joules": lambda gpu: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000,
    }
    values = {}
    with suppress(pynvml.NVMLError, IndexError):
        pynvml.nvmlInit()
        handle = _handle_of(index)
        for name, read in sensors.items():
            with suppress(pynvml.NVMLError):
                values[name] = float(read(handle))
    return values


def _handle_of(index: int) -> Any:
    get_handle = _visible_gpus()[index]
    return _as_cuda_sees(get_handle())


def _as_cuda_sees(handle: Any) -> Any:
    """NVML lists a card that is divided by MIG as a whole, and CUDA takes the first slice that it may use."""
    try:
        mode, _ = pynvml.nvmlDeviceGetMigMode(handle)
    except pynvml.NVMLError:  # The card has no MIG, or this is a slice already.
        return handle
    if mode != pynvml.NVML_DEVICE_MIG_ENABLE:
        return handle
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with suppress(pynvml.NVMLError):  # No slice has this index, or it is another container's.
            return pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)


def _visible_gpus() -> list[_GetHandle]:
    """Applies CUDA_VISIBLE_DEVICES, which NVML itself ignores."""
    all_gpus: list[_GetHandle] = [
        partial(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(pynvml.nvmlDeviceGetCount())
    ]
    labels = os.environ.get("CUDA_VISIBLE_DEVICES")
    if labels is None:
        return all_gpus
    visible = []
    for label in labels.split(","):
        get_handle = _find_gpu(label.strip(), all_gpus)
        if get_handle is None:  # CUDA also ignores all that follows an invalid entry.
            break
        visible.append(get_handle)
    return visible


def _find_gpu(label: str, all_gpus: list[_GetHandle]) -> _GetHandle | None:
    """A label is a MIG slice's UUID, an index, or the start of a GPU's UUID."""
    if label.startswith("MIG-"):
        return partial(pynvml.nvmlDeviceGetHandleByUUID, label)
    for index, get_handle in enumerate(all_gpus):
        if label == str(index):
            return get_handle
        if label.startswith("GPU-"):
            with suppress(pynvml.NVMLError):
                if pynvml.nvmlDeviceGetUUID(get_handle()).startswith(label):
                    return get_handle
    return None


def _read_gpu(get_handle: _GetHandle, label: str) -> GpuReading | str:
    try:
        handle = _as_cuda_sees(get_handle())
        used_by = _memory_by_pid(handle)
        name = pynvml.nvmlDeviceGetName(handle)
        capability = _compute_capability(handle)
        memory_bytes, used_bytes = _total_and_used_bytes(handle)
        return GpuReading(
            name=name,
            memory_bytes=memory_bytes,
            used_bytes=used_bytes,
            used_by=used_by,
            capability=capability,
            label=label,
            owners=_owners_of(used_by),
        )
    except pynvml.NVMLError as error:
        return str(error)


def _memory_by_pid(handle: Any) -> dict[int, int]:
    try:
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    except pynvml.NVMLError:  # WSL and some containers list no processes.
        return {}
    return {process.pid: process.usedGpuMemory for process in processes if process.usedGpuMemory}


def _owners_of(pids: Collection[int]) -> dict[int, ProcessOwner]:
    owners = {}
    for pid in pids:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            owners[pid] = ProcessOwner(
                parent_pid=process.ppid(), user=storable(process.username()), program=storable(process.name())
            )
    return owners


def _compute_capability(handle: Any) -> float | None:
    try:
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    except pynvml.NVMLError:  # A MIG slice does not report it.
        return None
    return float(major + minor / 10)


def _memory_info(handle: Any) -> Any:
    """Version 2 counts the driver's reserved memory apart from the memory in use."""
    return pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)


def _total_and_used_bytes(handle: Any) -> tuple[int, int]:
    try:
        memory = _memory_info(handle)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
            raise
        host = psutil.virtual_memory()  # Such a GPU has unified memory, which it shares with the host.
        return host.total, host.total - host.available
    return memory.total - memory.reserved, memory.used
