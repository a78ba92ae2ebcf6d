"""The web page's files. It is a client of the API like any other."""

from pathlib import Path

from fastapi import APIRouter, Response

from raytrain.errors import NotFound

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
