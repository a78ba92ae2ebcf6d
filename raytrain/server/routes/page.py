"""The web page's files. It is a client of the API like any other."""

import hashlib
from pathlib import Path

from fastapi import APIRouter, Response

from raytrain.errors import NotFound

FILES = {file.name: file.read_bytes() for file in sorted(Path(__file__).parent.with_name("page").iterdir())}
# The folder is named after its contents, so a browser may keep them and still never mixes two releases.
FOLDER = f"page/{hashlib.sha256(b''.join(FILES.values())).hexdigest()[:12]}"
PUBLIC_PATHS = {"/", *(f"/{FOLDER}/{name}" for name in FILES)}
_INDEX = FILES["index.html"].replace(b'"page/', f'"{FOLDER}/'.encode())
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}


def file_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.get(f"/{FOLDER}/{{name}}")
    async def file(name: str) -> Response:
        if name not in FILES:
            raise NotFound(f"the page has no file {name}")
        headers = _HEADERS | {"Cache-Control": "max-age=31536000, immutable"}
        return Response(FILES[name], media_type=_TYPES[Path(name).suffix], headers=headers)

    @router.get("/")
    async def index() -> Response:
        return Response(_INDEX, media_type="text/html", headers=_HEADERS | {"Cache-Control": "no-cache"})

    return router
