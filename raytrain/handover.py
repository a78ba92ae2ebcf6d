"""Starts a command's keeper, and hands it what it needs to run the command.

The handover holds the submitter's environment, so it stays in the submitter's account: it goes to the
keeper through a pipe, and never to the service.
"""

import json
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO

from raytrain.types.commands import Keeper
from raytrain.utils.files import write_atomically
from raytrain.utils.processes import identify, own_pid_space

KEEPER_MODULE = "raytrain.keeper"
SERVICE_MARK = "RAYTRAIN_SERVICE_MARK"  # `raytrain down` ends the processes that have this variable.
RETENTION_SECONDS = 30 * 86400

# A mailbox is the folder through which the scheduler talks to a keeper on a node. It has these files:
LOCK_FILE = "lock"  # It is locked for as long as the command may run.
DISMISSAL_FILE = "dismissed"  # If it exists, the keeper ends the command.
REPORT_FILE = "news"  # The keeper's latest status report.
ORDERS_FILE = "orders"  # The scheduler's answer, with the number of the report that it answers.

# A shell that holds a keeper's process id. It waits for a line on stdin, and then for the end of the pipe
# that it has as stderr. That is the stdout of the keeper before it, which closes it once it has started.
_IN_LINE_SCRIPT = 'read -r _ || exit; read -r _ <&2; exec "$@" 2>/dev/null'


@dataclass(frozen=True)
class Handover:
    """A command to run, and how its keeper reaches the service."""

    run: str
    command: list[str]
    folder: str
    environment: dict[str, str]
    url: str = ""  # With `token`, it leads to a service that is not the account's own.
    token: str = ""
    allow_http: bool = False  # Whether the submitter's client could send the token to that URL.
    home: str = ""  # The home of the account's own service.
    mailbox: str = ""  # On a node, the keeper reaches the service through this folder instead.
    home_id: str | None = None  # The id of the home that accepted the command.
    machine_id: str | None = None  # The id of the machine where the handover was saved.
    records_code: bool = False  # The keeper sends the service the code that the command starts with.

    def encode(self) -> bytes:
        # Unlike msgspec, `json` keeps arguments that are not UTF-8.
        return json.dumps(asdict(self)).encode()


def save_handovers(handovers: Sequence[Handover]) -> None:
    """Keeps them for `raytrain retry`, and deletes those that are a month old."""
    state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    for other in state_folder().glob("*.json"):
        with suppress(FileNotFoundError):
            if other.stat().st_mtime < time.time() - RETENTION_SECONDS:
                other.unlink()
    for handover in handovers:
        write_atomically(
            _path(handover.run), replace(handover, machine_id=_machine_id()).encode(), mode=0o600
        )


def state_folder() -> Path:
    import platformdirs

    return platformdirs.user_state_path("raytrain") / "commands"


def _path(run_id: str) -> Path:
    """The name includes the host's, since several machines may share the user's home directory."""
    return state_folder() / f"{run_id}@{os.uname().nodename}.json"


def _machine_id() -> str | None:
    try:
        return Path("/etc/machine-id").read_text().strip() or None
    except OSError:  # A container may have no machine id.
        return None


def saved_handover(run_id: str) -> Handover | None:
    """Finds the handover that this machine saved for the run, even under an earlier host name."""
    for path in state_folder().glob(f"{run_id}@*.json"):
        with suppress(FileNotFoundError):
            handover = Handover(**json.loads(path.read_bytes()))
            if path == _path(run_id):
                return handover
            if handover.machine_id and handover.machine_id == _machine_id():
                return handover
    return None


def forget_handover(run_id: str) -> None:
    for path in state_folder().glob(f"{run_id}@*.json"):
        path.unlink(missing_ok=True)


def keeper_command(keeper_id: str) -> list[str]:
    return [sys.executable, "-P", "-m", KEEPER_MODULE, keeper_id]


class KeeperProcess:
    """A keeper process that waits for its handover on stdin.

    It does its imports while the run is submitted, and exits at once if it is handed nothing.
    """

    _spare: "KeeperProcess | None" = None

    @classmethod
    def start_early(cls) -> None:
        """Starts a keeper for `take`, so that its imports overlap with the caller's own."""
        cls._spare = cls()

    @classmethod
    def take(cls) -> "KeeperProcess":
        """Returns the keeper that was started early, or else a new one."""
        spare = cls._spare
        cls._spare = None
        return spare or cls()

    @classmethod
    def in_line(cls, count: int) -> "Iterator[KeeperProcess]":
        """Yields keepers that start Python one after another, since hundreds at once would fill memory."""
        before: IO[bytes] | None = Path(os.devnull).open("rb")  # noqa: SIM115
        for _ in range(count):
            assert before
            with before:
                keeper = cls(before)
            before = keeper._process.stdout
            yield keeper
        if before:
            before.close()

    def __init__(self, waits_for: IO[bytes] | None = None) -> None:
        keeper_id = secrets.token_hex(8)
        shell = ["/bin/sh", "-c", _IN_LINE_SCRIPT, "sh"] if waits_for else []
        self._preamble = b"\n" if waits_for else b""
        self._process = subprocess.Popen(
            [*shell, *keeper_command(keeper_id)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if waits_for else subprocess.DEVNULL,
            stderr=waits_for or subprocess.DEVNULL,
            cwd="/",
            env={name: value for name, value in os.environ.items() if name != SERVICE_MARK},
            start_new_session=True,
        )
        self.keeper = Keeper(keeper_id, own_pid_space(), identify(self._process.pid))

    def __enter__(self) -> "KeeperProcess":
        return self

    def send_handover(self, handover: Handover) -> None:
        assert self._process.stdin
        self._process.stdin.write(self._preamble + handover.encode())
        self._process.stdin.close()

    def __exit__(self, *_: object) -> None:
        from raytrain.utils.threads import in_thread

        assert self._process.stdin
        self._process.stdin.close()
        # Unless it is reaped, the keeper stays a zombie for as long as this process lives.
        in_thread(self._process.wait)

    def wait_until_detached(self) -> None:
        """For a keeper with a mailbox, which forks and lets this process end once it has its handover."""
        exit_code = self._process.wait()
        if exit_code:
            raise ChildProcessError(f"its keeper ended with exit code {exit_code}")
