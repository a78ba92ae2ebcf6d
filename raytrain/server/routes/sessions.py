"""Who the caller is, and how a browser signs in and out."""

import secrets
import socket
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import APIRouter, Request, Response
from pydantic import Field

from raytrain.control.accounts import members
from raytrain.errors import NotFound, NotSignedIn
from raytrain.server.auth.access import ANYONE, MEMBER, Who
from raytrain.server.auth.callers import Callers
from raytrain.server.auth.openid import OpenId
from raytrain.server.auth.tickets import Tickets
from raytrain.server.routes.users import AccountName
from raytrain.server.schemas import Body
from raytrain.store import Store
from raytrain.store.accounts.credentials import SESSION_SECONDS
from raytrain.types.users import NOBODY, Identity, Provider


class SignIn(Body):
    token: str = ""
    code: str = ""  # or a pass for /session


class InvitationCode(Body):
    code: str


class Acceptance(InvitationCode):
    name: AccountName
    # A random text of the caller's. A repeat with the same one gets the same account and token.
    secret: Annotated[str, Field(min_length=32, max_length=200)] | None = None


class ProviderAnswer(Body):
    secret: str
    state: str
    code: str
    invitation: str = ""


class PassRequest(Body):
    path: str  # under /api/v1


@dataclass(frozen=True)
class Secret:
    value: str


@dataclass(frozen=True)
class Joined:
    value: str  # the session's key
    name: str
    token: str  # their only way to sign in again


@dataclass(frozen=True)
class Redirection:
    url: str
    secret: str  # the browser keeps it for the answer


def session_routes(
    store: Store, callers: Callers, tickets: Tickets, openid: OpenId, prefix: str
) -> APIRouter:
    router = APIRouter(tags=["users"])

    def open_session(token_id: str, request: Request, response: Response) -> str:
        cookie = secrets.token_urlsafe(32)
        key = secrets.token_urlsafe(32)
        store.credentials.open_session(f"{cookie}:{key}", token_id)
        is_https = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
        response.set_cookie(
            callers.cookie, cookie, SESSION_SECONDS, secure=is_https, httponly=True, samesite="strict"
        )
        return key

    def provider() -> Provider:
        chosen = store.cluster.settings().provider
        if not chosen:
            raise NotFound("this service has no provider to sign in through")
        return chosen

    @router.get("/session", **ANYONE)
    def identity(caller: Who) -> Identity:
        settings = store.cluster.settings()
        through = urlsplit(settings.provider.issuer).hostname if settings.provider else None
        if caller is NOBODY:
            return Identity(None, None, provider=through, public_queue=settings.public_queue)
        return Identity(
            caller.name,
            caller.role,
            socket.gethostname(),
            settings.allowed,
            through,
            settings.public_queue,
            caller.token if caller.name else None,
        )

    @router.post("/session", **ANYONE)
    def sign_in(body: SignIn, request: Request, response: Response) -> Secret:
        """Sets a cookie, which counts only with the answer's value in the header Raytrain-Key."""
        by_pass = callers.of_token_id(tickets.redeem(body.code, f"{prefix}/session"))
        caller = by_pass if body.code else callers.of_token(body.token.strip())
        if caller is NOBODY:
            spent = "this link was used already, or is over five minutes old: `raytrain open` makes another"
            raise NotSignedIn(spent if body.code else "the service does not know this token")
        return Secret(open_session(caller.token, request, response))

    @router.post("/session/invitation", status_code=201, **ANYONE)
    def join(body: Acceptance, request: Request, response: Response) -> Joined:
        """Makes an account with an invitation's code, and signs the browser in."""
        name, token = members.join(store, body.code, body.name, body.secret)
        return Joined(open_session(token.id, request, response), name, str(token.value))

    @router.post("/session/invitation/check", **ANYONE)
    def check_invitation(body: InvitationCode) -> bool:
        """Refuses an invitation that can no longer be used, and uses none up."""
        members.require_open(store, body.code)
        return True

    @router.post("/session/provider", **ANYONE)
    def go_to_the_provider() -> Redirection:
        return Redirection(*openid.begin(provider()))

    @router.post("/session/provider/answer", **ANYONE)
    def come_back(body: ProviderAnswer, request: Request, response: Response) -> Secret:
        """Signs the browser in with what the provider sent it back with. A newcomer gets an account."""
        chosen = provider()
        claims = openid.finish(chosen, body.secret, body.state, body.code)
        return Secret(
            open_session(members.sign_in(store, chosen, claims, body.invitation), request, response)
        )

    @router.delete("/session", **ANYONE)
    def sign_out(request: Request, response: Response) -> Identity:
        store.credentials.close_session(callers.session_of(request))
        response.delete_cookie(callers.cookie, httponly=True, samesite="strict")
        return Identity(None, None)

    @router.post("/passes", **MEMBER)
    def issue_pass(body: PassRequest, caller: Who) -> Secret:
        """With `?pass=VALUE`, one GET of that path counts as the caller's, within five minutes."""
        return Secret(tickets.issue(prefix + body.path, caller.token))

    return router
