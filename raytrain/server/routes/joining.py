"""The admin's side of signing up: invitations, and the provider."""

import ipaddress
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter
from pydantic import AfterValidator, Field, HttpUrl

from raytrain.errors import NotFound
from raytrain.home import Home
from raytrain.server.auth.access import ADMIN
from raytrain.server.auth.openid import OpenId
from raytrain.server.routes.users import Limits
from raytrain.server.schemas import Body
from raytrain.spec.values import Count, Duration, expect
from raytrain.store import Store
from raytrain.types.status import Settings
from raytrain.types.users import Invitation, Provider, UserPolicy

WEEK_SECONDS = 7 * 86400.0


def _protected(url: HttpUrl) -> HttpUrl:
    if url.query or url.fragment or url.username:
        raise ValueError("it takes no query, fragment or user")
    with suppress(ValueError):
        if (
            url.scheme == "https"
            or url.host == "localhost"
            or ipaddress.ip_address(str(url.host).strip("[]")).is_loopback
        ):
            return url
    raise ValueError("it needs https, unless it is on loopback")


ProtectedUrl = Annotated[HttpUrl, AfterValidator(_protected)]
Printable = Annotated[str, Field(pattern=r"^[!-~]{1,1000}$")]
Rule = Annotated[
    str,
    Field(pattern=r"^(anyone|email:[!-~]{1,100}@[!-~]{1,200}|org:[\w.-]{1,100})$"),
    expect("anyone, email:PATTERN such as email:*@example.org, or org:NAME"),
]


class NewInvitation(Body):
    uses: Count = 1
    seconds: Duration = WEEK_SECONDS
    limits: Limits = Field(default_factory=Limits)


class NewProvider(Body):
    issuer: ProtectedUrl
    client_id: Printable
    client_secret: Printable
    public_url: ProtectedUrl
    admitted: list[Rule] = Field(default_factory=list, max_length=1000)
    limits: Limits = Field(default_factory=Limits)


def joining_routes(home: Home, store: Store, openid: OpenId) -> APIRouter:
    router = APIRouter(tags=["users"])

    @router.post("/invitations", status_code=201, **ADMIN)
    def invite(body: NewInvitation) -> Invitation:
        """The page takes its code as `/#invite=CODE`."""
        return store.invitations.issue(body.uses, body.seconds, UserPolicy(**body.limits.model_dump()))

    @router.get("/invitations", **ADMIN)
    def invitations() -> list[Invitation]:
        """Those that can still be used."""
        return store.invitations.open()

    @router.delete("/invitations/{invitation}", **ADMIN)
    def take_back(invitation: str) -> list[Invitation]:
        if invitation not in (each.id for each in store.invitations.open()):
            raise NotFound(f'no open invitation has the id "{invitation[:8]}"')
        store.invitations.revoke(invitation)
        return store.invitations.open()

    @router.put("/provider", **ADMIN)
    def set_provider(body: NewProvider) -> Settings:
        """It is asked for its endpoints at once, so that a wrong issuer is refused."""
        issuer, page = (str(url).rstrip("/") for url in (body.issuer, body.public_url))
        policy = UserPolicy(**body.limits.model_dump())
        provider = Provider(issuer, body.client_id, f"{page}/", body.admitted, policy)
        openid.check(
            provider,
            body.client_secret,
        )
        home.keep_secret(home.client_secret_file, body.client_secret)
        store.cluster.change_settings(provider=provider)
        return store.cluster.settings()

    @router.delete("/provider", **ADMIN)
    def remove_provider() -> Settings:
        """Its members keep their accounts and their tokens."""
        store.cluster.change_settings(provider=None)
        home.client_secret_file.unlink(missing_ok=True)
        return store.cluster.settings()

    return router
