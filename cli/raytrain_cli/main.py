"""Gathers the commands, and turns errors into messages and exit codes."""

import io
import os
import sys
from typing import Annotated

import typer

from raytrain import __version__
from raytrain.errors import BadInput, RaytrainError
from raytrain_cli.commands import (
    admin,
    cache,
    compare,
    control,
    gc,
    importing,
    login,
    models,
    monitor,
    monitoring,
    plan,
    preview,
    runs,
    selftest,
    service,
    specs,
    sweeps,
    users,
)
from raytrain_cli.output import tell

app = typer.Typer(
    help="Train small language models on a shared Ray cluster. Start with `raytrain init`.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for group in (
    specs,
    plan,
    preview,
    importing,
    runs,
    control,
    models,
    sweeps,
    compare,
    monitoring,
    monitor,
    service,
    selftest,
    gc,
    login,
    users,
    admin,
):
    app.add_typer(group.commands)
app.add_typer(cache.commands, name="cache")
app.add_typer(users.user_commands, name="user")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"raytrain {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None: ...


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        app()
    except RaytrainError as error:
        for line in str(error).splitlines():
            tell(f"error: {line}")
        sys.exit(2 if isinstance(error, BadInput) else 1)
    except BrokenPipeError:  # as in `raytrain logs RUN | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        tell(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
        sys.exit(1)
