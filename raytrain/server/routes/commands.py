"""Commands and leases, and their keepers."""

import asyncio
import time
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from fastapi import APIRouter, Header, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from raytrain.control.keepers import Keepers
from raytrain.control.kinds.command import CommandSpec
from raytrain.errors import BadInput
from raytrain.server.auth.access import MEMBER, OWNER, RunId, Who
from raytrain.server.schemas import Body, Owned, json_answer
from raytrain.spec.values import Duration, Name
from raytrain.store import Store
from raytrain.types.commands import Keeper, News, Orders
from raytrain.types.runs import Run, RunDetail

HOLD_SECONDS = 10.0
T = TypeVar("T")
After = Annotated[list[Name], Field(max_length=1000)]


class NewCommand(Owned):
    spec: CommandSpec
    kind: Literal["command", "lease"] = "command"
    keeper: dict[str, Any] | None = None
    after: After = Field(default_factory=list)


class Extension(Body):
    time: Duration


def converted(values: object, kind: type[T]) -> T:
    try:
        msgspec.json.encode(values)  # it refuses text that cannot be stored
        return msgspec.convert(values, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadInput(f"that is not what a keeper sends: {str(error)[:200]!a}") from None


def command_routes(store: Store, keepers: Keepers) -> APIRouter:
    router = APIRouter(tags=["commands"])

    @router.post("/commands", status_code=201, **MEMBER)
    def submit_command(
        body: NewCommand, caller: Who, idempotency_key: Annotated[str | None, Header(max_length=200)] = None
    ) -> RunDetail:
        """Its keeper starts it. `Client.run` starts that, and then calls this."""
        keeper = None if body.keeper is None else converted(body.keeper, Keeper)
        owner = body.owner_for(caller)
        return store.views.detail(
            keepers.submit(body.kind, body.spec, keeper, body.after, owner, caller, idempotency_key)
        )

    @router.post("/runs/{run}/extend", **OWNER)
    def extend(run_id: RunId, body: Extension, caller: Who) -> Run:
        """Adds to the time of a command or a lease."""
        keepers.extend(run_id, body.time, caller)
        return store.views.get(run_id)

    @router.post("/runs/{run}/keeper", response_model=dict[str, Any], **OWNER)
    async def hear_keeper(run_id: RunId, body: dict[str, Any]) -> Response:
        """A keeper's news, for its orders. One that waits is answered when its turn comes, or after 10 s."""
        news, began = converted(body, News), time.monotonic()
        orders, revision = await run_in_threadpool(keepers.hear, run_id, news), None
        while not news.attempt and orders == Orders() and (held := time.monotonic() - began) < HOLD_SECONDS:
            await asyncio.sleep(min(0.5, 0.005 + held / 10))
            if revision != (revision := store.revision()):
                orders = await run_in_threadpool(keepers.orders, run_id, news.keeper)
        return json_answer(orders)

    return router
