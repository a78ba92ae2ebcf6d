"""`run`, `lease` and `extend`: any command, under the queue's fair share."""

import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated, NoReturn

import typer

from raytrain.client import Client
from raytrain.client.commands import CommandRequest
from raytrain.errors import RaytrainError, ServiceUnreachable
from raytrain.types.lifecycle import State
from raytrain.types.runs import Priority, RunDetail
from raytrain.utils import formatting as fmt
from raytrain.utils.backoff import pauses
from raytrain.utils.threads import in_thread
from raytrain_cli.connect import client, started_client
from raytrain_cli.options import (
    After,
    Anywhere,
    At,
    Cpus,
    Gpus,
    Include,
    Json,
    Level,
    Memory,
    Name,
    NoCode,
    Owner,
    Preemptible,
    Project,
    RunName,
    Tags,
    Time,
)
from raytrain_cli.output import INTERRUPTED, one_line, print_json, say, tell
from raytrain_cli.views import runs as run_views

commands = typer.Typer()
ENDS_ITS_OPTIONS = {"allow_interspersed_args": False}
AWAY_SECONDS = 600  # for which `--wait` waits for a service that is away


@commands.command(context_settings=ENDS_ITS_OPTIONS)
def run(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="A program and its arguments.")
    ],
    gpus: Gpus = 0,
    cpus: Cpus = None,
    memory: Memory = None,
    limit: Time = None,
    name: Name = None,
    priority: Level = Priority.NORMAL,
    after: After = None,
    at: At = None,
    preemptible: Preemptible = False,
    anywhere: Anywhere = False,
    include: Include = None,
    tags: Tags = None,
    project: Project = None,
    no_code: NoCode = False,
    wait: Annotated[
        bool, typer.Option("--wait", "-w", help="Show its output, and exit with its code.")
    ] = False,
    user: Owner = None,
    as_json: Json = False,
) -> None:
    """Queue any command. It starts in this account, folder and environment, and outlives the terminal."""
    request = CommandRequest(
        command,
        gpus,
        cpus,
        memory,
        limit,
        name,
        priority,
        after or [],
        preemptible,
        anywhere,
        user,
        include or [],
        tags or [],
        project,
        not no_code,
        at,
    )
    request.check()
    queued = started_client().run(**vars(request))
    title = f"Submitted {queued.id} ({one_line(queued.name)}), for {run_views.grant_of(queued)}."
    if anywhere:
        tell(f"Once it has ended, `raytrain files {queued.id} DIR` fetches what it wrote.")
    if wait:
        tell(f"{title} Ctrl-C leaves it running.")
        _exit_as(_follow(queued, as_json), as_json)
    elif as_json:
        print_json(queued)
    else:
        say(f"{title} Follow it with: raytrain logs -f {queued.id}")


def _follow(run: RunDetail, as_json: bool) -> RunDetail:
    after = 0
    told = set[str]()
    seen_at = time.monotonic()
    service: Client | None = None
    try:
        for pause in pauses(0.03):
            try:
                service = service or Client()
                run = service.show(run.id)
                while lines := service.log_lines(run.id, after):
                    output = [line.text for line in lines if line.is_output]
                    if output:
                        (tell if as_json else say)("\n".join(output))
                    after = lines[-1].id
                seen_at = time.monotonic()
            except ServiceUnreachable:
                service = None
                _tell_once(told, ["The service is away. The command goes on, and so does this wait."])
                if time.monotonic() > seen_at + AWAY_SECONDS:
                    raise
            else:
                if run.has_ended:
                    break
                _tell_once(told, _notices(run))
            time.sleep(min(pause, 0.5))
    except KeyboardInterrupt:
        tell(f"\nDetached; the command goes on. Come back with: raytrain logs -f {run.id}")
        raise typer.Exit(INTERRUPTED) from None
    return run


def _notices(run: RunDetail) -> Iterator[str]:
    if run.warning:
        yield f"warning: {run.warning}"
    if (
        run.expected_start
        or run.place
        or (run.state in (State.PREPARING, State.PAUSED) and time.time() > run.created_at + 1)
    ):
        yield f"{run.state}: {run.reason}"


def _tell_once(told: set[str], notices: Iterable[str]) -> None:
    for notice in notices:
        if notice not in told:
            told.add(notice)
            tell(one_line(notice))


def _exit_as(run: RunDetail, as_json: bool) -> NoReturn:
    """A command that was cut short is no success, even if it then exited with 0."""
    if as_json:
        print_json(run)
    if run.state is not State.SUCCEEDED:
        tell(run_views.outcome(run))
    raise typer.Exit(run.exit_code or int(run.state is not State.SUCCEEDED))


@commands.command(context_settings=ENDS_ITS_OPTIONS)
def lease(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="Default: your shell.")
    ] = None,
    gpus: Gpus = 1,
    cpus: Cpus = None,
    memory: Memory = None,
    limit: Time = None,
    name: Name = None,
    priority: Level = Priority.NORMAL,
    user: Owner = None,
    as_json: Json = False,
) -> None:
    """Wait for GPUs, and then open a shell or run a command in this terminal with them."""
    from raytrain.keeper.lease import Lease

    command = command or [os.environ.get("SHELL") or "sh"]
    request = CommandRequest(command, gpus, cpus, memory, limit, name, priority, owner=user)
    request.check()
    service = started_client()
    held = Lease(service, request, lambda text: tell(f"\nraytrain: {text}"))
    run_id = held.run.id
    told = set[str]()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        turn = in_thread(held.wait_for_grant)
        while True:
            with suppress(TimeoutError):
                orders = turn.result(0.5)
                break
            with suppress(ServiceUnreachable):
                _tell_once(told, _notices(service.show(run_id)))
    except KeyboardInterrupt:
        service.cancel(run_id)
        tell(f"\nLease {run_id} is cancelled.")
        raise typer.Exit(INTERRUPTED) from None
    if not orders.grant:
        _exit_as(service.show(run_id), as_json)
    grant = orders.grant
    what = f"GPU {', '.join(grant.devices)}" if grant.devices else fmt.plural(grant.cpus, "core")
    until = fmt.moment(time.time() + grant.seconds)
    tell(f"Lease {run_id} has {what} until {until}, or until {one_line(command[0])} ends.")
    sys.stdout.flush()
    ending = held.hold(orders)
    with suppress(RaytrainError, OSError):  # the service is away, or the terminal closed
        ended = Client().show(run_id)
        if as_json:
            print_json(ended)
        tell(run_views.outcome(ended))
    raise typer.Exit(ending.code or int(bool(ending.ended_by) or ending.code is None))


@commands.command()
def extend(
    run: RunName,
    more: Annotated[str, typer.Argument(metavar="TIME", help="How much to add, such as 30m or 2h.")],
    as_json: Json = False,
) -> None:
    """Add to the time of a lease or a command, within its owner's limit."""
    service = client()
    extended = service.show(service.extend(run, more).id)
    if as_json:
        print_json(extended)
    else:
        until = f", until {fmt.moment(extended.until)}" if extended.until else ""
        say(f"{extended.id} ({one_line(extended.name)}): {fmt.duration(extended.spec['time'])} in all{until}")
