"""/api/v1/sweeps. Its members are changed as runs are."""

from typing import Annotated, Any

from fastapi import APIRouter, Header
from pydantic import AfterValidator, Field

from raytrain.control.experiments.sweeps import PlannedMember, SweepActions
from raytrain.control.runs.overview import summary_of
from raytrain.experiments.searching import MAX_MEMBERS
from raytrain.server.auth.access import MEMBER, Seen, Who
from raytrain.server.schemas import Body, ClientProvenance, Owned, Position
from raytrain.spec.loading import as_unicode
from raytrain.spec.values import Name
from raytrain.store import Store
from raytrain.store.runs import RequestKey
from raytrain.types.sweeps import Sweep, SweepCost, SweepSummary


class NewMember(Body):
    overrides: Annotated[dict[str, Any], AfterValidator(as_unicode)]  # what tells it from the others
    spec: dict[str, Any]
    written: dict[str, Any] | None = None


class NewSweep(Owned):
    name: Name
    members: Annotated[list[NewMember], Field(min_length=1, max_length=MAX_MEMBERS)]
    halving: bool = False
    metric: Name | None = None
    origin: ClientProvenance = Field(default_factory=ClientProvenance)


def sweep_routes(store: Store, sweeping: SweepActions) -> APIRouter:
    router = APIRouter(prefix="/sweeps", tags=["experiments"])

    def checked(body: NewSweep, caller: Who) -> list[PlannedMember]:
        members = [(each.overrides, each.spec, each.written or each.spec) for each in body.members]
        return sweeping.plan_members(members, body.halving, body.owner_for(caller), caller, body.metric)

    @router.post("/plan", **MEMBER)
    def plan_sweep(body: NewSweep, caller: Who) -> SweepCost:
        """Checks every member, and queues nothing."""
        return sweeping.cost_of(checked(body, caller), body.halving)

    @router.post("", status_code=201, **MEMBER)
    def submit_sweep(
        body: NewSweep, caller: Who, idempotency_key: Annotated[str | None, Header(max_length=200)] = None
    ) -> Sweep:
        """All members are queued, or none."""
        owner = body.owner_for(caller)
        request = (
            RequestKey.of(f"{owner}/{idempotency_key}", body.model_dump(exclude={"origin"}))
            if idempotency_key
            else None
        )
        sweep_id = store.sweeps.made_by(request) or sweeping.submit(
            body.name,
            checked(body, caller),
            body.halving,
            owner,
            caller,
            request,
            body.metric,
            body.origin.origin,
        )
        return sweeping.describe(sweep_id)

    @router.get("", **MEMBER)
    def sweeps(limit: Position = 100) -> list[SweepSummary]:
        """Newest first."""
        with store.snapshot():
            return [summary_of(store, row) for row in store.sweeps.newest(limit)]

    @router.get("/{sweep}", **MEMBER)
    @router.get(":find", **MEMBER)
    def show_sweep(sweep: str, caller: Who, seen: Seen) -> Sweep:
        """`sweep` is an id, the start of one, or a name that no run has."""
        return seen.sweep(sweeping.describe(store.sweeps.resolve(sweep, caller.name)))

    return router
