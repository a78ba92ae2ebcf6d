"""Turns a request away before its body is read: from nobody, from another site, too large or too frequent."""

import time

from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from raytrain.server.auth.callers import Callers
from raytrain.server.auth.tickets import Tickets
from raytrain.server.routes.page import PUBLIC_PATHS
from raytrain.server.schemas import in_the_form_of, refusal
from raytrain.store import Store
from raytrain.types.request_sizes import excess_of
from raytrain.types.users import NOBODY, Caller

JOINING_PATHS = {
    f"/api/v1/session/{way}" for way in ("invitation", "invitation/check", "provider", "provider/answer")
}
OPEN_PATHS = {"/api/v1/health", "/api/v1/openapi.json", "/api/v1/session", *JOINING_PATHS, *PUBLIC_PATHS}
QUEUE_PATHS = {"/api/v1/status", "/api/v1/runs"}
REQUESTS_PER_SECOND, BURST = 100, 2000  # of each member, and of all who are nobody together


class Guard:
    def __init__(self, app: ASGIApp, store: Store, callers: Callers, tickets: Tickets) -> None:
        self._app = app
        self._store = store
        self._callers = callers
        self._tickets = tickets
        self._paid_until: dict[str | None, float] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refused = self._refusal(HTTPConnection(scope)) if scope["type"] == "http" else None
        await (in_the_form_of(scope["path"], refused) if refused else self._app)(scope, receive, send)

    def _refusal(self, request: HTTPConnection) -> Response | None:
        path = request.scope["path"]
        is_get = request.scope["method"] == "GET"
        headers = request.headers
        if not is_get and headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            return refusal(403, "another site's page may change nothing here")
        caller = self._callers.of_request(request)
        if caller is NOBODY and is_get and (code := request.query_params.get("pass")):
            caller = self._callers.of_token_id(self._tickets.redeem(code, path))
        request.scope["caller"] = caller
        if caller is NOBODY and path not in OPEN_PATHS:
            is_tokenless = headers.get("authorization", "").strip().lower() in ("", "bearer")
            if not (
                is_get
                and is_tokenless
                and path in QUEUE_PATHS
                and self._store.cluster.settings().public_queue
            ):
                message = (
                    "the token is missing, wrong or revoked: `raytrain login URL` takes one from the admin"
                )
                return refusal(401, message, {"WWW-Authenticate": "Bearer"})
        if (caller is not NOBODY or path in QUEUE_PATHS | JOINING_PATHS) and self._is_too_frequent(caller):
            return refusal(
                429, f"a member may make {REQUESTS_PER_SECOND} requests a second", {"Retry-After": "1"}
            )
        if "transfer-encoding" in headers:
            return refusal(411, "a request must state its Content-Length")
        excess = excess_of(path.removeprefix("/api/v1"), int(headers.get("content-length", 0)))
        if excess:
            return refusal(413, excess)
        return None

    def _is_too_frequent(self, caller: Caller) -> bool:
        now = time.monotonic()
        paid_until = max(now, self._paid_until.get(caller.name, now)) + 1 / REQUESTS_PER_SECOND
        if caller.is_admin or paid_until > now + BURST / REQUESTS_PER_SECOND:
            return not caller.is_admin
        self._paid_until[caller.name] = paid_until
        return False
