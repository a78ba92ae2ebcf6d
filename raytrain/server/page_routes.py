"""The web page's files, and the routes that only it needs. It is a client of the API like any other."""

from dataclasses import dataclass
from pathlib import Path

from fastapi import APIRouter, Response

from raytrain.errors import NotFound
from raytrain.home import Home
from raytrain.server.bodies import Body
from raytrain.server.passes import Passes

FILES = {file.name: file for file in Path(__file__).with_name("page").iterdir()}
PUBLIC_PATHS = {"/", *(f"/page/{name}" for name in FILES)}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class PassRequest(Body):
    path: str  # under /api/v1


@dataclass(frozen=True)
class Secret:
    value: str


def file_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.get("/page/{name}")
    def file(name: str) -> Response:
        if name not in FILES:
            raise NotFound(f"the page has no file {name}")
        return Response(FILES[name].read_bytes(), media_type=_TYPES[FILES[name].suffix], headers=_HEADERS)

    @router.get("/")
    def index() -> Response:
        return file("index.html")

    return router


def sign_in_routes(home: Home, passes: Passes, prefix: str) -> APIRouter:
    router = APIRouter(tags=["browser"])

    @router.post("/passes")
    def issue_pass(body: PassRequest) -> Secret:
        """With `?pass=VALUE`, one GET of that path needs no token, within five minutes."""
        return Secret(passes.issue(prefix + body.path))

    @router.get("/token")
    def token(response: Response) -> Secret:
        """A browser signs in by spending a pass here."""
        response.headers["Cache-Control"] = "no-store"
        return Secret(home.token)

    return router
