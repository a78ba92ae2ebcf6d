"""`raytrain node add` and `node join`. Runs a Ray node, and restarts it whenever it has lost the head."""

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
from raytrain.runtime.service.launcher import CHECKPOINT_SECONDS, last_line_of, why_unreachable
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
    """This runs on the head. The API gives out no ticket, since one is worth more than an admin's token."""
    service = home.running_service()
    if not service:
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
    address = Store(home.store_file).cluster.ray_address()
    return Ticket(address=str(address), token=token.strip(), versions=node_versions())


def ticket_file(home: Home) -> Path:
    return home.root / "secrets" / "node"


def check_versions(ticket: Ticket) -> None:
    own_versions = node_versions()
    mismatches = [
        f"{name} {head_version}, not {own_versions.get(name)}"
        for name, head_version in ticket.versions.items()
        if own_versions.get(name) != head_version
    ]
    if mismatches:
        raise BadInput(f"this machine needs the head's versions: {'; '.join(mismatches)}")


def stay_joined(home: Home, tell: Callable[[str], None]) -> None:
    """Keeps this machine in the cluster until SIGTERM or Ctrl-C, at which its runs checkpoint and move."""
    if not ticket_file(home).exists():
        raise BadInput(
            "this machine has joined no cluster: `raytrain node add` on the head prints the command"
        )
    ticket = Ticket.from_code(ticket_file(home).read_text())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with FileLock(home.root / "node.lock", timeout=0), suppress(KeyboardInterrupt):
            _join_forever(home, ticket, tell)
    except Timeout:
        raise RaytrainError("this machine's node is running already") from None


def _join_forever(home: Home, ticket: Ticket, tell: Callable[[str], None]) -> None:
    last_problem = None
    while True:
        exposure.check_ray(ticket.address, allow_public=ticket.allow_public)
        problem = why_unreachable(ticket.address)
        if not problem:
            tell(f"Joining {ticket.address}.")
            last_log_line = _run_ray_node(home, ticket)
            problem = f"Ray's node ended: {last_log_line}"
        if problem != last_problem:
            tell(f"{problem}. It is tried again.")
            last_problem = problem
        time.sleep(RETRY_SECONDS)


def _run_ray_node(home: Home, ticket: Ticket) -> str:
    """Runs `ray start` until it exits, and returns the last line of its log."""
    mark_file = home.root / "node.mark"
    token_file = home.root / "secrets" / "node-token"
    log_file = home.root / "node.log"
    if mark_file.exists():  # An earlier `node join` may have been killed before it could end its Ray.
        _clean_up_ray(mark_file.read_text())
    mark = secrets.token_hex(16)
    mark_file.write_text(mark)
    home.keep_secret(token_file, ticket.token)

    command = _ray_start_command(ticket, mark)
    env = environment.for_own_ray(token_file, mark) | {
        "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": str(CHECKPOINT_SECONDS),
        # Even with usage statistics off, `ray start` posts once that they are off.
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    }
    try:
        with log_file.open("w") as log:
            node = subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True)
        try:
            node.wait()
        except KeyboardInterrupt:
            node.terminate()  # Ray then drains the node.
            node.wait()
            raise
    finally:
        _clean_up_ray(mark)
    return last_line_of(log_file)[:300].rstrip(".")


def _ray_start_command(ticket: Ticket, mark: str) -> list[str]:
    options = {
        "address": ticket.address,
        "num-cpus": ticket.cpus,
        "num-gpus": ticket.gpus,
        "temp-dir": environment.ray_folder(mark),
        "labels": f"{JOINED_LABEL}=yes",
        "object-store-memory": environment.OBJECT_STORE_BYTES,
        # Port 0 lets the kernel choose a free one.
        "min-worker-port": 0,
        "max-worker-port": 0,
        "dashboard-agent-listen-port": 0,
    }
    command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"]
    command += [f"--{name}={value}" for name, value in options.items() if value is not None]
    return command


def _clean_up_ray(mark: str) -> None:
    kill_marked(mark)
    shutil.rmtree(environment.ray_folder(mark), ignore_errors=True)
