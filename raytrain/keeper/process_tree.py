"""Finds and ends all of a command's processes, including those that daemonise."""

import ctypes
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

from raytrain.handover import KEEPER_MODULE
from raytrain.utils.backoff import pauses

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Makes this process a child subreaper, so that a descendant which daemonises stays a descendant."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants(pid: int) -> list[psutil.Process]:
    """Returns the live descendants of a process.

    A command may queue other runs. Their keepers have grants of their own, so their trees are left out.
    """
    found = []
    pids_of_other_runs = set[int]()
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                if process.ppid() in pids_of_other_runs or _is_keeper(process):
                    pids_of_other_runs.add(process.pid)
                elif _is_running(process):
                    found.append(process)
    return found


def _is_running(process: psutil.Process) -> bool:
    """A process whose main thread has exited shows as a zombie while its other threads run on."""
    return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1


def _is_keeper(process: psutil.Process) -> bool:
    """This also matches a sleeping keeper, which is a shell whose arguments end in the same way."""
    arguments = process.cmdline()
    # A process has no command line for a moment while it execs.
    if not arguments and process.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)
        arguments = process.cmdline()
    return arguments[-4:-1] == ["-P", "-m", KEEPER_MODULE]


def end_descendants(grace_seconds: float, *, hang_up: bool, reap: Callable[[], object]) -> None:
    """Sends SIGTERM once, and SIGKILL after the grace period, until this process has no descendant left.

    `hang_up` adds SIGHUP, since an interactive shell ignores SIGTERM. `reap` is called before each scan.
    """
    polite_signals = [signal.SIGTERM]
    if hang_up:
        polite_signals.append(signal.SIGHUP)
    polite_signals.append(signal.SIGCONT)  # A stopped process handles no signal until it is continued.

    deadline = time.monotonic() + grace_seconds
    has_asked = False
    empty_scans = 0
    for pause in pauses(0.01):
        reap()
        processes = descendants(os.getpid())
        empty_scans = 0 if processes else empty_scans + 1
        if empty_scans == 2:  # A process that forks and exits can slip through a single scan.
            return
        if time.monotonic() > deadline:
            _send_signals(processes, [signal.SIGKILL])
        elif processes and not has_asked:
            _send_signals(processes, polite_signals)
            has_asked = True
        time.sleep(min(pause, 0.1))


def _send_signals(processes: Sequence[psutil.Process], signals: Sequence[signal.Signals]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            for signum in signals:
                process.send_signal(signum)
