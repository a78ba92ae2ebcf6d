"""`rm` and `gc`."""

from typing import Annotated

import typer

from raytrain.errors import BadInput
from raytrain.types.lifecycle import State
from raytrain.types.status import Removal
from raytrain.utils import formatting as fmt
from raytrain_cli.commands.control import All, Choice, RunNames
from raytrain_cli.connect import client
from raytrain_cli.options import ByName, ByState, ByUser, Json
from raytrain_cli.output import print_json, print_table, say

commands = typer.Typer()
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")]


@commands.command()
def rm(
    runs: RunNames = None,
    user: ByUser = None,
    state: ByState = None,
    name: ByName = None,
    everything: All = False,
    yes: Annotated[bool, typer.Option("--yes", help="Needed where runs are chosen by a filter.")] = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Remove runs that are over, with their models and their history, from the archive too."""
    service = client()
    ids = Choice(runs, user, state, name, everything).ids(service, [each for each in State if each.is_final])
    removals = [service.remove(run, dry_run=True) for run in ids]  # so that one refusal removes nothing
    if ids and not (runs or yes or dry_run):
        raise BadInput(f"that removes {fmt.plural(len(ids), 'run')} for good: see --dry-run, then add --yes")
    _print(removals if dry_run else [service.remove(run) for run in ids], dry_run, as_json)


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
        print_table(
            ["run", "~what", ">size"],
            [[each.run or "", each.what, fmt.size(each.bytes)] for each in removals],
        )
        say(f"{'That would free' if dry_run else 'Freed'} {fmt.size(sum(each.bytes for each in removals))}.")
    else:
        say("There is nothing to remove.")
