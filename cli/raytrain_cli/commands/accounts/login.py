"""`login` and `logout`."""

import sys
from typing import Annotated

import typer

from raytrain.client import Client
from raytrain.client.destination import login_allows_http, save_login
from raytrain.errors import BadInput
from raytrain.home import Home
from raytrain_cli.options import Json
from raytrain_cli.output import print_json, say

commands = typer.Typer()


@commands.command()
def login(
    url: Annotated[str, typer.Argument(metavar="URL", help="The shared service.")],
    token: Annotated[
        str | None,
        typer.Option(envvar="RAYTRAIN_TOKEN", help="Without it, it is asked for, or read from stdin."),
    ] = None,
    allow_http: Annotated[
        bool,
        typer.Option("--allow-http", help="Send the token to this host without TLS, now and from now on."),
    ] = False,
    as_json: Json = False,
) -> None:
    """Make every later command use a shared service."""
    if token is None:
        token = (
            typer.prompt("Token", hide_input=True, err=True) if sys.stdin.isatty() else sys.stdin.readline()
        )
    if not token.strip():
        raise BadInput("no token was given; the admin makes one with `raytrain user add`")
    service = Client(url, token, allow_http=allow_http)
    me = service.identity()
    if me.role is None:
        raise BadInput(f"{service.url} does not know this token")
    allow_http = allow_http or login_allows_http(Home.default(), service.url)
    save_login(Home.default(), service.url, token.strip(), allow_http=allow_http)
    if as_json:
        print_json({"url": service.url, "user": me.name, "role": me.role})
    else:
        say(f"Signed in to {service.url} as {me.name or 'its owner'} ({me.role}).")


@commands.command()
def logout(as_json: Json = False) -> None:
    """Forget the shared service and its token."""
    path = Home.default().login_file
    was_signed_in = path.exists()
    path.unlink(missing_ok=True)
    if as_json:
        print_json({"signed_out": was_signed_in})
    else:
        say("Signed out." if was_signed_in else "You were not signed in.")
