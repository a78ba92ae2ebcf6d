"""/api/v1/pipelines."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from raytrain.control.experiments.pipelines import PipelineActions
from raytrain.experiments.pipelines import MAX_STAGES
from raytrain.server.auth.access import MEMBER, Seen, Who
from raytrain.server.routes.commands import After
from raytrain.server.schemas import ClientProvenance, HubToken, NewStage, Owned, StartAt
from raytrain.types.sweeps import StageRun


class NewPipeline(Owned):
    stages: Annotated[list[NewStage], Field(min_length=1, max_length=MAX_STAGES)]
    hub_token: HubToken | None = None  # for a stage's `publish`
    after: After = Field(default_factory=list)
    at: StartAt | None = None  # No stage starts before this, in seconds since 1970.
    origin: ClientProvenance = Field(default_factory=ClientProvenance)


def pipeline_routes(pipelines: PipelineActions) -> APIRouter:
    router = APIRouter(prefix="/pipelines", tags=["experiments"])

    @router.post("", status_code=201, **MEMBER)
    def submit_pipeline(body: NewPipeline, caller: Who, seen: Seen) -> list[StageRun]:
        """All stages are queued, or none. One names another as `run:NAME`. An unchanged one is reused."""
        given = [stage.given for stage in body.stages]
        owner = body.owner_for(caller)
        stages = pipelines.submit(
            given, owner, caller, body.hub_token, body.after, body.origin.origin, body.at
        )
        return [StageRun(seen.detail(stage.run_id), is_reused=stage.size is None) for stage in stages]

    return router
