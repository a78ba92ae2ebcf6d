"""What a command's processes hold and use, held against its grant."""

import math
import time
from contextlib import suppress

import psutil

from raytrain.keeper.subreaper import Subreaper, descendants
from raytrain.metrics import Record, rounded
from raytrain.types.commands import MAX_PROCESSES, Grant, Process, Use
from raytrain.utils import formatting as fmt
from raytrain.utils.memory import private_bytes
from raytrain.utils.processes import identify

READING_SECONDS = 1.0
BUSY_GPU, BUSY_CORES = 0.02, 0.1


class UsageMeter:
    """NVML numbers the devices as this process's CUDA_VISIBLE_DEVICES does, so that must be the grant's."""

    def __init__(self, grant: Grant, shepherd: Subreaper) -> None:
        self._grant, self._shepherd = grant, shepherd
        self._read_at, self._cpu_seconds = -math.inf, 0.0
        self.use, self.readings = Use(), Record()
        self.busy_at = time.monotonic()
        self.excess: str | None = None  # it stays, since the most that was held is what needs a grant

    def read(self) -> None:
        if (since := time.monotonic() - self._read_at) < READING_SECONDS:
            return
        self._read_at = time.monotonic()
        processes, host_bytes, cpu_seconds = self._processes()
        self.readings = {"memory_bytes": host_bytes}
        if since < math.inf:
            self.readings["cpu_cores"] = rounded(max(0.0, cpu_seconds - self._cpu_seconds) / since)
        self._cpu_seconds = cpu_seconds
        held, load = self._gpus({pid for pid, _ in processes})
        self.use = Use(processes[:MAX_PROCESSES], host_bytes, held)
        # A logical GPU computes on the cores.
        if (self.readings.get("cpu_cores") or 0) > BUSY_CORES if load is None else load > BUSY_GPU:
            self.busy_at = self._read_at
        self.excess = self.excess or self._excess()

    def _processes(self) -> tuple[list[Process], int, float]:
        """The command comes first. Its parent is among them, because that lives until the last has gone."""
        shepherd, found, host_bytes, cpu_seconds = self._shepherd, [], 0, 0.0
        for process in descendants(shepherd.pid):
            with suppress(psutil.Error, OSError):
                found.append(identify(process.pid))
                host_bytes, cpu_seconds = (
                    host_bytes + private_bytes(process),
                    cpu_seconds + sum(process.cpu_times()[:4]),
                )
        found.sort(key=lambda process: process[0] != shepherd.command_pid)
        if shepherd.command_pid and (not found or found[0][0] != shepherd.command_pid):
            found.insert(0, (shepherd.command_pid, 0))
        with suppress(OSError):
            found.insert(1, identify(shepherd.pid))
        return found, host_bytes, cpu_seconds

    def _gpus(self, pids: set[int]) -> tuple[list[int], float | None]:
        """What it holds on each, and the highest load. A card that tells no load counts as busy."""
        if not any(self._grant.gpu_bytes):
            return [], None
        from raytrain.runtime.cluster.gpus import read_gpus, read_sensors

        cards = read_gpus(len(self._grant.devices))
        sensors = [read_sensors(index) for index in range(len(cards))]
        self.readings |= {name: value for name, value in (sensors or [{}])[0].items() if name != "gpu_joules"}
        held = [
            0 if isinstance(card, str) else sum(card.used_by.get(pid, 0) for pid in pids) for card in cards
        ]
        return held, max((each.get("gpu_load", 1.0) for each in sensors), default=1.0)

    def _excess(self) -> str | None:
        grant, use = self._grant, self.use
        for device, held, granted in zip(grant.devices, use.gpu_bytes, grant.gpu_bytes, strict=False):
            if held > granted:
                what = f"it has held {fmt.gibibytes(held)} of GPU {device}, past its {fmt.gibibytes(granted)}"
                return f"{what}, which can fail its neighbours: ask for more with --gpus"
        if use.host_bytes > grant.memory_bytes > 0:
            most, reserved = fmt.size(use.host_bytes), fmt.size(grant.memory_bytes)
            return f"it has held {most} of memory, past its {reserved}: raise --memory"
        return None
