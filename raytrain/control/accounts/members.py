"""Adding and removing accounts: by an admin, with an invitation, or through an OpenID provider."""

import getpass
import os
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import count
from typing import Any

from raytrain.errors import BadInput, Forbidden, NotFound
from raytrain.store import Store
from raytrain.store.accounts.credentials import token_from
from raytrain.types.runs import Priority
from raytrain.types.users import Provider, Role, Token, User, UserPolicy

_INVALID_INVITATION = "this invitation has expired, or was used up or taken back: ask the admin for another"


def add(
    store: Store,
    name: str,
    role: Role,
    policy: UserPolicy | None = None,
    *,
    has_joined: bool = False,
    token: Token | None = None,
) -> Token:
    """Makes an account and its first token. A member's priority is limited to normal by default."""
    with store.transaction():
        account = store.users.account(name)
        if account.role:
            raise BadInput(f"{name} has an account already; `raytrain user token` makes another token")
        _refuse_lookalike(store, name)
        store.users.set_role(name, role)
        store.users.set_joined(name, has_joined)
        policy = policy or account.policy
        if role is Role.MEMBER and policy.max_priority is None:
            policy = replace(policy, max_priority=Priority.NORMAL)
        store.users.set_policy(name, policy)
        return store.credentials.issue(name, token)


def _refuse_lookalike(store: Store, name: str) -> None:
    known = _known_names(store)
    if name in known:
        return
    alike = sorted(other for other in known if _folded(other) == _folded(name))
    if alike:
        raise BadInput(f"{name} would be taken for {alike[0]}: use that spelling, or another name")


def remove(store: Store, name: str) -> User:
    """Removes an account, or a name that has only limits or runs. A name that was never used is forgotten."""
    with store.transaction():
        account = store.users.account(name)
        has_runs = name in store.users.owners()
        is_known = has_runs or name in store.users.accounts()
        if not account.role and (account.was_removed or not is_known):
            raise NotFound(f'there is no account "{name}"; `raytrain user ls` lists them')
        removed = User(name, account.role or Role.MEMBER, account.policy, store.credentials.tokens(name))
        store.credentials.revoke(name)
        store.identities.unlink(name)
        if account.role or has_runs or account.usage_at:
            store.users.set_role(name, None)
            store.users.set_policy(name, replace(account.policy, may_run_code=False))
        else:
            store.users.forget(name)
    return removed


def reserve(store: Store, name: str) -> None:
    """Reserves a name that the home's own token submits under, so that no new member gets those runs."""
    with store.transaction():
        account = store.users.account(name)
        if account.has_joined and account.role is Role.MEMBER:
            raise BadInput(
                f"a member has joined as {name}, and would own your runs: set RAYTRAIN_USER to another name"
            )
        if name not in store.users.reserved_names():
            store.users.reserve(name)


def require_open(store: Store, code: str) -> None:
    if not store.invitations.is_open(code):
        raise Forbidden(_INVALID_INVITATION)


def join(store: Store, code: str, name: str, secret: str | None = None) -> tuple[str, Token]:
    """Returns the account's name and its token.

    The token follows from the newcomer's `secret`, so one whose answer was lost can ask again for the same.
    """
    token = token_from(f"{code}:{secret}") if secret else None
    with store.transaction():
        holder = store.credentials.holder_of(str(token.value)) if token else None
        if token and holder:
            return holder.name, token
        policy = store.invitations.use(code)
        if not policy:
            raise Forbidden(_INVALID_INVITATION)
        if _folded(name) in _taken_names(store):
            raise BadInput(f"the name {name} is taken")
        return name, add(store, name, Role.MEMBER, policy, has_joined=True, token=token)


def sign_in(store: Store, provider: Provider, claims: Mapping[str, Any], invitation: str) -> str:
    """Returns the id of the session's token. Only the `sub` claim identifies a user; a name is a hint."""
    with store.transaction():
        link = store.identities.link_of(provider.issuer, claims["sub"])
        if link and link.user:
            name = link.user
            if link.token and store.credentials.holder(link.token):
                token_id = link.token
            else:
                token_id = store.credentials.issue(name).id
        else:
            policy = _admit_newcomer(store, provider, claims, invitation, was_removed=bool(link))
            name = _free_name(store, claims)
            token_id = add(store, name, Role.MEMBER, policy, has_joined=True).id
        store.identities.link(provider.issuer, claims["sub"], name, token_id)
    return token_id


def _admit_newcomer(
    store: Store, provider: Provider, claims: Mapping[str, Any], invitation: str, *, was_removed: bool
) -> UserPolicy | None:
    """Returns the policy of the new account, or raises if they may not join."""
    if invitation:
        policy = store.invitations.use(invitation)
        if not policy:
            raise Forbidden(_INVALID_INVITATION)
        return policy
    if was_removed:
        raise Forbidden("your account was removed: ask the admin for an invitation")
    if not any(_admits(rule, claims) for rule in provider.admitted):
        raise Forbidden("you have no account here, and may not join: ask the admin for an invitation")
    return provider.policy


def _admits(rule: str, claims: Mapping[str, Any]) -> bool:
    kind, _, wanted = rule.lower().partition(":")
    if kind == "email":
        # Amazon Cognito gives this flag as text.
        is_verified = claims.get("email_verified") is True or claims.get("email_verified") == "true"
        return is_verified and fnmatchcase(str(claims.get("email")).lower(), wanted)
    if kind == "org":  # The claim has the form that Hugging Face gives it.
        orgs = [each for each in claims.get("orgs") or () if isinstance(each, dict)]
        return any(str(each.get("preferred_username", "")).lower() == wanted for each in orgs)
    return kind == "anyone"


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _known_names(store: Store) -> set[str]:
    """Includes removed members and owners without an account: whoever took such a name would own its runs."""
    users = store.users
    return {"anonymous", *users.accounts(), *users.owners(), *users.reserved_names(), *_own_names()}


def _own_names() -> set[str]:
    """Returns the names that the service's own system account submits under."""
    names = {os.environ.get("RAYTRAIN_USER", "")}
    with suppress(KeyError, OSError):  # In a container, the account may have no name.
        names.add(getpass.getuser())
    return names - {""}


def _taken_names(store: Store) -> set[str]:
    return set(map(_folded, {"root", *_known_names(store)}))


def _free_name(store: Store, claims: Mapping[str, Any]) -> str:
    suggested = str(claims.get("preferred_username") or claims.get("name") or "").partition("@")[0]
    stem = re.sub(r"[^\w.+-]+", "-", suggested).strip(".+-")[:50] or "member"
    taken = _taken_names(store)
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return next(name for name in names if _folded(name) not in taken)
