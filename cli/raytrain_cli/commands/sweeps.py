"""`sweep`, `sweeps`, `fork` and `rerun`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from raytrain.client import Client
from raytrain.client.command_sweeps import command_members
from raytrain.client.commands import CommandRequest
from raytrain.errors import BadInput
from raytrain.types.provenance import Change
from raytrain.types.runs import Priority
from raytrain.types.sweeps import Sweep, SweepCost
from raytrain_cli.commands.runs import announce
from raytrain_cli.commands.specs import check_files
from raytrain_cli.connect import client, is_service_down, started_client, upload_progress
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
    NoCode,
    Overrides,
    Owner,
    Preemptible,
    Project,
    RunName,
    Tags,
    Time,
    Wait,
)
from raytrain_cli.output import one_line, print_json, say, tell
from raytrain_cli.views import sweeps as sweep_views

commands = typer.Typer()
_FILE_KEYS = {"vary": dict, "seeds": int, "budget": int, "halving": bool, "search_seed": int, "metric": str}
Vary = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUES", help="Make it a sweep, as in --vary optimizer.lr=1e-3,3e-3."),
]
Seeds = Annotated[int, typer.Option(min=1, help="Make it a sweep, with this many seeds for each setting.")]


class _EndsWithACommand(TyperCommand):
    """The parser drops `--`, so the words after it are set aside first."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            ctx.meta["command"] = args[args.index("--") + 1 :]
            args = args[: args.index("--")]
        return super().parse_args(ctx, args)


@commands.command(cls=_EndsWithACommand)
def sweep(
    context: typer.Context,
    spec: Annotated[
        str | None,
        typer.Argument(metavar="[SPEC]", help="A YAML spec, unless the line ends with -- COMMAND."),
    ] = None,
    axes: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUES]...",
            help="A list, as in optimizer.lr=1e-3,3e-3, or log:LOW:HIGH, uniform:… or int:….",
        ),
    ] = None,
    file: Annotated[
        Path | None, typer.Option(help="YAML with vary, seeds, budget, halving, metric and search_seed.")
    ] = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="Train each setting with this many seeds.")] = None,
    budget: Annotated[int | None, typer.Option(min=1, help="Draw this many settings at random.")] = None,
    halving: Annotated[
        bool, typer.Option("--halving", help="Stop the worse half after each quarter.")
    ] = False,
    metrics: Annotated[
        list[str] | None,
        typer.Option(
            "--metric",
            help="Rank by this logged metric, or by a score such as arc_easy/acc; as max:NAME or min:NAME "
            "if its name does not tell. Default: the validation.",
        ),
    ] = None,
    search_seed: Annotated[int | None, typer.Option(help="Decides the draws. Default: 0.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the members and show the cost.")] = False,
    name: Annotated[str | None, typer.Option(help="Default: the spec's, or the names of the axes.")] = None,
    tags: Tags = None,
    project: Project = None,
    gpus: Gpus = 0,
    cpus: Cpus = None,
    memory: Memory = None,
    limit: Time = None,
    priority: Level = Priority.NORMAL,
    after: After = None,
    at: At = None,
    preemptible: Preemptible = False,
    anywhere: Anywhere = False,
    include: Include = None,
    no_code: NoCode = False,
    wait: Wait = False,
    user: Owner = None,
    as_json: Json = False,
) -> None:
    """Queue a run for each combination of values, and name the best.

    In place of a spec it takes a command, as in `sweep lr=1e-3,3e-3 -- python train.py --lr {lr}`,
    with the options of `run` for each member.
    """
    from raytrain.experiments.searching import axes_of

    if metrics and len(set(metrics)) > 1:
        raise BadInput(
            f"a sweep ranks by one --metric, not by {' and '.join(metrics)}. "
            "`raytrain compare SWEEP` takes several, and shows a column for each"
        )
    given: dict[str, object] = {
        "seeds": seeds,
        "budget": budget,
        "halving": halving or None,
        "search_seed": search_seed,
        "metric": metrics[0] if metrics else None,
    }
    wanted: dict[str, Any] = {"seeds": 1, "budget": None, "halving": False, "search_seed": 0}
    wanted |= _read(file) if file else {}
    wanted |= {key: value for key, value in given.items() if value is not None}
    command = context.meta.get("command")
    words = list(axes or ())
    if command is not None and spec:  # A command's sweep has no spec, so that word is its first axis.
        if "=" not in spec:
            raise BadInput(f'give a spec or a command after --, not both: "{spec}" is no NAME=VALUES')
        words.insert(0, spec)
    vary = wanted.pop("vary", {}) | axes_of(words)
    halving = wanted.pop("halving")
    costs: list[SweepCost] = []

    def approve(cost: SweepCost) -> bool:
        costs.append(cost)
        tell(sweep_views.cost_ahead(cost, halving))
        return not dry_run

    request = CommandRequest(command or [], gpus, cpus, memory, limit, priority=priority, after=after or ())
    request = replace(request, preemptible=preemptible, anywhere=anywhere, include=include or ())
    request = replace(request, record_code=not no_code)
    if command is not None:
        if halving:
            raise BadInput("--halving is for a spec: raytrain cannot pause a command at a rung")
        request = replace(request, name=name, owner=user, tags=tags or (), project=project, at=at)
        service, queued = _sweep_command(request, vary, wanted, approve)
    elif not spec or ("=" in spec and not Path(spec).exists()):
        raise BadInput("give a spec first, or end with a command: -- python train.py --lr {lr}")
    elif request != CommandRequest([]):
        raise BadInput("a spec states its own resources, time and priority: those options are for a command")
    else:
        labels = {"name": name, "project": project, "tags": tags}
        vary |= {key: [value] for key, value in labels.items() if value is not None}
        service, queued = _sweep_spec(
            Path(spec), vary, wanted | {"halving": halving, "owner": user, "at": at}, approve
        )
    if queued:
        _announce_sweep(service, queued, wait, as_json)
    elif as_json:
        print_json({"cost": costs[0]})


def _announce_sweep(service: Client, queued: Sweep, wait: bool, as_json: bool) -> None:
    if wait:
        tell(f"Submitted sweep {queued.id} ({one_line(queued.name)}). Ctrl-C leaves it running.")
        sweep_views.wait_for(service, queued, as_json)
    elif as_json:
        print_json(queued)
    else:
        say(f"Submitted {queued.id} ({one_line(queued.name)}). Follow it with: raytrain wait {queued.id}")


def _sweep_spec(
    spec: Path, vary: dict[str, Any], wanted: dict[str, Any], approve: Callable[[SweepCost], bool]
) -> tuple[Client, Sweep | None]:
    from raytrain.client.experiments import members_of

    if is_service_down():  # a bad sweep is refused before a service is started for it
        planned = members_of(spec, vary, wanted["seeds"], wanted["budget"], wanted["search_seed"])
        for _, member in planned.members:
            check_files(member)
    service = started_client()
    with upload_progress() as progress:
        return service, service.sweep(spec, vary, **wanted, approve=approve, progress=progress)


def _sweep_command(
    request: CommandRequest,
    vary: dict[str, Any],
    wanted: dict[str, Any],
    approve: Callable[[SweepCost], bool],
) -> tuple[Client, Sweep | None]:
    if is_service_down():
        command_members(request, vary, wanted["seeds"], wanted["budget"], wanted["search_seed"])
    service = started_client()
    return service, service.sweep_command(vary=vary, **wanted, **vars(request), approve=approve)


def _read(path: Path) -> dict[str, Any]:
    from raytrain.spec.loading import read_mapping

    values = read_mapping(path, "vary, with a list of values for each key")[0]
    for key, value in values.items():
        if key not in _FILE_KEYS:
            raise BadInput(f'{path}: unknown key "{key}"; a sweep has {", ".join(_FILE_KEYS)}')
        if type(value) is not _FILE_KEYS[key]:
            raise BadInput(f"{path}: {key} must be of the type {_FILE_KEYS[key].__name__}")
    return values


@commands.command()
def sweeps(
    limit: Annotated[int, typer.Option(min=1, max=10**6, help="Only the newest.")] = 100,
    as_json: Json = False,
) -> None:
    """List sweeps, newest first. Most commands that take a run take a sweep too."""
    found = client().sweeps(limit)
    if as_json:
        print_json(found)
    elif found:
        sweep_views.print_sweeps(found)
    else:
        say("No sweeps.")


@commands.command()
def fork(
    run: RunName,
    overrides: Overrides = None,
    at: Annotated[
        str | None, typer.Option(metavar="STEP", help='A step, or "best". Default: the newest.')
    ] = None,
    vary: Vary = None,
    seeds: Seeds = 1,
    wait: Wait = False,
    user: Owner = None,
    as_json: Json = False,
) -> None:
    """Go on from a run's checkpoint as a new run, with another rate, mixture or budget."""
    if at not in (None, "best") and not (str(at).isascii() and str(at).isdecimal() and len(str(at)) < 19):
        raise BadInput(f'--at takes a step or "best", not "{at}"')
    client().show(run)
    service = started_client()
    for change in service.changes(run):
        _tell_of(change)
    step: Any = int(at) if at and at != "best" else at
    if vary or seeds > 1:
        _sweep_from(
            service, run, vary, overrides, wait, as_json, start_as="fork", at=step, seeds=seeds, owner=user
        )
        return
    with upload_progress() as progress:
        forked = service.fork(run, overrides or (), at=step, owner=user, progress=progress)
    announce(service, forked, wait, as_json)


@commands.command()
def rerun(
    run: RunName,
    overrides: Overrides = None,
    allow_changed_data: Annotated[
        bool, typer.Option("--allow-changed-data", help="Go on, although its files are not as they were.")
    ] = False,
    from_start: Annotated[
        bool, typer.Option("--from-start", help="Train a fork from step 0, and not from its parent's step.")
    ] = False,
    vary: Vary = None,
    seeds: Seeds = 1,
    wait: Wait = False,
    user: Owner = None,
    as_json: Json = False,
) -> None:
    """Submit a run again. It says what has changed since, and afterwards whether the weights are the same."""
    client().show(run)
    service = started_client()
    if vary or seeds > 1:
        for change in service.changes(run):
            _tell_of(change)
        options = {"seeds": seeds, "allow_changed_data": allow_changed_data, "owner": user}
        _sweep_from(
            service,
            run,
            vary,
            overrides,
            wait,
            as_json,
            start_as="copy" if from_start else "rerun",
            **options,
        )
        return
    with upload_progress() as progress:
        again = service.rerun(
            run,
            overrides or (),
            allow_changed_data=allow_changed_data,
            from_start=from_start,
            owner=user,
            progress=progress,
            tell=_tell_of,
        )
    announce(service, again, wait, as_json)


def _sweep_from(
    service: Client,
    run: str,
    vary: list[str] | None,
    overrides: list[str] | None,
    wait: bool,
    as_json: bool,
    **options: Any,
) -> None:
    with upload_progress() as progress:
        queued = service.sweep_from(run, vary or (), overrides or (), progress=progress, **options)
    _announce_sweep(service, queued, wait, as_json)


def _tell_of(change: Change) -> None:
    tell(f"changed {change.kind}: {one_line(change.message)}")
