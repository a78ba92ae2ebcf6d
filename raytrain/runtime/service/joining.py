"""Keeps a machine in a cluster: it starts Ray's node, and again whenever that has lost the head."""

import base64
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from raytrain.errors import BadInput, RaytrainError, ServiceUnreachable
from raytrain.home import Home
from raytrain.runtime.service import environment, exposure
from raytrain.runtime.service.launcher import CHECKPOINT_SECONDS, why_unreachable
from raytrain.runtime.service.processes import kill_marked
from raytrain.store import Store
from raytrain.types.status import JOINED_LABEL
from raytrain.utils.versions import node_versions

RETRY_SECONDS = 5.0


@dataclass(frozen=True)
class Ticket:
    """What a machine needs to join. Whoever has it can run anything on the cluster."""

    address: str
    token: str
    versions: dict[str, str]
    cpus: int | None = None
    gpus: int | None = None
    allow_public: bool = False

    @property
    def code(self) -> str:
        return base64.urlsafe_b64encode(msgspec.msgpack.encode(self)).decode()

    @classmethod
    def from_code(cls, code: str) -> "Ticket":
        try:
            return msgspec.msgpack.decode(base64.urlsafe_b64decode(code), type=cls)
        except (ValueError, msgspec.DecodeError):
            raise BadInput("this is not a whole code of `raytrain node add`") from None


def issue_ticket(home: Home) -> Ticket:
    """On the head. No route gives one out, since it is worth more than an admin's token."""
    if not (service := home.running_service()):
        raise ServiceUnreachable("run this on the head, in the account of a service that is running")
    if service.options["ray_address"]:
        token_file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray/auth_token")
        token = os.environ.get("RAY_AUTH_TOKEN") or token_file.read_text()
    elif service.options.get("nodes_at"):
        token = home.ray_token_file.read_text()
    else:
        raise BadInput(
            "its Ray is on loopback: `raytrain down`, and `raytrain up --nodes-at IP` lets others join"
        )
    return Ticket(str(Store(home.store_file).cluster.ray_address()), token.strip(), node_versions())


def ticket_file(home: Home) -> Path:
    return home.root / "secrets" / "node"


def check_versions(ticket: Ticket) -> None:
    own = node_versions()
    if unlike := [
        f"{name} {theirs}, not {own.get(name)}"
        for name, theirs in ticket.versions.items()
        if own.get(name) != theirs
    ]:
        raise BadInput(f"this machine needs the head's versions: {'; '.join(unlike)}")


def stay_joined(home: Home, tell: Callable[[str], None]) -> None:
    """Until SIGTERM or Ctrl-C, at which its runs checkpoint and move."""
    if not ticket_file(home).exists():
        raise BadInput(
            "this machine has joined no cluster: `raytrain node add` on the head prints the command"
        )
    ticket, said = Ticket.from_code(ticket_file(home).read_text()), None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with FileLock(home.root / "node.lock", timeout=0), suppress(KeyboardInterrupt):
            while True:
                exposure.check_ray(ticket.address, allow_public=ticket.allow_public)
                if not (trouble := why_unreachable(ticket.address)):
                    tell(f"Joining {ticket.address}.")
                    trouble = f"Ray's node ended: {_run_node(home, ticket)}"
                if trouble != said:
                    tell(f"{(said := trouble)}. It is tried again.")
                time.sleep(RETRY_SECONDS)
    except Timeout:
        raise RaytrainError("this machine's node is running already") from None


def _run_node(home: Home, ticket: Ticket) -> str:
    """Returns its last words."""
    mark_file, token_file, log = (
        home.root / name for name in ("node.mark", "secrets/node-token", "node.log")
    )
    if mark_file.exists():  # of one that was killed before it could end its Ray
        _clear(mark_file.read_text())
    mark_file.write_text(mark := secrets.token_hex(16))
    home.keep_secret(token_file, ticket.token)
    options = {
        "address": ticket.address,
        "num-cpus": ticket.cpus,
        "num-gpus": ticket.gpus,
        "temp-dir": environment.ray_folder(mark),
        "labels": f"{JOINED_LABEL}=yes",
        "object-store-memory": environment.OBJECT_STORE_BYTES,
        **dict.fromkeys(("min-worker-port", "max-worker-port", "dashboard-agent-listen-port"), 0),
    }
    command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"]
    command += [f"--{name}={value}" for name, value in options.items() if value is not None]
    env = environment.for_own_ray(token_file, mark) | {
        "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": str(CHECKPOINT_SECONDS),
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # or it would report that its reports are off
    }
    try:
        with log.open("w") as output:
            node = subprocess.Popen(command, env=env, stdout=output, stderr=output, start_new_session=True)
        try:
            node.wait()
        except KeyboardInterrupt:
            node.terminate()
            node.wait()
            raise
    finally:
        _clear(mark)
    return log.read_text(errors="replace").strip().rpartition("\n")[2][:300].rstrip(".")


def _clear(mark: str) -> None:
    kill_marked(mark)
    shutil.rmtree(environment.ray_folder(mark), ignore_errors=True)
