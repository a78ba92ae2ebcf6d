"""`rm` and `gc`."""

import sys
from typing import Annotated

import typer

from raytrain.errors import BadInput, RaytrainError
from raytrain.types.lifecycle import State
from raytrain.types.status import Removal
from raytrain.utils import formatting as fmt
from raytrain_cli.commands.control import All, RunFilter
from raytrain_cli.connect import client
from raytrain_cli.options import ByName, ByState, ByUser, Json
from raytrain_cli.output import one_line, print_json, print_table, say, tell

commands = typer.Typer()
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")]


@commands.command()
def rm(
    runs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN]...", help="Ids, long starts of ids, or exact names, of runs or sweeps."
        ),
    ] = None,
    user: ByUser = None,
    state: ByState = None,
    name: ByName = None,
    everything: All = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask, as a script must not.")] = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Remove runs that are over, with their models and their history, from the archive too."""
    service = client()
    choice = RunFilter(runs, user, state, name, everything)
    choice.check()
    removals = service.plan_removal(runs or choice.ids(service, [each for each in State if each.is_final]))
    needs_confirming = any(each.needs_confirming or not runs for each in removals)
    if needs_confirming and not (yes or dry_run):
        _confirm(removals)
    if not dry_run:
        removals = [service.remove(str(each.run)) for each in removals]
    _print(removals, dry_run, as_json)


def _confirm(removals: list[Removal]) -> None:
    for each in removals:
        of_a_sweep = f", of sweep {each.sweep}" if each.sweep else ""
        tell(f"{each.run} ({one_line(each.name or '')}{of_a_sweep}): {each.what}")
    count = fmt.plural(len(removals), "run")
    if not sys.stdin.isatty():
        raise BadInput(f"that removes {count} for good: add --yes")
    if not typer.confirm(f"Remove {count} for good?", err=True):
        raise RaytrainError("nothing was removed")


@commands.command()
def gc(
    keep_days: Annotated[
        float | None, typer.Option(min=0, help="Leave what is younger. Default: the service's setting.")
    ] = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Free disk: older checkpoints, copies that the archive has, and unused uploads. Every model stays."""
    _print(client().collect_garbage(keep_days, dry_run=dry_run), dry_run, as_json)


def _print(removals: list[Removal], dry_run: bool, as_json: bool) -> None:
    if as_json:
        print_json(removals)
    elif removals:
        rows = []
        for each in removals:
            run = f"{each.run} ({each.name})" if each.name else each.run
            rows.append([run or "", each.what, fmt.size(each.bytes)])
        print_table(["run", "~what", ">size"], rows)
        say(f"{'That would free' if dry_run else 'Freed'} {fmt.size(sum(each.bytes for each in removals))}.")
    else:
        say("There is nothing to remove.")
