"""This machine's memory as this process may use it. psutil alone knows nothing of a cgroup's limit."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")


class Memory(NamedTuple):
    total_bytes: int
    available_bytes: int


class _Controller(NamedTuple):
    """The names of the memory controller's files, in one version of cgroups."""

    mount: str
    limit: str
    usage: str
    events: str
    stat_prefix: str


_V1 = _Controller("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "memory.oom_control", "total_")
_V2 = _Controller("", "memory.max", "memory.current", "memory.events", "")


def host_memory() -> Memory:
    """Under the tightest limit of its cgroup and of those above it. File pages count as available."""
    system = psutil.virtual_memory()
    total = system.total
    available = system.available
    for folder, names in _cgroups():
        with suppress(OSError, ValueError):  # it has no limit
            limit = int((folder / names.limit).read_text())
            stat = _counts(folder / "memory.stat")
            cached = sum(stat.get(f"{names.stat_prefix}{kind}_file", 0) for kind in ("active", "inactive"))
            used = int((folder / names.usage).read_text()) - cached
            total = min(total, limit)
            available = min(available, max(0, limit - used))
    allotted = int(os.environ.get("RAYTRAIN_NODE_MEMORY") or 0)
    if allotted:  # by a batch system that has no cgroups
        total = min(total, allotted)
        available = min(available, allotted)
    return Memory(total, available)


def oom_kills() -> int:
    """How many processes the kernel has killed for memory: in its cgroup, or else on the machine."""
    for path in (*(folder / names.events for folder, names in _cgroups()), PROC / "vmstat"):
        with suppress(OSError, KeyError):
            return _counts(path)["oom_kill"]
    return 0


def private_bytes(process: psutil.Process) -> int:
    """Its part of the memory that no file backs, so a page that forks share counts once in their sum."""
    with suppress(OSError):
        share = re.search(
            r"^Pss_Anon: +(\d+) kB", (PROC / f"{process.pid}/smaps_rollup").read_text(), re.MULTILINE
        )
        if share:
            return int(share[1]) * 1024
    # Linux before 5.3 does not tell that, and no kernel tells it of another account's process.
    info = process.memory_info()
    return int(info.rss - getattr(info, "shared", 0))


def private_bytes_of(pids: Iterable[int]) -> dict[int, int]:
    found = {}
    for pid in pids:
        with suppress(psutil.Error):
            found[pid] = private_bytes(psutil.Process(pid))
    return found


def _cgroups() -> Iterator[tuple[Path, _Controller]]:
    """Its own first. In a container the mount may be its own cgroup, so that only the last one exists."""
    with suppress(OSError):
        paths = dict(line.split(":", 2)[1:] for line in (PROC / "self/cgroup").read_text().splitlines())
        names, own = (_V1, paths["memory"]) if "memory" in paths else (_V2, paths.get("", "/"))
        inner = Path(own.lstrip("/"))
        yield from ((CGROUPS / names.mount / each, names) for each in (inner, *inner.parents))


def _counts(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}
