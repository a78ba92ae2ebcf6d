"""Accounts, their tokens and their limits."""

from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from raytrain.control.accounts import members
from raytrain.control.accounts.quotas import Quotas
from raytrain.control.accounts.usage import usage_of_all
from raytrain.errors import BadInput, NotFound
from raytrain.home import Home
from raytrain.server.auth.access import ADMIN, MEMBER, SELF
from raytrain.server.schemas import Body, UserName
from raytrain.spec.values import Duration, Whole, expect
from raytrain.store import Store
from raytrain.types.runs import Priority
from raytrain.types.users import Role, Token, Usage, User, UserPolicy

MAX_TOKENS = 100  # of one user
AccountName = Annotated[
    str,
    Field(pattern=r"^\w[\w.@+-]{0,63}$"),
    expect("a name of up to 64 letters, digits and . _ - + @"),
]


class NewUser(Body):
    name: AccountName
    role: Role = Role.MEMBER


class OwnName(Body):
    name: UserName


class Limits(Body):
    weight: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0
    max_gpus: Annotated[float, Field(ge=0)] | None = None
    max_running: Whole | None = None
    max_queued: Whole | None = None
    max_priority: Priority | None = None
    max_parameters: Whole | None = None
    max_tokens: Whole | None = None
    max_storage_bytes: Whole | None = None
    max_time_seconds: Duration | None = None


class UserChange(Limits):
    """A field that is left out stays as it is. A limit of null lifts it."""

    role: Role = Role.MEMBER
    may_run_code: bool = False


def user_routes(home: Home, store: Store) -> APIRouter:
    router = APIRouter(tags=["users"])
    users = store.users
    credentials = store.credentials

    def user_named(name: str) -> User:
        account = users.account(name)
        if account.role is None:
            raise NotFound(f'there is no account "{name}"; `raytrain user ls` lists them')
        return User(name, account.role, account.policy, credentials.tokens(name))

    @router.get("/usage", **MEMBER)
    def usage() -> list[Usage]:
        return usage_of_all(store)

    @router.get("/usage/storage", **MEMBER)
    def storage(user: UserName) -> int:
        """The bytes that count towards their limit. It is slow, since it measures their runs' folders."""
        return Quotas(home, store, user).measure_storage()

    @router.get("/users", name="accounts", **ADMIN)
    def all_accounts() -> list[User]:
        return [user_named(name) for name, account in users.accounts().items() if account.role]

    @router.post("/users", status_code=201, **ADMIN)
    def add(body: NewUser) -> User:
        """With a first token. A member's priority starts out limited to normal."""
        token = members.add(store, body.name, body.role)
        return replace(user_named(body.name), tokens=[token])

    @router.put("/users:own", **ADMIN)
    def reserve_name(body: OwnName) -> str:
        """Keeps a name for the runs of the home's own token. One that a member has joined with is refused."""
        members.reserve(store, body.name)
        return body.name

    @router.patch("/users/{user:path}", **ADMIN)
    def change(user: UserName, body: UserChange) -> UserPolicy:
        """An owner without an account has a weight and limits too, and any name."""
        with store.transaction():
            if "role" in body.model_fields_set:
                users.set_role(user_named(user).name, body.role)
            changes = body.model_dump(exclude_unset=True, exclude={"role"})
            policy = replace(users.account(user).policy, **changes)
            users.set_policy(user, policy)
        return policy

    @router.get("/users/{user}", **SELF)
    def show(user: str) -> User:
        return user_named(user)

    @router.post("/users/{user}/tokens", status_code=201, **SELF)
    def issue_token(user: str) -> Token:
        with store.transaction():
            if len(user_named(user).tokens) >= MAX_TOKENS:
                raise BadInput(f"a user has {MAX_TOKENS} tokens at most: revoke some")
            return credentials.issue(user)

    @router.delete("/users/{user}/tokens/{token}", **SELF)
    def revoke_token(user: str, token: str) -> User:
        """`token` is its id, or `all`."""
        if (
            not credentials.revoke(user_named(user).name, None if token == "all" else token)
            and token != "all"
        ):
            raise NotFound(f'{user} has no token with the id "{token[:8]}"')
        return user_named(user)

    @router.delete("/users/{user:path}", **ADMIN)
    def remove(user: UserName) -> User:
        """Their tokens end. Their runs stay. It also takes a name without an account."""
        return members.remove(store, user)

    return router
