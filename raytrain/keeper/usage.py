"""Measures the memory, cores and GPUs that a command's processes use, and compares them with its grant."""

import math
import time
from contextlib import suppress

import psutil

from raytrain.keeper.process_tree import descendants
from raytrain.keeper.subreaper import Subreaper
from raytrain.metrics import Record, rounded
from raytrain.types.commands import MAX_PROCESSES, Grant, Process, Use
from raytrain.utils import formatting as fmt
from raytrain.utils.memory import private_bytes
from raytrain.utils.processes import identify

READING_SECONDS = 1.0
BUSY_GPU_LOAD = 0.02
BUSY_CORES = 0.1


class UsageMeter:
    """This process's CUDA_VISIBLE_DEVICES must name the granted GPUs, since it decides which are read."""

    def __init__(self, grant: Grant, subreaper: Subreaper) -> None:
        self._grant = grant
        self._subreaper = subreaper
        self._read_at = -math.inf
        self._cpu_seconds = 0.0
        self.use = Use()
        self.readings = Record()
        self.busy_at = time.monotonic()
        # The warning is never taken back, because a grant must cover the peak.
        self.excess_warning: str | None = None

    def read(self) -> None:
        """Takes a new reading, unless the last one is recent."""
        elapsed = time.monotonic() - self._read_at
        if elapsed < READING_SECONDS:
            return
        self._read_at = time.monotonic()

        processes, host_bytes, cpu_seconds = self._read_processes()
        self.readings = {"memory_bytes": host_bytes}
        if elapsed < math.inf:  # The first reading has no earlier one to take a rate from.
            self.readings["cpu_cores"] = rounded(max(0.0, cpu_seconds - self._cpu_seconds) / elapsed)
        self._cpu_seconds = cpu_seconds

        gpu_bytes, gpu_load = self._read_gpus({pid for pid, _ in processes})
        self.use = Use(processes=processes[:MAX_PROCESSES], host_bytes=host_bytes, gpu_bytes=gpu_bytes)
        if self._is_busy(gpu_load):
            self.busy_at = self._read_at
        if not self.excess_warning:
            self.excess_warning = self._describe_excess()

    def _is_busy(self, gpu_load: float | None) -> bool:
        if gpu_load is None:  # A logical GPU computes on the cores.
            return (self.readings.get("cpu_cores") or 0) > BUSY_CORES
        return gpu_load > BUSY_GPU_LOAD

    def _read_processes(self) -> tuple[list[Process], int, float]:
        """Returns the processes, their host memory and their CPU time.

        The command comes first. The subreaper comes second, because it lives until all the others are gone.
        """
        processes = []
        host_bytes = 0
        cpu_seconds = 0.0
        for process in descendants(self._subreaper.pid):
            with suppress(psutil.Error, OSError):
                processes.append(identify(process.pid))
                own_bytes = private_bytes(process)
                own_seconds = sum(process.cpu_times()[:4])  # user and system, with its reaped children's
                host_bytes += own_bytes
                cpu_seconds += own_seconds

        command_pid = self._subreaper.command_pid
        processes.sort(key=lambda process: process[0] != command_pid)
        is_command_listed = any(pid == command_pid for pid, _ in processes)
        if command_pid and not is_command_listed:
            processes.insert(0, (command_pid, 0))
        with suppress(OSError):
            processes.insert(1, identify(self._subreaper.pid))
        return processes, host_bytes, cpu_seconds

    def _read_gpus(self, pids: set[int]) -> tuple[list[int], float | None]:
        """Returns the memory that these processes hold on each GPU, and the highest load.

        The load is None without a real GPU. A GPU that reports no load counts as busy.
        """
        if not any(self._grant.gpu_bytes):
            return [], None
        from raytrain.runtime.cluster.gpus import read_gpus, read_sensors

        gpus = read_gpus(len(self._grant.devices))
        sensors = [read_sensors(index) for index in range(len(gpus))]
        if sensors:
            self.readings |= {name: value for name, value in sensors[0].items() if name != "gpu_joules"}

        held_bytes = []
        for gpu in gpus:
            if isinstance(gpu, str):  # It cannot be read.
                held_bytes.append(0)
            else:
                held_bytes.append(sum(gpu.used_by.get(pid, 0) for pid in pids))
        load = max((values.get("gpu_load", 1.0) for values in sensors), default=1.0)
        return held_bytes, load

    def _describe_excess(self) -> str | None:
        grant = self._grant
        for device, held, granted in zip(grant.devices, self.use.gpu_bytes, grant.gpu_bytes, strict=False):
            if held > granted:
                return (
                    f"it has held {fmt.gibibytes(held)} of GPU {device}, past its {fmt.gibibytes(granted)}, "
                    "which can fail its neighbours: ask for more with --gpus"
                )
        if self.use.host_bytes > grant.memory_bytes > 0:
            return (
                f"it has held {fmt.size(self.use.host_bytes)} of memory, "
                f"past its {fmt.size(grant.memory_bytes)}: raise --memory"
            )
        return None
