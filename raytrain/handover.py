"""Starts a command's keeper. What it is handed, the environment above all, stays in this account."""

import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from raytrain.types.commands import Keeper
from raytrain.utils.files import write_atomically
from raytrain.utils.processes import identify, own_space

KEEPER_MODULE = "raytrain.keeper"
SERVICE_MARK = "RAYTRAIN_SERVICE_MARK"  # `down` ends the processes that have it
KEPT_SECONDS = 30 * 86400
# In a mailbox. The first is locked while the command may run, and the second tells the keeper to end it.
LOCK_FILE, DISMISSAL_FILE = "lock", "dismissed"


@dataclass(frozen=True)
class Handover:
    """It is written with `json`, which keeps arguments that are not UTF-8."""

    run: str
    command: list[str]
    folder: str
    environment: dict[str, str]
    url: str = ""  # with the token, of a service that is not the account's own
    token: str = ""
    allow_http: bool = False  # whether the submitter's client could send the token to that URL
    home: str = ""  # of one that is
    mailbox: str = ""  # on a node, through which the service is reached instead
    home_id: str | None = None  # of the home that took the command
    machine_id: str | None = None  # of the machine where it was saved

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    def save(self) -> None:
        """For a retry. Those that were never retried go after a month."""
        (path := _path(self.run)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for old in path.parent.glob("*.json"):
            with suppress(FileNotFoundError):
                if old.stat().st_mtime < time.time() - KEPT_SECONDS:
                    old.unlink()
        write_atomically(path, replace(self, machine_id=_machine_id()).encode(), mode=0o600)


def state_folder() -> Path:
    import platformdirs

    return platformdirs.user_state_path("raytrain") / "commands"


def _path(run_id: str) -> Path:
    """By the machine too, since a home folder may be shared among several."""
    return state_folder() / f"{run_id}@{os.uname().nodename}.json"


def _machine_id() -> str | None:
    """A container may have none."""
    try:
        return Path("/etc/machine-id").read_text().strip() or None
    except OSError:
        return None


def saved_handover(run_id: str) -> Handover | None:
    """One of this machine's, which may have had another name then."""
    for path in state_folder().glob(f"{run_id}@*.json"):
        with suppress(FileNotFoundError):
            handover = Handover(**json.loads(path.read_bytes()))
            if path == _path(run_id) or (handover.machine_id and handover.machine_id == _machine_id()):
                return handover
    return None


def forget_handover(run_id: str) -> None:
    for path in state_folder().glob(f"{run_id}@*.json"):
        path.unlink(missing_ok=True)


def keeper_command(keeper_id: str) -> list[str]:
    return [sys.executable, "-P", "-m", KEEPER_MODULE, keeper_id]


class NewKeeper:
    """It loads while its run is submitted, and ends at once if it is handed nothing."""

    _spare: "NewKeeper | None" = None

    @classmethod
    def start_early(cls) -> None:
        """For a program that is about to need one, and has imports of its own to wait for."""
        cls._spare = cls()

    @classmethod
    def take(cls) -> "NewKeeper":
        spare, cls._spare = cls._spare, None
        return spare or cls()

    def __init__(self) -> None:
        keeper_id = secrets.token_hex(8)
        self._process = subprocess.Popen(
            keeper_command(keeper_id),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={name: value for name, value in os.environ.items() if name != SERVICE_MARK},
            start_new_session=True,
        )
        self.keeper = Keeper(keeper_id, own_space(), identify(self._process.pid))

    def __enter__(self) -> "NewKeeper":
        return self

    def hand(self, handover: Handover) -> None:
        assert self._process.stdin
        self._process.stdin.write(handover.encode())

    def __exit__(self, *_: object) -> None:
        from raytrain.utils.threads import in_thread

        assert self._process.stdin
        self._process.stdin.close()
        in_thread(self._process.wait)  # or it would stay a zombie for as long as this process lives
