"""Finds a service's processes by the mark that they inherit, so that no other is ever touched."""

import os
import time
from contextlib import suppress

import psutil

from raytrain.runtime.service.environment import MARK

KILL_TIMEOUT_SECONDS = 10


def marked(mark: str) -> list[psutil.Process]:
    """Returns the processes, other than this one, that have the mark in their environment."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(MARK) == mark:
                found.append(process)
    return found


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def kill_marked(mark: str) -> None:
    """Scans again after each round of kills, since a process may have forked in the meantime."""
    deadline = time.monotonic() + KILL_TIMEOUT_SECONDS
    while (processes := marked(mark)) and time.monotonic() < deadline:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        while any(map(is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(0.02)
