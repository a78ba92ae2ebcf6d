"""The subreaper is a fork of the keeper, and the ancestor of all of a command's processes.

It enforces the time limit by itself, so the limit holds even if the keeper hangs or the service is down.
The two talk over a socket pair. The subreaper sends the command's pid, and at last its `Exit`. The keeper
sends orders as JSON: a number is a new time limit, and a pair `[ended_by, cause]` ends the command.
"""

import os
import signal
import socket
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from raytrain.keeper.process_tree import adopt_orphans, end_descendants
from raytrain.types.commands import EndedBy, Exit
from raytrain.utils.backoff import pauses
from raytrain.utils.files import wait_until_readable
from raytrain.utils.formatting import storable

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_MAX_MESSAGE_BYTES = 2**16


@dataclass(frozen=True)
class Program:
    command: list[str]
    folder: str
    environment: dict[str, str]
    output_fd: int | None  # for stdout and stderr; None leaves the keeper's terminal to the command

    @property
    def has_terminal(self) -> bool:
        return self.output_fd is None


def cause_of_signal(signum: int) -> str:
    return "its terminal was closed" if signum == signal.SIGHUP else "its keeper was sent SIGTERM"


class Subreaper:
    """The keeper's handle on the subreaper. Creating it forks, so the keeper must have no thread yet."""

    def __init__(self, program: Program, time_limit: float, grace_seconds: float) -> None:
        self._socket, child_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._program = program
        self._grace_seconds = grace_seconds
        self._time_limit = time_limit
        self._started_at = time.monotonic()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self._socket.close()
                ending = _SubreaperProcess(child_socket, program, time_limit, grace_seconds).run()
                child_socket.send(msgspec.json.encode(ending))
            finally:
                os._exit(0)
        child_socket.close()
        self.command_pid = int(self._socket.recv(100) or 0)  # It is 0 if the command did not start.

    @property
    def seconds_left(self) -> float:
        return self._started_at + self._time_limit - time.monotonic()

    def set_time_limit(self, seconds: float) -> None:
        if seconds != self._time_limit:
            self._time_limit = seconds
            self._send_order(seconds)

    def end(self, ended_by: EndedBy, cause: str | None = None) -> None:
        self._send_order((ended_by, cause))

    def _send_order(self, order: object) -> None:
        with suppress(OSError):  # The subreaper has exited, or its socket is full of earlier orders.
            self._socket.send(msgspec.json.encode(order), socket.MSG_DONTWAIT)

    def wait(self, timeout: float) -> Exit | None:
        """Returns the exit once all of the command's processes are gone, or None after the timeout."""
        readable = wait_until_readable(self._socket, timeout)
        if not readable:
            return None
        try:
            message = self._socket.recv(_MAX_MESSAGE_BYTES)
        except ConnectionResetError:  # The subreaper left orders unread. Its message follows the error.
            message = self._socket.recv(_MAX_MESSAGE_BYTES)
        self._socket.close()
        os.waitpid(self.pid, 0)
        if message:
            return msgspec.json.decode(message, type=Exit)

        # The subreaper was killed, so the keeper has inherited the command's processes.
        end_descendants(self._grace_seconds, hang_up=self._program.has_terminal, reap=lambda: None)
        cause = "its parent process was killed, so its exit code is not known"
        return Exit(at=time.time(), code=None, cause=cause)


class _SubreaperProcess:
    """What runs in the forked process."""

    def __init__(
        self, keeper_socket: socket.socket, program: Program, time_limit: float, grace_seconds: float
    ) -> None:
        self._socket = keeper_socket
        self._program = program
        self._time_limit = time_limit
        self._grace_seconds = grace_seconds
        self._end_request: tuple[EndedBy, str | None] | None = None
        self._command_pid = 0
        self._exit_code: int | None = None
        adopt_orphans()
        # The command would inherit SIG_IGN, but it does not inherit a handler that does nothing.
        for signum in _TERMINAL_SIGNALS:
            signal.signal(signum, lambda *_: None)
        for signum in ENDING_SIGNALS:
            signal.signal(signum, lambda received, _: self._request_end("signal", cause_of_signal(received)))

    def run(self) -> Exit:
        started_at = time.monotonic()
        try:
            process = self._spawn()
        except OSError as error:
            self._socket.send(b"0")
            return self._failure_to_start(error)
        # `process` must stay referenced: a Popen that is collected may reap the command, with its exit code.
        self._command_pid = process.pid
        with suppress(OSError):
            self._socket.send(b"%d" % process.pid)

        self._wait_for_exit_or_end_request(started_at)
        ended_by = cause = None
        if self._end_request and self._exit_code is None:
            ended_by, cause = self._end_request
        end_descendants(self._grace_seconds, hang_up=self._program.has_terminal, reap=self._reap)
        self._reap()
        return Exit(at=time.time(), code=self._exit_code, ended_by=ended_by, cause=cause)

    def _spawn(self) -> subprocess.Popen[bytes]:
        program = self._program
        return subprocess.Popen(
            program.command,
            cwd=program.folder,
            env=program.environment,
            stdin=None if program.has_terminal else subprocess.DEVNULL,
            stdout=program.output_fd,
            stderr=program.output_fd,
            start_new_session=not program.has_terminal,
        )

    def _failure_to_start(self, error: OSError) -> Exit:
        """The exit codes are a shell's: 127 for "not found", and 126 for "cannot execute"."""
        cause = f"{error.filename}: {error.strerror}"
        if error.filename == self._program.folder:
            cause = f"its folder {cause}"
        code = 127 if isinstance(error, FileNotFoundError) else 126
        return Exit(at=time.time(), code=code, cause=storable(cause)[-1000:])

    def _wait_for_exit_or_end_request(self, started_at: float) -> None:
        for pause in pauses(0.005):
            self._reap()
            if self._exit_code is not None or self._end_request:
                return
            self._receive_order(timeout=min(pause, 0.2))
            if time.monotonic() > started_at + self._time_limit:
                self._request_end("time", None)

    def _receive_order(self, timeout: float) -> None:
        readable = wait_until_readable(self._socket, timeout)
        if not readable:
            return
        message = None
        with suppress(OSError):
            message = self._socket.recv(_MAX_MESSAGE_BYTES)
        if not message:
            self._request_end("signal", "its keeper was killed")
            return
        order = msgspec.json.decode(message)
        if isinstance(order, list):
            ended_by, cause = order
            self._request_end(ended_by, cause)
        elif order:
            self._time_limit = float(order)

    def _request_end(self, ended_by: EndedBy, cause: str | None) -> None:
        """The first reason to end the command is the one that is reported."""
        if not self._end_request:
            self._end_request = (ended_by, cause)

    def _reap(self) -> None:
        """Reaps every child that has exited, and keeps the exit code of the command itself."""
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if pid == 0:
                    return
                if pid == self._command_pid:
                    code = os.waitstatus_to_exitcode(status)
                    # As in a shell, death by signal N gives 128 + N.
                    self._exit_code = 128 - code if code < 0 else code
