"""Commands and leases, and their keepers."""

import asyncio
import time
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from fastapi import APIRouter, Header, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse
from pydantic import Field

from raytrain.archive.fetching import Fetcher
from raytrain.control.kinds.command import CommandSpec
from raytrain.control.runs.command_output import collected_output, outputs_of, tar_of
from raytrain.control.runs.keepers import CommandActions
from raytrain.errors import BadInput, Damage
from raytrain.home import Home
from raytrain.server.auth.access import MEMBER, OWNER, RunId, Who
from raytrain.server.schemas import Body, Owned, Position, StartAt, json_answer
from raytrain.spec.values import Duration, Name
from raytrain.store import Store
from raytrain.types.commands import CodeRecord, Keeper, KeeperOrders, StatusReport, Turns, WaitingKeepers
from raytrain.types.runs import Run, RunDetail

HOLD_SECONDS = 10.0
TURNS_HOLD_SECONDS = 1.0  # The one that asks may have more keepers to ask for by then.
T = TypeVar("T")
After = Annotated[list[Name], Field(max_length=1000)]


class NewCommand(Owned):
    spec: CommandSpec
    kind: Literal["command", "lease"] = "command"
    keeper: dict[str, Any] | None = None
    after: After = Field(default_factory=list)
    at: StartAt | None = None  # It does not start before this, in seconds since 1970.
    code: dict[str, Any] | None = None  # what the client recorded of the folder that it sent


class Extension(Body):
    time: Duration


def converted(values: object, kind: type[T]) -> T:
    try:
        msgspec.json.encode(values)  # it refuses text that cannot be stored
        return msgspec.convert(values, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadInput(f"that is not what a keeper sends: {str(error)[:200]!a}") from None


def command_routes(home: Home, store: Store, keepers: CommandActions) -> APIRouter:
    router = APIRouter(tags=["commands"])

    @router.post("/commands", status_code=201, **MEMBER)
    def submit_command(
        body: NewCommand, caller: Who, idempotency_key: Annotated[str | None, Header(max_length=200)] = None
    ) -> RunDetail:
        """Its keeper starts it. `Client.run` starts that, and then calls this."""
        keeper = None if body.keeper is None else converted(body.keeper, Keeper)
        code = None if body.code is None else converted(body.code, CodeRecord)
        owner = body.owner_for(caller)
        return store.views.detail(
            keepers.submit(
                body.kind, body.spec, keeper, body.after, owner, caller, idempotency_key, code, body.at
            )
        )

    @router.post("/runs/{run}/extend", **OWNER)
    def extend(run_id: RunId, body: Extension, caller: Who) -> Run:
        """Adds to the time of a command or a lease."""
        keepers.extend(run_id, body.time, caller)
        return store.views.get(run_id)

    @router.post("/runs/{run}/keeper", response_model=dict[str, Any], **OWNER)
    async def hear_keeper(run_id: RunId, body: dict[str, Any]) -> Response:
        """A keeper's news, for its orders. One that waits is answered when its turn comes, or after 10 s."""
        news = converted(body, StatusReport)
        began = time.monotonic()
        orders = await run_in_threadpool(keepers.handle_report, run_id, news)
        revision = None
        while (
            not news.attempt
            and orders == KeeperOrders()
            and (held := time.monotonic() - began) < HOLD_SECONDS
        ):
            await asyncio.sleep(min(0.5, 0.005 + held / 10))
            newest = store.revision()
            if newest != revision:
                revision = newest
                orders = await run_in_threadpool(keepers.orders, run_id, news.keeper)
        return json_answer(orders)

    @router.post("/keepers/turns", response_model=dict[str, Any], **MEMBER)
    async def turns(body: dict[str, Any], caller: Who) -> Response:
        """Which of these waiting keepers need not wait any longer. If none, it is answered after 1 s."""
        waiting = converted(body, WaitingKeepers)
        deadline = time.monotonic() + TURNS_HOLD_SECONDS
        found = Turns()
        seen_revision = None
        while found == Turns() and time.monotonic() < deadline:
            revision = store.revision()
            if revision == seen_revision:
                await asyncio.sleep(0.02)
            else:
                seen_revision = revision
                found = await run_in_threadpool(keepers.poll_waiting, waiting, caller)
        return json_answer(found)

    @router.get("/runs/{run}/output", response_model=list[dict[str, Any]], **OWNER)
    def outputs(run_id: RunId) -> Response:
        """For each attempt of a command that was sent to a node: how much it wrote, and where that is."""
        return json_answer(outputs_of(home, store, run_id))

    @router.get("/runs/{run}/output/tar", response_class=FileResponse, **OWNER)
    def output_as_tar(run_id: RunId, attempt: Position | None = None) -> Response:
        """The files that it made or changed, by default in the newest attempt that has any."""
        path = tar_of(home, collected_output(store, run_id, attempt))
        Fetcher(home, store).under(run_id, home.outputs(run_id))
        if not path.exists():
            raise Damage(f"the output of run {run_id} is neither at {path} nor in the archive")
        return FileResponse(path, media_type="application/x-tar", filename=f"{run_id}-{path.name}")

    @router.post("/runs/{run}/output/fetched", response_model=dict[str, Any], **OWNER)
    def note_fetched(run_id: RunId, attempt: Position | None = None) -> Response:
        """The caller has all of those files, so removing the run no longer asks about them."""
        with store.transaction():
            store.command_outputs.note_fetched(collected_output(store, run_id, attempt))
            store.archiving.note_change(run_id)
        return json_answer(collected_output(store, run_id, attempt))

    return router
