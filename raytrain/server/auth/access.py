"""Who may use a route. Each states one of these rules, which the OpenAPI document shows as `x-access`."""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import Depends, Request

from raytrain.control.accounts.privacy import Viewer
from raytrain.errors import Forbidden
from raytrain.store import Store
from raytrain.types.users import Caller


async def _caller(request: Request) -> Caller:
    caller: Caller = request.scope["caller"]  # the guard has turned nobody away, but from open paths
    return caller


Who = Annotated[Caller, Depends(_caller)]


async def _viewer(caller: Who, request: Request) -> Viewer:
    return Viewer(request.app.state.home, request.app.state.store, caller)


Seen = Annotated[Viewer, Depends(_viewer)]  # for a route that shows what may be somebody else's


def _run_id(run: str, caller: Who, request: Request) -> str:
    store: Store = request.app.state.store
    return store.runs.resolve(run, caller.name)


RunId = Annotated[str, Depends(_run_id)]


def _owns_the_run(run_id: RunId, caller: Who, request: Request) -> None:
    owner = request.app.state.store.views.get(run_id).owner
    if not caller.owns(owner):
        raise Forbidden(f"run {run_id} belongs to {owner}: only they and admins may do this")


async def _is_that_user(user: str, caller: Who) -> None:
    if not caller.owns(user):
        raise Forbidden("only admins may do this for another user")


async def _is_admin(caller: Who) -> None:
    if not caller.is_admin:
        raise Forbidden("only admins may do this")


def _rule(name: str, *checks: Callable[..., Any]) -> dict[str, Any]:
    return {"openapi_extra": {"x-access": name}, "dependencies": [Depends(check) for check in checks]}


ANYONE = _rule("anyone")
VIEWER = _rule("viewer")  # members, and anyone once the queue is public
MEMBER = _rule("member")
OWNER = _rule("owner", _owns_the_run)
SELF = _rule("self", _is_that_user)
ADMIN = _rule("admin", _is_admin)
