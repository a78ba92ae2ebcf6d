"""/api/v1/runs."""

from typing import Annotated, Any, Self

from fastapi import APIRouter, Header, Query, Response
from pydantic import Field, model_validator

from raytrain.control.runs.actions import RunActions
from raytrain.control.runs.overview import RECENT_RUNS
from raytrain.control.runs.removals import remove_run
from raytrain.control.runs.submissions import Submissions
from raytrain.home import Home
from raytrain.metrics import Record
from raytrain.server.auth.access import MEMBER, OWNER, VIEWER, RunId, Seen, Who
from raytrain.server.routes.commands import After, converted
from raytrain.server.schemas import Body, ClientProvenance, HubToken, Owned, Position, StartAt, json_answer
from raytrain.spec.values import MAX_NAME_LENGTH, Count
from raytrain.store import Store
from raytrain.store.columns import from_json
from raytrain.types.commands import Keeper
from raytrain.types.lifecycle import State
from raytrain.types.runs import LogLine, Priority, Run, RunDetail
from raytrain.types.status import Removal
from raytrain.types.users import NOBODY

MAX_LOG_LINES = 10_000


class Submission(Owned):
    spec: dict[str, Any]
    written: dict[str, Any] | None = None  # before the client filled it in. It is only kept
    hub_token: HubToken | None = None  # for the spec's `publish`
    after: After = Field(default_factory=list)  # runs or sweeps that must end well first
    at: StartAt | None = None  # It does not start before this, in seconds since 1970.
    origin: ClientProvenance = Field(default_factory=ClientProvenance)

    @model_validator(mode="after")
    def _be_public_only_as_written(self) -> Self:
        """A default that a client has filled in is not the user's request."""
        filled = self.spec.get("publish")
        written = (self.written or {}).get("publish")
        if isinstance(filled, dict) and isinstance(written, dict) and "private" not in written:
            filled["private"] = True
        return self


class Retry(Body):
    keeper: dict[str, Any] | None = None  # a command's new one


class Resumption(Body):
    workers: Count | None = None


class NewPriority(Body):
    priority: Priority


def run_routes(home: Home, store: Store, submissions: Submissions) -> APIRouter:
    actions = RunActions(home, store)
    router = APIRouter(prefix="/runs", tags=["runs"])
    views = store.views

    @router.post("", status_code=201, **MEMBER)
    def submit(
        body: Submission,
        caller: Who,
        seen: Seen,
        idempotency_key: Annotated[str | None, Header(max_length=200)] = None,
    ) -> RunDetail:
        """Requests with the same Idempotency-Key make one run."""
        return seen.detail(
            submissions.submit(
                body.spec,
                body.owner_for(caller),
                idempotency_key,
                caller,
                body.hub_token,
                body.written,
                body.after,
                body.origin.origin,
                body.at,
            )
        )

    @router.get("", response_model=list[Run], **VIEWER)
    def search(
        caller: Who,
        seen: Seen,
        state: Annotated[list[State] | None, Query()] = None,
        owner: str | None = None,
        name: Annotated[str | None, Query(max_length=2 * MAX_NAME_LENGTH)] = None,
        limit: Position | None = None,
    ) -> Response:
        """Newest first. `name` may hold `*` and `?`. A visitor gets only the runs that the queue shows."""
        recent = RECENT_RUNS if caller is NOBODY else None
        return json_answer(
            seen.runs(views.search(state or (), owner, name, limit, recent=recent, asker=caller))
        )

    @router.get("/{run}/metrics", response_model=list[Record], **MEMBER)
    def metrics(run_id: RunId, seen: Seen, after: Position = 0) -> Response:
        """Every logged step, or those of its last stage that are past `after`."""
        records = store.stages.as_json(run_id, after)
        if seen.source_aliases(run_id):
            return json_answer(seen.curve(run_id, from_json(records)))
        return Response(records, media_type="application/json")

    @router.get("/{run}/spec", **MEMBER)
    def submitted_spec(run_id: RunId, seen: Seen, written: bool = False) -> dict[str, Any]:
        """As it was submitted: with its defaults, and with each `auto` unresolved. Or as it was `written`."""
        return seen.submitted_spec(run_id, as_written=written)

    @router.get("/{run}/logs", **OWNER)
    def logs(run_id: RunId, after: Position = 0, last: Position | None = None) -> list[LogLine]:
        """Up to 10,000 lines past the line whose id is `after`; with `last`, only so many of the newest."""
        if last is not None:
            return store.history.last_lines(run_id, after, min(last, MAX_LOG_LINES))
        return store.history.lines(run_id, after, MAX_LOG_LINES)

    @router.post("/{run}/cancel", **OWNER)
    def cancel(run_id: RunId, unless_running: bool = False) -> Run:
        """`unless_running` spares a run that has started since its user saw it wait."""
        actions.cancel(run_id, unless_running=unless_running)
        return views.get(run_id)

    @router.post("/{run}/stop", **OWNER)
    def stop(run_id: RunId) -> Run:
        """A worker scores and saves it, and it ends as `stopped`. One that waits at step 0 is cancelled."""
        actions.stop(run_id)
        return views.get(run_id)

    @router.delete("/{run}", **OWNER)
    def remove(run: str, caller: Who, dry_run: bool = False) -> Removal:
        """With its model and its history, from the archive too. The run must be over.

        `run` is an id, six or more of its first characters, or a name that only one run has.
        """
        return remove_run(home, store, run, caller, dry_run=dry_run)

    @router.post("/{run}/pause", **OWNER)
    def pause(run_id: RunId) -> Run:
        """A running run stays running until its checkpoint is written."""
        actions.pause(run_id)
        return views.get(run_id)

    @router.post("/{run}/resume", **OWNER)
    def resume(run_id: RunId, caller: Who, body: Resumption | None = None) -> Run:
        actions.resume(run_id, caller, body.workers if body else None)
        return views.get(run_id)

    @router.post("/{run}/retry", **OWNER)
    def retry(run_id: RunId, caller: Who, body: Retry | None = None) -> Run:
        actions.retry(run_id, caller, converted(body.keeper, Keeper) if body and body.keeper else None)
        return views.get(run_id)

    @router.post("/{run}/restart", **OWNER)
    def restart(run_id: RunId, caller: Who) -> Run:
        """From its newest checkpoint, without writing another."""
        actions.restart(run_id, caller)
        return views.get(run_id)

    @router.post("/{run}/sample", **OWNER)
    def ask_for_a_sample(run_id: RunId) -> Run:
        """A running run adds one to its samples, after its next step."""
        actions.ask_for_a_sample(run_id)
        return views.get(run_id)

    @router.post("/{run}/priority", **OWNER)
    def set_priority(run_id: RunId, body: NewPriority, caller: Who) -> Run:
        actions.set_priority(run_id, body.priority, caller)
        return views.get(run_id)

    @router.get("/{run}", **MEMBER)
    def show(run_id: RunId, seen: Seen) -> RunDetail:
        """`run` is an id, the start of one, or a name."""
        return seen.detail(run_id)

    @router.get(":find", **MEMBER)
    def find(run_id: RunId, seen: Seen) -> RunDetail:
        """The same, for a name that cannot stand in a path."""
        return seen.detail(run_id)

    return router
