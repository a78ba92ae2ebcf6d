"""`diff` and `code`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from raytrain.errors import BadInput
from raytrain.types.provenance import Diff, SettingChange
from raytrain.utils import formatting as fmt
from raytrain_cli.connect import client
from raytrain_cli.options import Json, RunName
from raytrain_cli.output import one_line, print_json, print_table, say, tell

commands = typer.Typer()


@commands.command()
def diff(
    first: Annotated[str, typer.Argument(metavar="A", help="A run. A sweep stands for its first member.")],
    second: Annotated[str, typer.Argument(metavar="B", help="Another.")],
    as_json: Json = False,
) -> None:
    """Show how two runs' specs, data, libraries and code differ."""
    found = client().diff(first, second)
    if as_json:
        print_json(found)
        return
    say(f"a  {found.a.id} ({one_line(found.a.name)})\nb  {found.b.id} ({one_line(found.b.name)})")
    _print_changes("setting", found.settings)
    _print_changes("provenance", found.provenance)
    for file in found.files:
        say()
        _print_patch(file.patch)
    _print_notes(found)


def _print_changes(title: str, changes: list[SettingChange]) -> None:
    if changes:
        say()
        # A number keeps all of its digits, since the two may differ only in their last.
        rows = [
            [each.key, *("-" if value is None else fmt.as_written(value) for value in (each.a, each.b))]
            for each in changes
        ]
        print_table([title, "~a", "~b"], rows)


def _print_patch(patch: str) -> None:
    """A pipe gets it unchanged, so that `git apply` takes it. A terminal gets no control character."""
    if sys.stdout.isatty():
        say(patch.replace("\r\n", "\n").removesuffix("\n"))
    else:
        print(patch, end="", flush=True)


def _print_notes(found: Diff) -> None:
    if not (found.settings or found.provenance or found.files):
        say("\nNothing else differs." if found.notes else "\nNothing that is recorded differs.")
    for note in found.notes:
        tell(f"note: {one_line(note)}")


@commands.command()
def code(
    run: RunName,
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="Where to write the files. Default: list them.")
    ] = None,
    as_diff: Annotated[
        bool, typer.Option("--diff", help="Print a command's uncommitted changes, for `git apply`.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Fetch the code that a run had: a spec's own, or a command's. It overwrites no file that differs."""
    if folder and as_diff:
        raise BadInput("give DIR or --diff, not both")
    service = client()
    sweep = service.find_sweep(run)
    found = service.show(min(sweep.runs, key=lambda each: each.created_at).id if sweep else run)
    if as_diff and found.kind != "command":
        raise BadInput(f"only a command has a diff. `raytrain code {found.id} DIR` fetches a spec's own code")
    recorded = service.code(found.id)
    if folder:
        service.fetch_code(found.id, folder)
    if as_json:
        print_json(recorded)
        return
    if as_diff:
        _print_patch(recorded.diff)
    elif folder:
        say(f"Fetched {fmt.plural(len(recorded.files), 'file')} of run {found.id} into {folder}")
    else:
        say("\n".join(map(one_line, recorded.files)) or "No files.")
    for note in recorded.notes:
        tell(f"note: {one_line(note)}")
