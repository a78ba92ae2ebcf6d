"""Finding runs, and labelling them."""

import re
import time
from datetime import datetime, timedelta
from typing import Annotated

import typer

from raytrain.client import Client
from raytrain.errors import BadInput
from raytrain.types.runs import Run
from raytrain.types.searches import Found, FoundRun
from raytrain.utils.formatting import plural, storable
from raytrain_cli.connect import client
from raytrain_cli.options import ByName, ByState, ByUser, Json, RunName
from raytrain_cli.output import one_line, print_json, say, tell
from raytrain_cli.views import runs as run_views

commands = typer.Typer()
# A comma also stands before each setting in the label of a score.
_BETWEEN_KEYS = re.compile(r",(?!\d+-shot|(?:seed|first|context|data)-)")
_UNITS = {"m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


@commands.command()
def ls(
    user: ByUser = None,
    state: ByState = None,
    name: ByName = None,
    tag: Annotated[list[str] | None, typer.Option(help="Only runs with this tag. May be repeated.")] = None,
    project: Annotated[str | None, typer.Option(help="Only runs of this project.")] = None,
    search: Annotated[str, typer.Option(help="Only runs with these words in their labels or their id.")] = "",
    since: Annotated[
        str | None, typer.Option(help="Submitted from then on: a date, or an age such as 7d.")
    ] = None,
    until: Annotated[str | None, typer.Option(help="Submitted up to then. A date includes its day.")] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(help="A setting or a result, as in 'optimizer.lr>1e-3'. May be repeated."),
    ] = None,
    sort: Annotated[list[str] | None, typer.Option(help="Keys to sort by; -KEY descends.")] = None,
    columns: Annotated[list[str] | None, typer.Option(help="Keys to show, with commas between them.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, max=2**62, help="Only the first.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    as_json: Json = False,
) -> None:
    """List runs, newest first."""
    conditions = list(where or ())
    shown = _keys(columns)
    order = _keys(sort)
    asked = [*(each.lstrip("-") for each in order), *(_key_in(each) for each in conditions)]
    if tag or project or search or since or until or conditions or order or shown:
        found = client().search(
            search,
            states=state or (),
            tags=tag or (),
            where=conditions,
            name=name,
            project=project,
            owner=user,
            since=_moment(since, "--since"),
            until=_moment(until, "--until"),
            sort=order,
            columns=shown or [key for key in dict.fromkeys(asked) if key not in run_views.LISTED],
            limit=limit,
        )
    else:  # a public queue lists its runs without a token, and searches them for nobody
        runs = client().runs(state or (), owner=user, name=name, limit=limit)
        found = Found(len(runs), [FoundRun(**vars(run), values={}) for run in runs])
    if as_json:
        print_json(found.runs)
    elif as_csv:
        run_views.print_runs_as_csv(found.runs, only_values=bool(shown))
    elif found.runs:
        run_views.print_found(found.runs, only_values=bool(shown))
        if found.total > len(found.runs):
            tell(f"These are {len(found.runs):,} of {plural(found.total, 'run')}.")
    else:
        say("No runs.")


def _keys(given: list[str] | None) -> list[str]:
    return [key.strip() for each in given or () for key in _BETWEEN_KEYS.split(each) if key.strip()]


def _key_in(condition: str) -> str:
    return re.split("[!<>=]", condition)[0].strip()


def _moment(text: str | None, option: str) -> float | None:
    if text is None:
        return None
    try:
        if text[-1:] in _UNITS:
            return time.time() - int(text[:-1]) * _UNITS[text[-1]]
        is_whole_day = option == "--until" and len(text) <= len("2000-01-01")
        return (datetime.fromisoformat(text) + timedelta(days=is_whole_day)).timestamp()
    except (ValueError, OverflowError):
        raise BadInput(
            f'{option} takes a date such as 2026-03-01, or an age such as 7d, not "{text}"'
        ) from None


@commands.command()
def tag(
    words: Annotated[
        list[str], typer.Argument(metavar="RUN... TAG", help="Runs or sweeps, and then the tag.")
    ],
    remove: Annotated[bool, typer.Option("--remove", help="Take the tag off instead.")] = False,
    as_json: Json = False,
) -> None:
    """Give runs a tag."""
    change = {"remove_tags" if remove else "add_tags": [storable(words[-1])]}
    _show([service.label(run, **change) for service, run in _each(words[:-1], "TAG")], as_json)


@commands.command()
def project(
    words: Annotated[
        list[str], typer.Argument(metavar="RUN... PROJECT", help='Runs or sweeps, and then its name or "".')
    ],
    as_json: Json = False,
) -> None:
    """Put runs into a project."""
    name = storable(words[-1]) or None
    _show([service.label(run, project=name) for service, run in _each(words[:-1], "PROJECT")], as_json)


@commands.command()
def note(
    run: RunName,
    text: Annotated[str, typer.Argument(metavar="TEXT", help='It replaces the note; "" removes it.')],
    as_json: Json = False,
) -> None:
    """Write a run's note."""
    _show([client().label(run, note=storable(text) or None)], as_json)


@commands.command()
def rename(
    run: RunName,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The new one.")],
    as_json: Json = False,
) -> None:
    """Give a run another name. Its id stays."""
    _show([client().label(run, name=storable(name))], as_json)


def _each(names: list[str], last: str) -> list[tuple[Client, str]]:
    """All are found first, so that a typing error changes nothing."""
    if not names:
        raise BadInput(f"give one or more runs, and then the {last.lower()}")
    service = client()
    ids = []
    for name in names:
        ids += (
            [run.id for run in sweep.runs] if (sweep := service.find_sweep(name)) else [service.show(name).id]
        )
    return [(service, each) for each in dict.fromkeys(ids)]


def _show(runs: list[Run], as_json: bool) -> None:
    if as_json:
        print_json(runs)
        return
    for run in runs:
        labels = [f"{name}: {value}" for name, value in run_views.labels_of(run) if value]
        say(one_line(f"{run.id} ({run.name})  {'; '.join(labels)}".rstrip()))
