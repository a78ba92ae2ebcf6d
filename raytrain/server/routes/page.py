"""The web page's files. It is a client of the API like any other."""

import hashlib
from pathlib import Path

from fastapi import APIRouter, Response

from raytrain.errors import NotFound

_ROOT = Path(__file__).parent.with_name("page")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",  # the libraries' licences
}
FILES = {
    path.relative_to(_ROOT).as_posix(): path.read_bytes()
    for path in sorted(_ROOT.rglob("*"))
    if path.suffix in _TYPES
}
# The folder is named after its contents, so a browser may keep them and still never mixes two releases.
FOLDER = f"page/{hashlib.sha256(b''.join(FILES.values())).hexdigest()[:12]}"
PUBLIC_PATHS = {"/", *(f"/{FOLDER}/{name}" for name in FILES)}

_POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}
_NO_LIBRARIES = (
    "The web page's libraries are missing from raytrain/server/page/vendor. Installing raytrain fetches "
    "them: run `pip install -e .` in the checkout, and restart the service."
)


def entry_script() -> str:
    """The bundle that hatch_build.py made, unless a module was edited since: an edit needs no build step."""
    modules = [text for name, text in FILES.items() if name.endswith(".js") and "/bundle-" not in name]
    bundle = f"vendor/bundle-{hashlib.sha256(b''.join(modules)).hexdigest()[:12]}.js"
    return bundle if bundle in FILES else "main.js"


def _index_html() -> str:
    html = FILES["index.html"].decode().replace("page/main.js", f"page/{entry_script()}")
    return html.replace('"page/', f'"{FOLDER}/')


def file_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    index_html = _index_html()

    @router.get(f"/{FOLDER}/{{name:path}}")
    async def file(name: str) -> Response:
        if name not in FILES:
            raise NotFound(f"the page has no file {name}")
        headers = _HEADERS | {"Cache-Control": "max-age=31536000, immutable"}
        return Response(FILES[name], media_type=_TYPES[Path(name).suffix], headers=headers)

    @router.get("/")
    async def index() -> Response:
        headers = _HEADERS | {"Cache-Control": "no-cache"}
        if "vendor/preact.js" not in FILES:
            return Response(_NO_LIBRARIES, status_code=503, media_type="text/plain", headers=headers)
        return Response(index_html, media_type="text/html", headers=headers)

    return router
