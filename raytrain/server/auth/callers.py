"""Who sent a request."""

import secrets

from starlette.requests import HTTPConnection

from raytrain.home import Home
from raytrain.store import Store
from raytrain.store.accounts.credentials import Holder, hashed
from raytrain.types.users import NOBODY, Caller, Role

KEY_HEADER = "Raytrain-Key"


class Callers:
    """A session is a cookie together with a key that the page holds.

    A browser sends the cookie to every port of the host, and with some requests of other sites. Neither
    has the key, and no script on the page has the cookie.
    """

    def __init__(self, home: Home, store: Store) -> None:
        self._own_token = home.token
        self._credentials = store.credentials
        self._service = Caller(None, Role.ADMIN, f"home-{hashed(home.token)[:16]}")
        self.cookie = f"raytrain-{home.id}"

    def of_request(self, request: HTTPConnection) -> Caller:
        authorization = request.headers.get("authorization")
        if authorization:
            scheme, _, token = authorization.partition(" ")
            return self.of_token(token) if scheme.lower() == "bearer" else NOBODY
        return self.of_token_id(self._credentials.token_of_session(self.session_of(request)))

    def session_of(self, request: HTTPConnection) -> str:
        return f"{request.cookies.get(self.cookie)}:{request.headers.get(KEY_HEADER)}"

    def of_token(self, token: str) -> Caller:
        if secrets.compare_digest(token.encode(errors="replace"), self._own_token.encode()):
            return self._service
        return _caller(self._credentials.holder_of(token))

    def of_token_id(self, token_id: str | None) -> Caller:
        if token_id == self._service.token:
            return self._service
        return _caller(self._credentials.holder(token_id) if token_id else None)


def _caller(holder: Holder | None) -> Caller:
    return Caller(holder.name, holder.role, holder.token) if holder else NOBODY
