"""Turns a request away, before its body is read, if it lacks the token or is too large."""

import secrets

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

MAX_BODY_BYTES = 2 * 2**20
OPEN_PATHS = ("/api/v1/health", "/api/v1/openapi.json")


class Guard:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._expected = app, f"Bearer {token}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        given = headers.get("authorization", "").encode("latin-1")
        if scope["path"] not in OPEN_PATHS and not secrets.compare_digest(given, self._expected):
            message = "the token is missing or wrong: it is in the file `token` of the service's home"
            return JSONResponse({"error": message}, 401, {"WWW-Authenticate": "Bearer"})
        if "transfer-encoding" in headers:
            return JSONResponse({"error": "a request must state its Content-Length"}, 411)
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return JSONResponse({"error": f"a request is {MAX_BODY_BYTES // 2**20} MiB at most"}, 413)
        return None
