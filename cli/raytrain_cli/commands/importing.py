"""`import`. It needs no service."""

from pathlib import Path
from typing import Annotated

import typer

from raytrain_cli.options import Json
from raytrain_cli.output import print_json, say, tell

commands = typer.Typer()


@commands.command("import")
def import_(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="Configs, which are merged, or a GPT-NeoX command line."),
    ],
    workers: Annotated[
        int,
        typer.Option(min=1, help="Workers to train on, and the data-parallel size if the config has none."),
    ] = 1,
    as_json: Json = False,
) -> None:
    """Write a GPT-NeoX or nanotron config as a spec, and report what became of each key."""
    from raytrain.importers import import_configs

    imported = import_configs(files, workers)
    if as_json:
        groups = {name: imported.group(name) for name in ("carried", "irrelevant", "unsupported")}
        print_json(
            {"trainer": imported.trainer, "spec": imported.values, "yaml": imported.text}
            | groups
            | {"warnings": imported.warnings}
        )
    else:
        say(imported.text.rstrip("\n"))
    tell(imported.report)
