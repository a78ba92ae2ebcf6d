"""New runs from a draft: a spec's text or an earlier run, and the changes to it."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Header
from pydantic import AfterValidator, Field, model_validator

from raytrain.control.accounts.privacy import Viewer
from raytrain.control.experiments import drafts
from raytrain.control.experiments.sweeps import SweepActions
from raytrain.control.runs.submissions import Submissions
from raytrain.experiments.searching import MAX_MEMBERS
from raytrain.home import Home
from raytrain.server.auth.access import MEMBER, Seen, Who
from raytrain.server.schemas import Body, ClientProvenance, HubToken, Owned, Position
from raytrain.spec.loading import MAX_SPEC_BYTES
from raytrain.spec.values import Text
from raytrain.store import Store
from raytrain.store.runs import RequestKey
from raytrain.types.sweeps import DraftPlan, PlacedPath, StartAs, Submitted
from raytrain.utils.formatting import storable

MAX_CHANGES = 200
MAX_PATHS = 10_000
LongText = Annotated[str, Field(max_length=MAX_SPEC_BYTES), AfterValidator(storable)]


class Varied(Body):
    vary: Annotated[list[Text], Field(max_length=100)] = Field(default_factory=list)
    seeds: Annotated[int, Field(ge=1, le=MAX_MEMBERS)] = 1


class SpecText(Varied):
    text: LongText


class PathOnTheService(Body):
    given: Text  # as the spec has it
    path: Text
    key: Text | None = None  # Without one, it holds for every key that has the given path.


class RunDraft(Varied):
    text: LongText | None = None
    run: Text | None = None
    start_as: StartAs = "rerun"
    at: Position | Literal["best"] | None = None  # A fork takes the newest checkpoint by default.
    changes: Annotated[list[LongText], Field(max_length=MAX_CHANGES)] = Field(default_factory=list)
    paths: Annotated[list[PathOnTheService], Field(max_length=MAX_PATHS)] = Field(default_factory=list)

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.text is None) == (self.run is None):
            raise ValueError("a draft has either a spec's `text` or a `run` to start from")
        if self.run is None and self.model_fields_set & {"start_as", "at"}:
            raise ValueError("`start_as` and `at` are for a draft that starts from a `run`")
        return self


class DraftSubmission(RunDraft, Owned):
    allow_changed_data: bool = False
    hub_token: HubToken | None = None  # for the spec's `publish`
    origin: ClientProvenance = Field(default_factory=ClientProvenance)


def draft_routes(home: Home, store: Store, submissions: Submissions, sweeping: SweepActions) -> APIRouter:
    router = APIRouter(tags=["runs"])

    def template_for(body: RunDraft, seen: Viewer) -> drafts.Template:
        if body.run is None:
            return drafts.template_in(body.text or "")
        run_id = store.runs.resolve(body.run, seen.caller.name)
        return drafts.template_of(home, store, seen, run_id, body.start_as, body.at)

    def planned(template: drafts.Template, body: RunDraft) -> DraftPlan:
        paths = [PlacedPath(**each.model_dump()) for each in body.paths]
        return drafts.plan_draft(template, body.changes, body.vary, body.seeds, paths)

    @router.post("/specs", **MEMBER)
    def read_spec(body: SpecText) -> list[dict[str, Any]]:
        """YAML as the `members` of a sweep: one, unless something is varied. Nothing is queued."""
        plan = drafts.plan_draft(drafts.template_in(body.text), vary=body.vary, seeds=body.seeds)
        return [vars(run) for run in plan.runs]

    @router.post("/plan/draft", **MEMBER)
    def plan_draft(body: RunDraft, seen: Seen) -> DraftPlan:
        """The specs that the draft stands for, and the files that it needs. Nothing is queued."""
        return planned(template_for(body, seen), body)

    @router.post("/drafts", status_code=201, **MEMBER)
    def submit_draft(
        body: DraftSubmission,
        caller: Who,
        seen: Seen,
        idempotency_key: Annotated[str | None, Header(max_length=200)] = None,
    ) -> Submitted:
        """Queues one run, or a sweep if anything is varied. A copy or a rerun is refused changed data."""
        owner = body.owner_for(caller)
        template = template_for(body, seen)
        runs = planned(template, body).runs
        if body.run and body.start_as != "fork" and not body.allow_changed_data:
            drafts.require_same_data(home, store, store.runs.resolve(body.run, caller.name), caller)
        for run in runs:
            drafts.require_files(run)
        origin = replace(body.origin.origin, overrides=[each[:4096] for each in body.changes], rerun_of=None)

        if len(runs) == 1:
            origin = replace(origin, rerun_of=template.rerun_of)
            run_id = submissions.submit(
                runs[0].spec, owner, idempotency_key, caller, body.hub_token, runs[0].written, origin=origin
            )
            return Submitted(run=seen.detail(run_id))

        request = None
        if idempotency_key:
            request = RequestKey.of(f"{owner}/{idempotency_key}", body.model_dump(exclude={"origin"}))
        sweep_id = store.sweeps.made_by(request)
        if not sweep_id:
            given = [(run.overrides, run.spec, run.written) for run in runs]
            members = sweeping.plan_members(given, False, owner, caller)
            name = runs[0].written["name"]
            sweep_id = sweeping.submit(name, members, False, owner, caller, request, origin=origin)
        return Submitted(sweep=sweeping.describe(sweep_id))

    return router
