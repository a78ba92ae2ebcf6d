"""How a run is doing, and what one would cost."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Response

from raytrain.data.estimate import SourceEstimate, estimate
from raytrain.data.listing import check_local_files
from raytrain.diagnose.own_runs import trail_of
from raytrain.diagnose.report import diagnose
from raytrain.findings import Diagnosis, Insight
from raytrain.scheduling.estimates import START_SECONDS, Work
from raytrain.server.admission import shape_of
from raytrain.server.bodies import Body
from raytrain.server.control import Control
from raytrain.server.timing import Timing
from raytrain.spec import cost, parse_spec
from raytrain.spec.presets import PRESETS
from raytrain.store import Store
from raytrain.store.columns import to_json

POINTS = 1000  # the diagnosis always reads as many, so that every view has the same findings


class Draft(Body):
    spec: dict[str, Any]


@dataclass(frozen=True)
class Cost:
    parameters: int
    steps: int
    tokens: int
    flops: float
    needs: str
    seconds: float | None  # once a run has been measured on that kind of device
    sources: list[SourceEstimate]
    warnings: list[str]


def insight_routes(store: Store, control: Control) -> APIRouter:
    router = APIRouter(tags=["runs"])

    def resolve(run: str) -> str:
        return store.runs.resolve(run)

    RunId = Annotated[str, Depends(resolve)]

    def look_at(run_id: str) -> Insight:
        with store.snapshot():
            run, curve = store.views.detail(run_id), store.curves.thinned(run_id, POINTS)
            return Insight(run, curve.records, diagnose(trail_of(run, *curve)), store.history.samples(run_id))

    @router.get("/runs/{run}/insight", response_model=Insight)
    def insight(run_id: RunId) -> Response:
        """The run, its curve thinned to about 1,000 records, its diagnosis and its samples."""
        return Response(to_json(look_at(run_id)), media_type="application/json")

    @router.get("/runs/{run}/diagnosis")
    def diagnosis(run_id: RunId) -> Diagnosis:
        return look_at(run_id).diagnosis

    @router.get("/presets")
    def presets() -> dict[str, int]:
        """Each size's parameters."""
        rest = {"data": {"sources": [{"builtin": "python-stdlib"}]}, "train": {"steps": 1}}
        return {name: cost.parameters(parse_spec({"model": {"preset": name}} | rest)) for name in PRESETS}

    @router.post("/plan")
    def plan(body: Draft) -> Cost:
        """What the spec would cost on this cluster. Nothing is queued."""
        spec = parse_spec(body.spec)
        check_local_files(spec.data)
        data = estimate(spec)
        shape = shape_of(data.spec, control.machines())
        work, steps = Work.of(shape.flops_per_step, shape.demand), shape.total_steps
        speeds = Timing(store).speeds
        seconds = START_SECONDS + steps * speeds.step_seconds(work) if speeds.measured_like(work) else None
        return Cost(
            *(shape.parameters, steps, steps * shape.tokens_per_step, steps * shape.flops_per_step),
            *(str(shape.demand), seconds, data.sources, data.warnings),
        )

    return router
