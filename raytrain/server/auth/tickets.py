"""A ticket, `pass` in the API, stands in for a token in a URL, where a browser's history could keep it."""

import secrets
import time

SECONDS = 300
MAX_TICKETS = 1000


class Tickets:
    """Each lets one request for one path through, for five minutes."""

    def __init__(self) -> None:
        self._issued: dict[str, tuple[str, str, float]] = {}

    def issue(self, path: str, token_id: str) -> str:
        for old in list(self._issued)[:-MAX_TICKETS]:
            self._issued.pop(old, None)
        code = secrets.token_urlsafe(24)
        self._issued[code] = path, token_id, time.monotonic() + SECONDS
        return code

    def redeem(self, code: str, path: str) -> str | None:
        """The id of the token that it stands for."""
        allowed, token_id, until = self._issued.pop(code, ("", "", 0.0))
        return token_id if path == allowed and time.monotonic() < until else None
