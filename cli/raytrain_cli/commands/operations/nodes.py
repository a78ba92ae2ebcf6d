"""`node`: more machines for the cluster."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from raytrain.errors import BadInput, RaytrainError
from raytrain.home import Home
from raytrain.utils import formatting as fmt
from raytrain_cli.connect import client
from raytrain_cli.options import Json
from raytrain_cli.output import print_json, print_table, say, tell

commands = typer.Typer(help="The cluster's machines.", no_args_is_help=True)
UNIT = "raytrain-node.service"


@commands.command()
def ls(as_json: Json = False) -> None:
    """List the machines, with their health, their free disk and their versions."""
    nodes = client().nodes()
    if as_json:
        print_json(nodes)
        return
    shown = ("raytrain", "python", "torch")
    rows = [
        [
            each.id[:8],
            each.host,
            each.address,
            each.state,
            f"{each.cpus:,}",
            f"{each.gpus:,}",
            fmt.size(each.free_bytes),
        ]
        + [each.versions.get(name, "-") for name in shown]
        for each in nodes
    ]
    print_table(["node", "~host", "address", "state", ">cores", ">GPUs", ">disk free", *shown], rows)
    for each in (each for each in nodes if each.trouble):
        tell(f"warning: {each.host}: {each.trouble}")


@commands.command()
def add(as_json: Json = False) -> None:
    """On the head: print the command that joins another machine. Keep it secret."""
    from raytrain.runtime.service.joining import issue_ticket

    ticket = issue_ticket(Home.default())
    if as_json:
        print_json({"code": ticket.code, "address": ticket.address, "versions": ticket.versions})
    else:
        tell("Run this on the new machine. Whoever has it can run anything on the cluster.")
        say(f"raytrain node join {ticket.code}")


@commands.command()
def join(
    code: Annotated[
        str | None, typer.Argument(metavar="[CODE]", help="Of `node add`. Default: the last.")
    ] = None,
    cpus: Annotated[int | None, typer.Option(min=0, max=4096, help="Cores to use. Default: all.")] = None,
    gpus: Annotated[int | None, typer.Option(min=0, max=64, help="GPUs to use. Default: all.")] = None,
    allow_public: Annotated[
        bool,
        typer.Option("--allow-public", help="Join although the head or this machine has a public address."),
    ] = False,
    foreground: Annotated[
        bool, typer.Option("--foreground", help="Stay until stopped, and install nothing in systemd.")
    ] = False,
) -> None:
    """Join this machine to a cluster, and again after a reboot or a cut."""
    from raytrain.runtime.service import exposure, joining, launcher

    home = Home.default()
    if code:
        ticket = replace(joining.Ticket.from_code(code), cpus=cpus, gpus=gpus, allow_public=allow_public)
        joining.check_versions(ticket)
        exposure.check_ray(ticket.address, allow_public=allow_public)
        trouble = launcher.why_unreachable(ticket.address)
        if trouble:
            raise RaytrainError(trouble)
        home.keep_secret(joining.ticket_file(home), ticket.code)
    elif cpus is not None or gpus is not None or allow_public or not foreground:
        raise BadInput("give the code that `raytrain node add` prints on the head")
    if not foreground:
        _install(home)
        say(f"systemd keeps this machine joined, as {UNIT}. `raytrain node ls` on the head shows it.")
    elif code:  # so that the code does not stay in the list of processes
        os.execv(sys.executable, _foreground())
    else:
        joining.stay_joined(home, tell)


@commands.command()
def leave() -> None:
    """Take this machine out of its cluster. Its runs checkpoint and move, and sent commands end."""
    from raytrain.runtime.service.joining import ticket_file

    if not _unit_file().exists():
        raise BadInput("systemd keeps no node here. One in the foreground leaves at Ctrl-C")
    _unit_file().write_text(unit_text(Home.default(), ends_commands=True))
    _systemctl("daemon-reload")
    _systemctl("disable", "--now", UNIT)
    _unit_file().unlink()
    for secret in ticket_file(Home.default()).parent.glob("node*"):
        secret.unlink()
    say("This machine has left its cluster.")


def _foreground() -> list[str]:
    return [sys.executable, "-P", "-m", "raytrain_cli", "node", "join", "--foreground"]


def _unit_file() -> Path:
    import platformdirs

    return (
        platformdirs.user_config_path("systemd") / "user" if os.geteuid() else Path("/etc/systemd/system")
    ) / UNIT


def unit_text(home: Home, *, ends_commands: bool = False) -> str:
    """Commands that were sent to the node are in the unit's cgroup, and outlive a restart of it."""

    def quoted(text: str) -> str:
        return '"{}"'.format(text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%"))

    kept = {
        name: os.environ[name]
        for name in ("PATH", "CUDA_VISIBLE_DEVICES", "RAYTRAIN_NODE_CACHE")
        if name in os.environ
    }
    variables = kept | {"HOME": str(Path.home()), "RAYTRAIN_HOME": str(home.root)}
    lines = [
        "[Unit]",
        "Description=raytrain's node",
        "[Service]",
        *(f"Environment={quoted(f'{name}={value}')}" for name, value in variables.items()),
        f"ExecStart={' '.join(map(quoted, _foreground()))}",
        "Restart=always",
        "RestartSec=5",
        f"KillMode={'mixed' if ends_commands else 'process'}",
        "TimeoutStopSec=11min",
        "OOMPolicy=continue",
        "LimitNOFILE=65536",
        "[Install]",
        "WantedBy=default.target",
    ]
    return "\n".join(lines) + "\n"


def _install(home: Home) -> None:
    if os.geteuid():  # or the node would end at the logout, and not start at a boot
        _run("loginctl", "enable-linger")
    _systemctl("daemon-reload")
    _unit_file().parent.mkdir(parents=True, exist_ok=True)
    _unit_file().write_text(unit_text(home))
    for action in (["daemon-reload"], ["enable", UNIT], ["restart", UNIT]):
        _systemctl(*action)


def _systemctl(*arguments: str) -> None:
    _run("systemctl", *["--user"] * bool(os.geteuid()), *arguments)


def _run(*command: str) -> None:
    advice = "Without systemd, keep `raytrain node join --foreground` running"
    if not shutil.which(command[0]):
        raise RaytrainError(f"{command[0]} is not installed. {advice}")
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RaytrainError(f"`{' '.join(command)}` failed: {' '.join(done.stderr.split())} {advice}")
