"""How a run is doing, and what one would cost."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from raytrain.control.accounts.privacy import Viewer
from raytrain.control.accounts.quotas import OverLimit, Quotas
from raytrain.control.fitting.estimates import Timing, outlook, with_its_time_settled
from raytrain.control.fitting.resources import job_size
from raytrain.control.runs.previews import preview_for
from raytrain.control.runs.submissions import Submissions
from raytrain.control.upkeep.health import health_of_loops, warnings_about
from raytrain.data.estimate import SourceEstimate, estimate
from raytrain.diagnose.native_runs import trail_of
from raytrain.diagnose.report import diagnose
from raytrain.diagnose.trail import MAX_STAGES
from raytrain.errors import BadInput
from raytrain.home import Home
from raytrain.metrics import CURVE_POINTS, Record
from raytrain.server.auth.access import MEMBER, RunId, Seen, Who
from raytrain.server.schemas import Body, Position, json_answer
from raytrain.spec import cost, parse_spec
from raytrain.spec.budgets import cut_before_its_decay
from raytrain.spec.loading import parse_submitted_spec, without_preparation_key
from raytrain.spec.presets import PRESETS
from raytrain.spec.schema import RecipeName
from raytrain.store import Store
from raytrain.store.runs import JobSize
from raytrain.types.findings import Diagnosis, Insight
from raytrain.types.previews import MAX_DOCUMENTS, Preview
from raytrain.types.status import Outlook
from raytrain.types.users import Caller


class Draft(Body):
    spec: dict[str, Any]


@dataclass(frozen=True)
class Cost:
    parameters: int
    steps: int | None
    tokens: int | None
    flops: float | None
    needs: str
    seconds: float | None  # once a run has been measured on that kind of device
    sources: list[SourceEstimate]
    warnings: list[str]


def insight_routes(home: Home, store: Store, submissions: Submissions) -> APIRouter:
    router = APIRouter(tags=["runs"])

    def look_at(run_id: str, seen: Viewer) -> Insight:
        """The diagnosis is made from what the caller sees, so it quotes nothing else."""
        with store.snapshot():
            run = seen.detail(run_id)
            records, train_records, eval_records = store.curves.thinned(run_id, CURVE_POINTS)
            records = seen.curve(run_id, records)
            stages = store.stages.earlier(run_id, MAX_STAGES)
            warnings = warnings_about(health_of_loops(home))
            trail = trail_of(run, records, train_records, eval_records, warnings, stages)
            samples = [] if run.is_redacted else store.history.samples(run_id)
            return Insight(run, records, diagnose(trail), samples, stages)

    @router.get("/runs/{run}/insight", response_model=Insight, **MEMBER)
    def insight(run_id: RunId, seen: Seen) -> Response:
        """The run, its curve thinned to about 1,000 records, its diagnosis and its samples."""
        return json_answer(look_at(run_id, seen))

    @router.get("/runs/{run}/curve", response_model=list[Record], **MEMBER)
    def curve(
        run_id: RunId, seen: Seen, first: Position, last: Position, stage: Position | None = None
    ) -> Response:
        """The records from one step to another, thinned to about 1,000. `stage` is one of a command's."""
        earlier_stage = None if stage == store.stages.current(run_id) else stage
        records = store.curves.between(run_id, first, last, CURVE_POINTS, earlier_stage)
        return json_answer(seen.curve(run_id, records))

    @router.get("/runs/{run}/diagnosis", **MEMBER)
    def diagnosis(run_id: RunId, seen: Seen) -> Diagnosis:
        return look_at(run_id, seen).diagnosis

    @router.get("/presets", **MEMBER)
    def presets(recipe: RecipeName = "classic") -> dict[str, int]:
        """Each size's parameters."""
        rest = {"recipe": recipe, "data": {"sources": [{"builtin": "python-stdlib"}]}, "train": {"steps": 1}}
        return {name: cost.parameters(parse_spec({"model": {"preset": name}} | rest)) for name in PRESETS}

    def limits_passed(size: JobSize, caller: Caller) -> list[str]:
        try:
            if caller.name:
                Quotas(home, store, caller.name).check_size(size)
        except OverLimit as error:
            return [str(error)]
        return []

    @router.post("/plan", **MEMBER)
    def plan(body: Draft, caller: Who) -> Cost:
        """What the spec would cost on this cluster. Nothing is queued."""
        spec = submissions.lineage.expected(submissions.admitted(parse_submitted_spec(body.spec), caller))
        data = estimate(spec)
        speeds = Timing(store).speeds
        size = job_size(
            with_its_time_settled(data.spec, submissions.machines()), submissions.machines(), speeds=speeds
        )
        ahead = outlook(data.spec, submissions.machines(), speeds)
        cut = cut_before_its_decay(data.spec, ahead.tokens_per_second)
        return Cost(
            parameters=size.parameters,
            steps=size.last_step,
            tokens=size.last_step and size.last_step * size.tokens_per_step,
            flops=size.last_step and size.last_step * size.flops_per_step,
            needs=str(size.demand),
            seconds=ahead.seconds if ahead.is_measured else None,
            sources=data.sources,
            warnings=data.warnings + ahead.troubles + limits_passed(size, caller) + ([cut] if cut else []),
        )

    @router.post("/preview", **MEMBER)
    def preview(
        body: Draft, caller: Who, count: Annotated[int, Query(ge=0, le=MAX_DOCUMENTS)] = 3
    ) -> Preview:
        """What a model would see of the spec's data: the first documents of each source, and warnings."""
        return preview_for(home, store, parse_submitted_spec(body.spec), count, caller)

    @router.post("/plan/outlook", **MEMBER)
    def plan_outlook(body: Draft) -> Outlook:
        """Its memory and time on this cluster, from a spec whose model is known. No file is read."""
        spec = parse_submitted_spec(body.spec)
        if not spec.model.is_known:
            raise BadInput("the shape of model.from is not known yet")
        return outlook(spec, submissions.machines(), Timing(store).speeds)

    @router.post("/plan/spec", **MEMBER)
    def plan_spec(body: Draft, caller: Who) -> dict[str, Any]:
        """The spec with what follows from the runs that it names."""
        spec = submissions.lineage.resolved(parse_submitted_spec(body.spec), caller)
        return without_preparation_key(submissions.lineage.expected(spec).to_json())

    return router
