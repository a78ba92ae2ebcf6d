"""Puts the routes together, and turns errors into answers."""

from dataclasses import asdict, dataclass

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from raytrain import __version__
from raytrain.data.index import CacheIndex
from raytrain.errors import (
    BadInput,
    Forbidden,
    NotFound,
    NotSignedIn,
    RaytrainError,
    ServiceUnreachable,
    SpecError,
    dotted,
)
from raytrain.files import is_disk_full
from raytrain.home import Home
from raytrain.server.access import ANYONE
from raytrain.server.cache_routes import cache_routes
from raytrain.server.callers import Callers
from raytrain.server.cluster_routes import cluster_routes
from raytrain.server.compare_routes import compare_routes
from raytrain.server.control import Control
from raytrain.server.guard import Guard
from raytrain.server.insight_routes import insight_routes
from raytrain.server.model_routes import model_routes
from raytrain.server.page_routes import file_routes
from raytrain.server.passes import Passes
from raytrain.server.prometheus import StoreCollector
from raytrain.server.run_routes import run_routes
from raytrain.server.session_routes import session_routes
from raytrain.server.sweep_routes import sweep_routes
from raytrain.server.sweeping import Sweeping
from raytrain.server.upload_routes import upload_routes
from raytrain.server.user_routes import user_routes
from raytrain.store import Store

PREFIX = "/api/v1"
_STATUS_CODES = (
    (NotFound, 404),
    (NotSignedIn, 401),
    (Forbidden, 403),
    (BadInput, 400),
    (ServiceUnreachable, 503),
    (RaytrainError, 409),
)


@dataclass(frozen=True)
class Health:
    version: str
    ready: bool  # the scheduler has seen its cluster


def create_app(home: Home) -> FastAPI:
    store, index = Store(home.store_file), CacheIndex(home.cache)
    # FastAPI's own documentation pages would load scripts from another host.
    app = FastAPI(
        title="raytrain",
        version=__version__,
        openapi_url=f"{PREFIX}/openapi.json",
        docs_url=None,
        redoc_url=None,
    )
    passes, callers, control = Passes(), Callers(home, store), Control(home, store)
    app.state.store = store
    for router in (
        *(run_routes(home, store, control), model_routes(home, store), insight_routes(store, control)),
        *(
            upload_routes(home, store),
            cache_routes(store, index, control),
            cluster_routes(home, store, index),
        ),
        *(sweep_routes(store, Sweeping(home, store, control)), compare_routes(store)),
        *(user_routes(store), session_routes(store, callers, passes, PREFIX)),
    ):
        app.include_router(router, prefix=PREFIX)
    app.include_router(file_routes())
    registry = CollectorRegistry()
    registry.register(StoreCollector(home, store, index))

    @app.get(f"{PREFIX}/health", tags=["cluster"], **ANYONE)
    def health() -> Health:
        return Health(__version__, ready=store.cluster.view() is not None)

    @app.get("/metrics", include_in_schema=False)
    def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    for kind in (RaytrainError, RequestValidationError, Exception):
        app.add_exception_handler(kind, _answer)
    app.add_middleware(Guard, store=store, callers=callers, passes=passes)
    return app


def _answer(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        causes = (
            f"{dotted(each['loc'][1:] or each['loc'])}: {each['msg'].removeprefix('Value error, ')}"
            for each in error.errors()
        )
        error = BadInput("; ".join(causes))
    message = str(error).encode(errors="replace").decode()
    if isinstance(error, SpecError):
        return JSONResponse({"error": message, "problems": [asdict(each) for each in error.problems]}, 400)
    for kind, code in _STATUS_CODES:
        if isinstance(error, kind):
            return JSONResponse({"error": message}, code)
    if is_disk_full(error):
        return JSONResponse({"error": "the service's disk is full, so nothing was changed"}, 507)
    return JSONResponse({"error": f"the service failed: {type(error).__name__}: {message}"}, 500)
