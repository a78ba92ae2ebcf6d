"""Whether a process is still there, also one of another account, and without signalling it."""

import os
from pathlib import Path
from typing import Literal

Fate = Literal["alive", "stopped", "gone", "unknown"]


def own_pid_space() -> str:
    """A process id means something only in one boot of one machine, and in one namespace."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{Path('/proc/self/ns/pid').stat().st_ino}"


def is_this_boot(space: str) -> bool:
    return space.partition("/")[0] == own_pid_space().partition("/")[0]


def _state_and_start(pid: int) -> tuple[bytes, int]:
    """The start is in ticks since the boot, which no change of the clock moves."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return fields[0], int(fields[19])


def identify(pid: int) -> tuple[int, int]:
    return pid, _state_and_start(pid)[1]


def process_state(space: str, process: tuple[int, int]) -> Fate:
    """Call it on the machine where the process was."""
    if space != own_pid_space():
        return "unknown" if is_this_boot(space) else "gone"
    try:
        state, start = _state_and_start(process[0])
    except OSError:
        try:
            os.getpgid(process[0])  # /proc may hide other accounts' processes
        except ProcessLookupError:
            return "gone"
        return "alive"
    return "gone" if start != process[1] or state == b"Z" else "stopped" if state == b"T" else "alive"
