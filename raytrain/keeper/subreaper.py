"""The parent of all of a command's processes. It keeps the time limit, even without keeper or service."""

import ctypes
import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import psutil

from raytrain.handover import KEEPER_MODULE
from raytrain.types.commands import EndedBy, Exit
from raytrain.utils.backoff import pauses
from raytrain.utils.formatting import storable

_PR_SET_CHILD_SUBREAPER = 36
_ENDINGS = (signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class Program:
    command: list[str]
    folder: str
    environment: dict[str, str]
    output: int | None  # None: it has this terminal


def adopt_orphans() -> None:
    """A child that daemonises then stays a descendant."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants(pid: int) -> list[psutil.Process]:
    """But for the keepers of runs that were queued from inside, which have grants of their own."""
    found, others = [], set[int]()
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                if process.ppid() in others or _is_a_keeper(process):
                    others.add(process.pid)
                elif process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    found.append(process)
    return found


def _is_a_keeper(process: psutil.Process) -> bool:
    """A keeper that waits is a shell, whose arguments end in the same way."""
    arguments = process.cmdline()
    if (
        not arguments and process.status() != psutil.STATUS_ZOMBIE
    ):  # A process has none for a moment while it execs.
        time.sleep(0.01)
        arguments = process.cmdline()
    return arguments[-4:-1] == ["-P", "-m", KEEPER_MODULE]


def end_descendants(grace_seconds: float, *, hang_up: bool, meanwhile: Callable[[], object]) -> None:
    """Until none is left. An interactive shell ignores SIGTERM, and a stopped process needs SIGCONT."""
    deadline, told, empty_looks = time.monotonic() + grace_seconds, set[int](), 0
    for pause in pauses(0.01):
        meanwhile()
        # A process that forks and exits can slip through one look.
        empty_looks = 0 if (processes := descendants(os.getpid())) else empty_looks + 1
        if empty_looks == 2:
            return
        is_late = time.monotonic() > deadline
        asked = (signal.SIGTERM, *[signal.SIGHUP] * hang_up, signal.SIGCONT)
        for process in processes if is_late or not told else ():
            told.add(process.pid)
            with suppress(psutil.Error):
                for number in (signal.SIGKILL,) if is_late else asked:
                    process.send_signal(number)
        time.sleep(min(pause, 0.1))


class Subreaper:
    """The keeper's end. It must be made before the keeper has a thread."""

    def __init__(self, program: Program, seconds: float, grace_seconds: float) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._program, self._grace_seconds, self._seconds = program, grace_seconds, seconds
        self.began, self.pid = time.monotonic(), os.fork()
        if not self.pid:
            try:
                self._socket.close()
                ending = _Flock(theirs, program, grace_seconds).tend(seconds)
                theirs.send(msgspec.json.encode(ending))
            finally:
                os._exit(0)
        theirs.close()
        self.command_pid = int(self._socket.recv(100) or 0)

    @property
    def seconds_left(self) -> float:
        return self.began + self._seconds - time.monotonic()

    def set_limit(self, seconds: float) -> None:
        if seconds != self._seconds:
            self._seconds = seconds
            self._tell(seconds)

    def end(self, by: EndedBy, cause: str | None = None) -> None:
        self._tell((by, cause))

    def _tell(self, order: object) -> None:
        with suppress(OSError):  # it has ended, or has orders enough
            self._socket.send(msgspec.json.encode(order), socket.MSG_DONTWAIT)

    def wait(self, seconds: float) -> Exit | None:
        if not select.select([self._socket], [], [], seconds)[0]:
            return None
        try:
            answer = self._socket.recv(2**16)
        except ConnectionResetError:  # it left orders unread, and its answer comes next
            answer = self._socket.recv(2**16)
        self._socket.close()
        os.waitpid(self.pid, 0)
        if answer:
            return msgspec.json.decode(answer, type=Exit)
        end_descendants(self._grace_seconds, hang_up=self._program.output is None, meanwhile=lambda: None)
        return Exit(time.time(), None, cause="its parent process was killed, so its exit code is not known")


class _Flock:
    def __init__(self, keeper: socket.socket, program: Program, grace_seconds: float) -> None:
        self._keeper, self._program, self._grace_seconds = keeper, program, grace_seconds
        self._why: tuple[EndedBy, str | None] | None = None
        self._pid = 0
        self._code: int | None = None
        adopt_orphans()
        # Handlers, unlike SIG_IGN, are not inherited by the command.
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU):
            signal.signal(number, lambda *_: None)
        for number in _ENDINGS:
            signal.signal(number, lambda number, _: self._end_by("signal", cause_of_signal(number)))

    def _end_by(self, by: EndedBy, cause: str | None) -> None:
        self._why = self._why or (by, cause)

    def tend(self, seconds: float) -> Exit:
        began, program, has_terminal = time.monotonic(), self._program, self._program.output is None
        try:
            process = subprocess.Popen(
                program.command,
                cwd=program.folder,
                env=program.environment,
                stdin=None if has_terminal else subprocess.DEVNULL,
                stdout=program.output,
                stderr=program.output,
                start_new_session=not has_terminal,
            )
        except OSError as error:
            self._keeper.send(b"0")
            what = "its folder " * (error.filename == program.folder)
            why = storable(f"{what}{error.filename}: {error.strerror}")[-1000:]
            return Exit(time.time(), 127 if isinstance(error, FileNotFoundError) else 126, cause=why)
        self._pid = process.pid
        with suppress(OSError):
            self._keeper.send(b"%d" % process.pid)
        for pause in pauses(0.005):
            if self._reap() or self._why:
                break
            seconds = self._listen(min(pause, 0.2)) or seconds
            if time.monotonic() > began + seconds:
                self._end_by("time", None)
        by, cause = self._why if self._why and self._code is None else (None, None)
        end_descendants(self._grace_seconds, hang_up=has_terminal, meanwhile=self._reap)
        self._reap()
        return Exit(time.time(), self._code, by, cause)

    def _listen(self, seconds: float) -> float | None:
        """A new time limit, if one comes."""
        if not select.select([self._keeper], [], [], seconds)[0]:
            return None
        order = None
        with suppress(OSError):
            order = self._keeper.recv(2**16)
        told = msgspec.json.decode(order) if order else ["signal", "its keeper was killed"]
        if not isinstance(told, list):
            return float(told)
        self._end_by(*told)
        return None

    def _reap(self) -> bool:
        """True once the command itself has ended."""
        with suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if reaped[0] == self._pid:
                    code = os.waitstatus_to_exitcode(reaped[1])
                    self._code = 128 - code if code < 0 else code
        return self._code is not None


def cause_of_signal(number: int) -> str:
    return "its terminal was closed" if number == signal.SIGHUP else "its keeper was sent SIGTERM"
