"""Who the caller is, and how a browser signs in and out."""

import secrets
import socket
from dataclasses import dataclass

from fastapi import APIRouter, Request, Response

from raytrain.errors import NotSignedIn
from raytrain.server.auth.access import ANYONE, MEMBER, Who
from raytrain.server.auth.callers import Callers
from raytrain.server.auth.tickets import Tickets
from raytrain.server.schemas import Body
from raytrain.store import Store
from raytrain.store.credentials import SESSION_SECONDS
from raytrain.types.users import NOBODY, Identity


class SignIn(Body):
    token: str = ""
    code: str = ""  # or a pass for /session


class PassRequest(Body):
    path: str  # under /api/v1


@dataclass(frozen=True)
class Secret:
    value: str


def session_routes(store: Store, callers: Callers, tickets: Tickets, prefix: str) -> APIRouter:
    router = APIRouter(tags=["users"])

    @router.get("/session", **ANYONE)
    def identity(caller: Who) -> Identity:
        if caller is NOBODY:
            return Identity(None, None)
        return Identity(caller.name, caller.role, socket.gethostname(), store.cluster.settings().allowed)

    @router.post("/session", **ANYONE)
    def sign_in(body: SignIn, request: Request, response: Response) -> Secret:
        """Sets a cookie, which counts only with the answer's value in the header Raytrain-Key."""
        by_pass = callers.of_token_id(tickets.redeem(body.code, f"{prefix}/session"))
        if (caller := by_pass if body.code else callers.of_token(body.token.strip())) is NOBODY:
            raise NotSignedIn("the service does not know this token")
        cookie, key = secrets.token_urlsafe(32), secrets.token_urlsafe(32)
        store.credentials.open_session(f"{cookie}:{key}", caller.token)
        is_https = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
        response.set_cookie(
            callers.cookie, cookie, SESSION_SECONDS, secure=is_https, httponly=True, samesite="strict"
        )
        return Secret(key)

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
