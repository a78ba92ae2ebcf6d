"""A real memory limit, on a cgroup below the test's own."""

import secrets
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest


class MemoryCap:
    def __init__(self):
        paths = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        own, is_v1 = (f"memory{paths['memory']}", True) if "memory" in paths else (f".{paths['']}", False)
        self.folder = Path("/sys/fs/cgroup", own, f"raytrain-test-{secrets.token_hex(4)}")
        self._limit = self.folder / ("memory.limit_in_bytes" if is_v1 else "memory.max")
        self._no_limit = "-1" if is_v1 else "max"
        self.folder.mkdir()
        if not self._limit.exists():
            self.folder.rmdir()
            raise OSError("the memory controller is not delegated")

    @property
    def prefix(self):
        """What a command starts with, to run inside."""
        return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(self.folder / "cgroup.procs")]

    def set(self, limit):
        self._limit.write_text(self._no_limit if limit is None else str(int(limit)))

    def remove(self):
        for _ in range(100):  # killed processes take a moment to leave
            with suppress(OSError):
                return self.folder.rmdir()
            time.sleep(0.1)
        return None


@contextmanager
def memory_cap(limit):
    try:
        cap = MemoryCap()
    except OSError as error:
        pytest.skip(f"capping memory needs a cgroup of its own: {error}")
    try:
        cap.set(limit)
        yield cap
    finally:
        cap.remove()
