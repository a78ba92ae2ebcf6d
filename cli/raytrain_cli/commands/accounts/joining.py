"""`invite` and `provider`: the ways in which members sign themselves up."""

from dataclasses import fields
from typing import Annotated, Any

import typer

from raytrain.errors import BadInput
from raytrain.types.users import Invitation, UserPolicy
from raytrain.utils import formatting as fmt
from raytrain_cli.commands.accounts.users import weight_and_limits_text
from raytrain_cli.connect import client
from raytrain_cli.options import Json, byte_count
from raytrain_cli.output import print_fields, print_json, print_table, say, tell

commands = typer.Typer()
Limits = Annotated[
    list[str] | None,
    typer.Option("--limit", metavar="NAME=VALUE", help="A newcomer's, named as in `user set`: max-queued=5."),
]
_FIELDS = {
    each.name.removesuffix("_bytes").removesuffix("_seconds").replace("_", "-"): each.name
    for each in fields(UserPolicy)
    if each.name == "weight" or each.name.startswith("max_")
}


def _limits(given: list[str] | None) -> dict[str, Any]:
    limits: dict[str, Any] = {}
    for name, _, value in (each.partition("=") for each in given or ()):
        if name not in _FIELDS or not value:
            raise BadInput(f'--limit takes NAME=VALUE, not "{name}"; the names are {", ".join(_FIELDS)}')
        limits[_FIELDS[name]] = byte_count(value, name) if name == "max-storage" else value
    return limits


@commands.command()
def invite(
    uses: Annotated[int, typer.Option(min=1, help="How many may join with it.")] = 1,
    expires: Annotated[str, typer.Option(help="After this long.")] = "7d",
    limits: Limits = None,
    url: Annotated[
        str | None,
        typer.Option(help="Where members reach the page. Default: as the provider has it, or here."),
    ] = None,
    listing: Annotated[bool, typer.Option("--list", help="Show those that can still be used.")] = False,
    revoke: Annotated[str | None, typer.Option(metavar="ID", help="Take one back.")] = None,
    as_json: Json = False,
) -> None:
    """Print a link with which people make their own accounts."""
    service = client()
    if listing or revoke:
        (print_json if as_json else _print)(
            service.revoke_invitation(revoke) if revoke else service.invitations()
        )
        return
    service.own_name()  # so that no newcomer takes it
    made = service.invite(uses, expires, **_limits(limits))
    provider = service.settings().provider
    page = url or (provider.public_url if provider else service.url)
    link = f"{page.partition('#')[0].rstrip('/')}/#invite={made.code}"
    if as_json:
        print_json(vars(made) | {"url": link})
    else:
        tell(f"{fmt.plural(uses, 'member')} can join until {fmt.moment(made.expires_at)} with this link:")
        say(link)


def _print(invitations: list[Invitation]) -> None:
    rows = [
        [each.id, f"{each.uses_left:,}", fmt.moment(each.expires_at), weight_and_limits_text(each.policy)]
        for each in invitations
    ]
    if rows:
        print_table(["id", ">uses left", "until", "~limits"], rows)
    else:
        say("No invitation is open; `raytrain invite` makes one.")


@commands.command()
def provider(
    issuer: Annotated[
        str | None, typer.Argument(metavar="[ISSUER]", help='Such as https://huggingface.co, or "none".')
    ] = None,
    client_id: Annotated[str | None, typer.Option(help="Of the app that you registered there.")] = None,
    client_secret: Annotated[
        str | None, typer.Option(envvar="RAYTRAIN_CLIENT_SECRET", help="Default: it is asked for.")
    ] = None,
    url: Annotated[
        str | None, typer.Option(help="Where members reach the page: the app's redirect URL.")
    ] = None,
    admit: Annotated[
        list[str] | None,
        typer.Option(help="Who may join without an invitation: anyone, email:*@example.org or org:NAME."),
    ] = None,
    limits: Limits = None,
    as_json: Json = False,
) -> None:
    """Show or set the OpenID Connect provider that members sign in through."""
    service = client()
    if issuer in (None, "none"):
        if client_id or url or admit or limits:
            raise BadInput("a provider is set as a whole: give its ISSUER too")
        chosen = (service.remove_provider() if issuer else service.settings()).provider
    elif not (client_id and url):
        raise BadInput("a provider needs --client-id and --url")
    else:
        secret = client_secret or typer.prompt("Client secret", hide_input=True, err=True)
        service.own_name()  # so that no newcomer takes it
        chosen = service.set_provider(
            str(issuer), client_id, secret, url, admit or (), **_limits(limits)
        ).provider
    if as_json:
        print_json({"provider": chosen})
    elif chosen:
        print_fields(
            [
                ("issuer", chosen.issuer),
                ("client id", chosen.client_id),
                ("redirect URL", chosen.public_url),
                ("admitted", ", ".join(chosen.admitted) or "only with an invitation"),
                ("limits", weight_and_limits_text(chosen.policy)),
            ]
        )
    else:
        say("There is no provider, so members sign in with their tokens.")
