"""Temporary files and folders. Their names say whose they are, so that a killed process's can be cleared."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def _host_prefix() -> str:
    """Containers may share a name and a folder, and still not see each other's processes."""
    namespace = Path("/proc/self/ns/pid")  # a member's laptop may have none
    return f".raytrain@{os.uname().nodename}@{namespace.stat().st_ino if namespace.exists() else 0}@"


def scratch_name() -> str:
    return f"{_host_prefix()}{os.getpid()}-{os.urandom(4).hex()}"


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """By default in the system's temporary folder. It may be renamed, and then stays."""
    parent = parent or Path(tempfile.gettempdir())
    parent.mkdir(parents=True, exist_ok=True)
    folder = parent / scratch_name()
    folder.mkdir(mode=0o700)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def clear_abandoned(*folders: Path) -> None:
    """Removes what this machine's dead processes left directly in these folders."""
    import psutil  # slow to import, and every command loads this module

    prefix = _host_prefix()
    for path in (path for folder in folders for path in folder.glob(f"{prefix}*")):
        pid = path.name.removeprefix(prefix).partition("-")[0]
        if pid.isdecimal() and not psutil.pid_exists(int(pid)):
            with suppress(OSError):  # it is another user's, or has just gone
                shutil.rmtree(path) if path.is_dir() else path.unlink()
