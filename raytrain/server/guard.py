"""Turns a request away, before its body is read, if it lacks the token or is too large."""

import secrets

from starlette.datastructures import Headers, QueryParams
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from raytrain.server.page_routes import PUBLIC_PATHS
from raytrain.server.passes import Passes

MAX_BODY_BYTES = 2 * 2**20
OPEN_PATHS = {"/api/v1/health", "/api/v1/openapi.json", *PUBLIC_PATHS}


class Guard:
    def __init__(self, app: ASGIApp, token: str, passes: Passes) -> None:
        self._app, self._expected, self._passes = app, f"Bearer {token}".encode(), passes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if scope["path"] not in OPEN_PATHS and not self._is_admitted(scope, headers):
            message = "the token is missing or wrong: it is in the file `token` of the service's home"
            return JSONResponse({"error": message}, 401, {"WWW-Authenticate": "Bearer"})
        if "transfer-encoding" in headers:
            return JSONResponse({"error": "a request must state its Content-Length"}, 411)
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return JSONResponse({"error": f"a request is {MAX_BODY_BYTES // 2**20} MiB at most"}, 413)
        return None

    def _is_admitted(self, scope: Scope, headers: Headers) -> bool:
        if secrets.compare_digest(headers.get("authorization", "").encode("latin-1"), self._expected):
            return True
        code = QueryParams(scope["query_string"]).get("pass", "")
        return scope["method"] == "GET" and self._passes.redeem(code, scope["path"])
