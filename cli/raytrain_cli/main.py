"""Gathers the commands, and turns errors into messages and exit codes."""

import io
import os
import sys
from importlib import import_module
from itertools import takewhile
from typing import Annotated

import typer

from raytrain import __version__
from raytrain.errors import BadInput, RaytrainError
from raytrain_cli.output import refusals_as_json, refuse, tell

# Each module's commands, so that one of them starts without loading the others.
MODULES = {
    "train": "train",
    "specs": "init",
    "plan": "plan",
    "preview": "preview",
    "importing": "import",
    "runs": "submit wait show metrics logs",
    "notebook": "ls tag project note rename",
    "run": "run lease extend",
    "control": "cancel pause stop resume retry priority",
    "models": "export sample publish files",
    "evaluate": "eval answers",
    "chat": "chat",
    "sweeps": "sweep sweeps fork rerun",
    "compare": "compare fit",
    "code": "diff code",
    "monitoring": "doctor watch open",
    "operations.monitor": "monitor",
    "operations.service": "up down status",
    "operations.selftest": "selftest",
    "gc": "rm gc",
    "accounts.login": "login logout",
    "accounts.users": "usage user",
    "accounts.joining": "invite provider",
    "operations.nodes": "node",
    "operations.settings": "drain settings",
    "operations.cache": "cache",
}


def app_for(command: str = "") -> typer.Typer:
    """With every command, unless that one is known."""
    app = typer.Typer(
        help="Train small language models on a shared Ray cluster. Start with `raytrain train` or `init`.",
        callback=_options,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name in [name for name, own in MODULES.items() if command in own.split()] or MODULES:
        module = import_module(f"raytrain_cli.commands.{name}")
        if name in ("operations.cache", "operations.nodes"):
            app.add_typer(module.commands, name=MODULES[name])
        else:
            app.add_typer(module.commands)
        if name == "accounts.users":
            app.add_typer(module.user_commands, name="user")
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"raytrain {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None: ...


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    # What follows `--` belongs to the user's own command.
    refusals_as_json("--json" in takewhile(lambda word: word != "--", sys.argv[1:]))
    try:
        app_for(*sys.argv[1:2])()
    except SystemExit as ending:
        # Typer has printed a fault of the command line itself, and exits while it handles that exception.
        usage_error = ending.__context__
        if ending.code and hasattr(usage_error, "format_message"):
            refuse(BadInput(usage_error.format_message()))  # type: ignore[union-attr]
        raise
    except RaytrainError as error:
        refuse(error)
        for line in str(error).splitlines():
            tell(f"error: {line}")
        sys.exit(2 if isinstance(error, BadInput) else 1)
    except BrokenPipeError:  # as in `raytrain logs RUN | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        refuse(RaytrainError(message))
        tell(f"error: {message}")
        sys.exit(1)
