"""/api/v1/sweeps. Its members are changed as runs are."""

from typing import Annotated, Any

from fastapi import APIRouter, Header
from pydantic import AfterValidator, Field, StrictFloat, StrictInt

from raytrain.control.experiments.command_sweeps import CommandMember, CommandSweep, CommandSweepActions
from raytrain.control.experiments.pipelines import PlannedPipeline
from raytrain.control.experiments.sweeps import PlannedMember, SweepActions
from raytrain.control.kinds.command import CommandSpec
from raytrain.control.runs.overview import summary_of
from raytrain.experiments.command_lines import MAX_COMMANDS
from raytrain.experiments.pipelines import MAX_STAGES
from raytrain.experiments.searching import MAX_MEMBERS
from raytrain.server.auth.access import MEMBER, Seen, Who
from raytrain.server.routes.commands import After, converted
from raytrain.server.schemas import Body, ClientProvenance, NewStage, Owned, Position, StartAt
from raytrain.spec.loading import as_unicode
from raytrain.spec.values import Name
from raytrain.store import Store
from raytrain.store.runs import RequestKey
from raytrain.types.commands import CodeRecord, Keeper
from raytrain.types.sweeps import Sweep, SweepCost, SweepSummary
from raytrain.types.users import Caller
from raytrain.utils.formatting import storable

Argument = Annotated[str, AfterValidator(storable)]
Value = Annotated[StrictInt, Field(gt=-(2**63), lt=2**63)] | StrictFloat | Argument


class NewMember(Body):
    overrides: Annotated[dict[str, Any], AfterValidator(as_unicode)]  # what tells it from the others
    spec: dict[str, Any]
    written: dict[str, Any] | None = None


class NewSweep(Owned):
    name: Name
    members: Annotated[list[NewMember], Field(min_length=1, max_length=MAX_MEMBERS)]
    # The earlier stages, which the members share.
    stages: Annotated[list[NewStage], Field(max_length=MAX_STAGES)] = Field(default_factory=list)
    halving: bool = False
    at: StartAt | None = None  # It does not start before this, in seconds since 1970.
    metric: Name | None = None
    origin: ClientProvenance = Field(default_factory=ClientProvenance)


class NewCommandMember(Body):
    overrides: Annotated[dict[Name, Value], Field(max_length=100)]
    spec: CommandSpec
    keeper: dict[str, Any] | None = None


class NewCommandSweep(Owned):
    name: Name
    command: Annotated[list[Argument], Field(min_length=1)]  # with `{name}` in it
    members: Annotated[list[NewCommandMember], Field(min_length=1, max_length=MAX_COMMANDS)]
    metric: Name | None = None
    after: After = Field(default_factory=list)
    at: StartAt | None = None  # It does not start before this, in seconds since 1970.
    code: dict[str, Any] | None = None

    def for_caller(self, caller: Caller) -> CommandSweep:
        members = [
            CommandMember(
                each.overrides, each.spec, None if each.keeper is None else converted(each.keeper, Keeper)
            )
            for each in self.members
        ]
        code = None if self.code is None else converted(self.code, CodeRecord)
        return CommandSweep(
            self.name, self.owner_for(caller), self.command, members, self.metric, self.after, code, self.at
        )


def sweep_routes(store: Store, sweeping: SweepActions, of_commands: CommandSweepActions) -> APIRouter:
    router = APIRouter(prefix="/sweeps", tags=["experiments"])

    def checked(body: NewSweep, caller: Who) -> tuple[list[PlannedMember], PlannedPipeline]:
        owner = body.owner_for(caller)
        earlier = sweeping.pipelines.plan([stage.given for stage in body.stages], owner, caller)
        members = [(each.overrides, each.spec, each.written or each.spec) for each in body.members]
        return sweeping.plan_members(members, body.halving, owner, caller, body.metric, earlier), earlier

    @router.post("/plan", **MEMBER)
    def plan_sweep(body: NewSweep, caller: Who) -> SweepCost:
        """Checks every member, and queues nothing."""
        members, _ = checked(body, caller)
        return sweeping.cost_of(members, body.halving)

    @router.post("", status_code=201, **MEMBER)
    def submit_sweep(
        body: NewSweep, caller: Who, idempotency_key: Annotated[str | None, Header(max_length=200)] = None
    ) -> Sweep:
        """All members are queued, or none."""
        owner = body.owner_for(caller)
        request = (
            RequestKey.of(f"{owner}/{idempotency_key}", body.model_dump(exclude={"origin", "at"}))
            if idempotency_key
            else None
        )
        sweep_id = store.sweeps.made_by(request)
        if not sweep_id:
            with sweeping.pipelines.lock_of(owner):
                members, earlier = checked(body, caller)
                origin = body.origin.origin
                sweep_id = sweeping.submit(
                    body.name,
                    members,
                    body.halving,
                    owner,
                    caller,
                    request,
                    body.metric,
                    origin,
                    earlier,
                    body.at,
                )
        return sweeping.describe(sweep_id)

    @router.post("/commands/plan", **MEMBER)
    def plan_command_sweep(body: NewCommandSweep, caller: Who) -> SweepCost:
        """Checks every member, and queues nothing."""
        return of_commands.cost_of(body.for_caller(caller), caller)

    @router.post("/commands", status_code=201, **MEMBER)
    def submit_command_sweep(
        body: NewCommandSweep,
        caller: Who,
        idempotency_key: Annotated[str | None, Header(max_length=200)] = None,
    ) -> Sweep:
        """All members are queued, or none. `Client.sweep_command` first starts their keepers."""
        sweep = body.for_caller(caller)
        request = None
        if idempotency_key:
            request = RequestKey.of(f"{sweep.owner}/{idempotency_key}", body.model_dump(exclude={"at"}))
        return sweeping.describe(of_commands.submit(sweep, caller, request))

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
