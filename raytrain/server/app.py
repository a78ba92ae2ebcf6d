"""Puts the routes together, and turns errors into answers."""

from dataclasses import dataclass

from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException

from raytrain.control.experiments.command_sweeps import CommandSweepActions
from raytrain.control.experiments.sweeps import SweepActions
from raytrain.control.models.generation import InferenceProcess
from raytrain.control.runs.keepers import CommandActions
from raytrain.control.runs.submissions import Submissions
from raytrain.control.upkeep.health import health_of_loops
from raytrain.data.cache.index import CacheIndex
from raytrain.errors import RaytrainError
from raytrain.home import Home
from raytrain.server.auth.access import ANYONE, Seen
from raytrain.server.auth.callers import Callers
from raytrain.server.auth.guard import Guard
from raytrain.server.auth.openid import OpenId
from raytrain.server.auth.tickets import Tickets
from raytrain.server.prometheus import StoreCollector
from raytrain.server.repeats import Repeats, answer_atomically
from raytrain.server.routes.cache import cache_routes
from raytrain.server.routes.cluster import cluster_routes
from raytrain.server.routes.commands import command_routes
from raytrain.server.routes.comparisons import compare_routes
from raytrain.server.routes.completions import talking_routes
from raytrain.server.routes.drafts import draft_routes
from raytrain.server.routes.evaluations import evaluation_routes
from raytrain.server.routes.insight import insight_routes
from raytrain.server.routes.joining import joining_routes
from raytrain.server.routes.models import model_routes
from raytrain.server.routes.notebook import notebook_routes
from raytrain.server.routes.page import file_routes
from raytrain.server.routes.pipelines import pipeline_routes
from raytrain.server.routes.runs import run_routes
from raytrain.server.routes.sessions import session_routes
from raytrain.server.routes.sweeps import sweep_routes
from raytrain.server.routes.uploads import upload_routes
from raytrain.server.routes.users import user_routes
from raytrain.server.schemas import OPENAI_PREFIX, Refusal, error_answer
from raytrain.server.version_headers import VersionHeaders
from raytrain.store import Store
from raytrain.types.status import LoopHealth
from raytrain.version import __version__

PREFIX = "/api/v1"


@dataclass(frozen=True)
class Health:
    version: str
    ready: bool  # the scheduler has seen its cluster
    healthy: bool  # no loop is stalled
    loops: list[LoopHealth]


def create_app(home: Home) -> FastAPI:
    store = Store(home.store_file)
    index = CacheIndex(home.cache)
    # FastAPI's own documentation pages would load scripts from another host.
    app = FastAPI(
        title="raytrain",
        version=__version__,
        openapi_url=f"{PREFIX}/openapi.json",
        docs_url=None,
        redoc_url=None,
        responses={"default": {"model": Refusal, "description": "An error"}},
    )
    tickets = Tickets()
    callers = Callers(home, store)
    submissions = Submissions(home, store)
    sweeping = SweepActions(home, store, submissions)
    openid = OpenId(home)
    inference = InferenceProcess(home, store)
    talking = talking_routes(store, inference)
    app.state.home = home
    app.state.store = store
    app.state.inference = inference
    for router in (
        notebook_routes(home, store),
        run_routes(home, store, submissions),
        command_routes(home, store, CommandActions(home, store)),
        model_routes(home, store),
        evaluation_routes(store, submissions),
        talking,
        insight_routes(home, store, submissions),
        sweep_routes(store, sweeping, CommandSweepActions(home, store)),
        pipeline_routes(sweeping.pipelines),
        draft_routes(home, store, submissions, sweeping),
        compare_routes(store),
        upload_routes(home, store),
        cache_routes(store, index, submissions),
        cluster_routes(home, store, index),
        user_routes(home, store),
        joining_routes(home, store, openid),
        session_routes(store, callers, tickets, openid, PREFIX),
    ):
        answer_atomically(router, store)
        app.include_router(router, prefix=PREFIX)
    app.include_router(talking, prefix=OPENAI_PREFIX, include_in_schema=False)
    app.include_router(file_routes())

    @app.get(f"{PREFIX}/health", tags=["cluster"], **ANYONE)
    def health() -> Health:
        loops = health_of_loops(home)
        healthy = all(loop.state != "stalled" for loop in loops)
        return Health(__version__, ready=store.cluster.view() is not None, healthy=healthy, loops=loops)

    @app.get("/metrics", include_in_schema=False)
    def metrics(seen: Seen) -> Response:
        registry = CollectorRegistry()
        registry.register(StoreCollector(home, store, index, seen))
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    for kind in (RaytrainError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, error_answer)
    app.add_middleware(Guard, store=store, callers=callers, tickets=tickets)
    app.add_middleware(Repeats, store=store)
    app.add_middleware(VersionHeaders, home_id=home.id)
    return app
