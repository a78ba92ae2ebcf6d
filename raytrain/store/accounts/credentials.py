"""Users' tokens and browsers' sessions. Each is 256 random bits, so a plain hash of it is safe to keep."""

import base64
import hashlib
import secrets
import time
from typing import NamedTuple

from raytrain.types.users import Role, Token
from raytrain.utils.sqlite import Database

SESSION_SECONDS = 30 * 86400
MAX_SESSIONS = 50  # for each token


class Holder(NamedTuple):
    token: str  # its id
    name: str
    role: Role


def hashed(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def token_from(seed: str) -> Token:
    """Its value begins with its id, so that a user can tell which row of their tokens it is."""
    digest = hashlib.sha512(seed.encode(errors="replace")).digest()
    token_id = digest[:4].hex()
    secret = base64.urlsafe_b64encode(digest[32:]).decode().rstrip("=")
    return Token(token_id, time.time(), f"rt_{token_id}_{secret}")


class Credentials:
    def __init__(self, db: Database) -> None:
        self._db = db

    def issue(self, user: str, token: Token | None = None) -> Token:
        token = token or token_from(secrets.token_hex(32))
        self._db.write(
            "INSERT INTO tokens VALUES (?, ?, ?, ?)",
            token.id,
            user,
            hashed(str(token.value)),
            token.created_at,
        )
        return token

    def tokens(self, user: str) -> list[Token]:
        sql = "SELECT id, created_at FROM tokens WHERE user = ? ORDER BY created_at"
        return [Token(*row) for row in self._db.rows(sql, user)]

    def revoke(self, user: str, token_id: str | None = None) -> int:
        """One, or all of theirs. The browsers that signed in with them are signed out."""
        return self._db.write("DELETE FROM tokens WHERE user = ? AND id = coalesce(?, id)", user, token_id)

    def holder_of(self, token: str) -> Holder | None:
        return self._holder("hash", hashed(token))

    def holder(self, token_id: str) -> Holder | None:
        return self._holder("id", token_id)

    def _holder(self, column: str, value: str) -> Holder | None:
        sql = f"SELECT id, name, role FROM tokens JOIN users ON name = user WHERE {column} = ?"
        return next(
            (Holder(row[0], row[1], Role(row[2])) for row in self._db.rows(sql, value) if row[2]), None
        )

    def open_session(self, secret: str, token_id: str) -> None:
        with self._db.transaction():
            self._db.write(
                "DELETE FROM sessions WHERE expires_at < ? OR hash IN "
                "(SELECT hash FROM sessions WHERE token = ? ORDER BY expires_at DESC LIMIT -1 OFFSET ?)",
                time.time(),
                token_id,
                MAX_SESSIONS - 1,
            )
            values = hashed(secret), token_id, time.time() + SESSION_SECONDS
            self._db.write("INSERT INTO sessions VALUES (?, ?, ?)", *values)

    def token_of_session(self, secret: str) -> str | None:
        sql = "SELECT token FROM sessions WHERE hash = ? AND expires_at > ?"
        token_id: str | None = self._db.value(sql, hashed(secret), time.time())
        return token_id

    def close_session(self, secret: str) -> None:
        self._db.write("DELETE FROM sessions WHERE hash = ?", hashed(secret))
