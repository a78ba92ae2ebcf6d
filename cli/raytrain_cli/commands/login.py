"""`login` and `logout`."""

import sys
from typing import Annotated

import typer

from raytrain.client import Client
from raytrain.client.destination import save_login
from raytrain.errors import BadInput
from raytrain.home import Home
from raytrain_cli.options import Json
from raytrain_cli.output import print_json, say, tell

commands = typer.Typer()


@commands.command()
def login(
    url: Annotated[str, typer.Argument(metavar="URL", help="The shared service.")],
    token: Annotated[
        str | None,
        typer.Option(envvar="RAYTRAIN_TOKEN", help="Without it, it is asked for, or read from stdin."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Make every later command use a shared service."""
    if token is None:
        token = (
            typer.prompt("Token", hide_input=True, err=True) if sys.stdin.isatty() else sys.stdin.readline()
        )
    if not token.strip():
        raise BadInput("no token was given; the admin makes one with `raytrain user add`")
    service = Client(url, token)
    if (me := service.identity()).role is None:
        raise BadInput(f"{service.url} does not know this token")
    save_login(Home.default(), service.url, token.strip())
    if not service.url.startswith(("https://", "http://127.", "http://localhost", "http://[::1]")):
        tell("warning: without https, anybody on the network between can read the token")
    if as_json:
        print_json({"url": service.url, "user": me.name, "role": me.role})
    else:
        say(f"Signed in to {service.url} as {me.name or 'its owner'} ({me.role}).")


@commands.command()
def logout(as_json: Json = False) -> None:
    """Forget the shared service and its token."""
    was_signed_in = (path := Home.default().login_file).exists()
    path.unlink(missing_ok=True)
    if as_json:
        print_json({"signed_out": was_signed_in})
    else:
        say("Signed out." if was_signed_in else "You were not signed in.")
