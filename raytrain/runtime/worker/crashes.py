"""Tells a worker that crashed from one that was killed. Ray reports both alike."""

import faulthandler
import os
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TextIO

import psutil

from raytrain.runtime.service.environment import node_folder

KEPT_SECONDS = 3600
_PREFIX = "Fatal Python error: "


def _file_of(pid: int) -> Path:
    return node_folder() / "crashes" / f"{os.uname().nodename}-{pid}"


@cache
def leave_a_trace() -> TextIO:
    """If this process crashes from now on, its Python stack goes to a file. Old files are removed."""
    own = _file_of(os.getpid())
    own.parent.mkdir(parents=True, exist_ok=True)
    for other in own.parent.glob(f"{os.uname().nodename}-*"):
        with suppress(OSError, ValueError):
            is_old = other.stat().st_mtime < time.time() - KEPT_SECONDS
            if is_old and not psutil.pid_exists(int(other.name.rpartition("-")[2])):
                other.unlink()
    file = own.open("w")
    faulthandler.enable(file)
    return file  # The cache keeps it open.


def crash_of(pid: int) -> str | None:
    """Such as "Segmentation fault". An abort outside training is Ray's, when it loses its cluster."""
    try:
        trace = _file_of(pid).read_text(errors="replace")
    except FileNotFoundError:
        return None
    cause = trace.partition("\n")[0]
    stack = trace.partition("Current thread")[2].partition("\n\n")[0]
    is_ours = cause.startswith(_PREFIX) and ("Aborted" not in cause or "raytrain/training" in stack)
    return cause.removeprefix(_PREFIX) if is_ours else None
