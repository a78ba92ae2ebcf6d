"""Passes stand in for the token in a URL, where a browser's history and other programs could read it."""

import secrets
import time

SECONDS = 300
MAX_PASSES = 1000


class Passes:
    """Each lets one GET of one path through, for five minutes."""

    def __init__(self) -> None:
        self._issued: dict[str, tuple[str, float]] = {}

    def issue(self, path: str) -> str:
        for old in list(self._issued)[:-MAX_PASSES]:
            self._issued.pop(old, None)
        code = secrets.token_urlsafe(24)
        self._issued[code] = path, time.monotonic() + SECONDS
        return code

    def redeem(self, code: str, path: str) -> bool:
        allowed, until = self._issued.pop(code, ("", 0.0))
        return path == allowed and time.monotonic() < until
