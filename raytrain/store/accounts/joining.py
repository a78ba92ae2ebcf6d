"""How members come by an account themselves: with an invitation, or as somebody whom a provider knows."""

import secrets
import time
from typing import NamedTuple

from raytrain.store.accounts.credentials import hashed
from raytrain.store.archiving import ACCOUNTS, Archiving
from raytrain.store.columns import from_json, to_json
from raytrain.types.users import Invitation, UserPolicy
from raytrain.utils.sqlite import Database

_IS_OPEN = "uses_left > 0 AND expires_at > ?"


class _OfAccounts:
    def __init__(self, db: Database, archiving: Archiving) -> None:
        self._db = db
        self._archiving = archiving

    def _change(self, sql: str, *values: object) -> int:
        with self._db.transaction():
            changed = self._db.write(sql, *values)
            if changed:
                self._archiving.note_change(ACCOUNTS)
        return changed


class Invitations(_OfAccounts):
    def issue(self, uses: int, seconds: float, policy: UserPolicy) -> Invitation:
        made = Invitation(
            secrets.token_hex(4), uses, time.time() + seconds, policy, secrets.token_urlsafe(24)
        )
        values = made.id, hashed(str(made.code)), uses, made.expires_at, to_json(policy)
        self._change("INSERT INTO invitations VALUES (?, ?, ?, ?, ?)", *values)
        return made

    def open(self) -> list[Invitation]:
        sql = f"SELECT id, uses_left, expires_at, policy FROM invitations WHERE {_IS_OPEN} ORDER BY rowid"
        return [
            Invitation(name, uses, until, from_json(policy, type=UserPolicy))
            for name, uses, until, policy in self._db.rows(sql, time.time())
        ]

    def revoke(self, invitation_id: str) -> None:
        self._change("DELETE FROM invitations WHERE id = ?", invitation_id)

    def is_open(self, code: str) -> bool:
        sql = f"SELECT 1 FROM invitations WHERE hash = ? AND {_IS_OPEN}"
        return bool(self._db.value(sql, hashed(code), time.time()))

    def use(self, code: str) -> UserPolicy | None:
        """Call it in the transaction that makes the account."""
        sql = f"UPDATE invitations SET uses_left = uses_left - 1 WHERE hash = ? AND {_IS_OPEN}"
        if not self._change(sql, hashed(code), time.time()):
            return None
        policy = self._db.value("SELECT policy FROM invitations WHERE hash = ?", hashed(code))
        return from_json(policy, type=UserPolicy)


class IdentityLink(NamedTuple):
    user: str | None  # None once that account was removed
    token: str | None


class Identities(_OfAccounts):
    def link_of(self, issuer: str, subject: str) -> IdentityLink | None:
        sql = "SELECT user, token FROM identities WHERE issuer = ? AND subject = ?"
        return next((IdentityLink(*row) for row in self._db.rows(sql, issuer, subject)), None)

    def link(self, issuer: str, subject: str, user: str, token_id: str) -> None:
        self._change("INSERT OR REPLACE INTO identities VALUES (?, ?, ?, ?)", issuer, subject, user, token_id)

    def unlink(self, user: str) -> None:
        """The row stays, so that they neither join again nor reach a new account of that name."""
        self._change("UPDATE identities SET user = NULL, token = NULL WHERE user = ?", user)
