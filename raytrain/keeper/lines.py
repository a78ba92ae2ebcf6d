"""How a keeper reaches the service. `ask` gives None while that is away."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import msgspec

from raytrain.client.destination import saved_token
from raytrain.client.transport import Connection
from raytrain.errors import Forbidden, NotFound, NotSignedIn, RaytrainError
from raytrain.handover import Handover
from raytrain.home import Home
from raytrain.types.commands import News, Orders
from raytrain.utils.files import write_atomically

DISMISSED = Orders(must_end=True, is_over=True)
ANSWER_SECONDS = 2.0


class Line(Protocol):
    def ask(self, news: News) -> Orders | None: ...


class HttpLine:
    def __init__(self, handover: Handover) -> None:
        self._path, self._url, self._token = f"/runs/{handover.run}/keeper", handover.url, handover.token
        self._home = Home(Path(handover.home)) if handover.home else None
        self._allow_http = handover.allow_http
        self._connection: Connection | None = None

    def ask(self, news: News) -> Orders | None:
        try:
            if self._home and not self._home.token_file.exists():
                return DISMISSED
            self._connection = self._connection or self._connect()
            return self._connection.call(Orders, "POST", self._path, news) if self._connection else None
        except NotSignedIn:
            self._connection = None
            return None if self._home or self._takes_a_newer_token() else DISMISSED
        except (NotFound, Forbidden):
            return DISMISSED
        except (RaytrainError, OSError):  # a full disk too
            self._connection = None
            return None

    def _connect(self) -> Connection | None:
        """An account's own service is on this machine, and may come back on another port."""
        if not self._home:
            return Connection(self._url, self._token, allow_http=self._allow_http)
        service = self._home.running_service()
        return Connection(service.url, self._home.token, allow_http=True) if service else None

    def _takes_a_newer_token(self) -> bool:
        old, self._token = self._token, saved_token(Home.default(), self._url) or self._token
        return self._token != old


class MailboxLine:
    """On a node, which may have no way to the API. The scheduler fetches the news and leaves the orders."""

    def __init__(self, folder: str) -> None:
        self._folder, self._sent = Path(folder), -1

    def ask(self, news: News) -> Orders | None:
        if not self._folder.is_dir():
            return DISMISSED
        deadline = time.monotonic() + ANSWER_SECONDS
        with suppress(OSError):
            if news.number != self._sent:
                write_atomically(self._folder / "news", msgspec.json.encode(news))
                self._sent = news.number
            if news.exit:  # the file keeps it, and a further attempt has a keeper of its own
                return DISMISSED
            while time.monotonic() < deadline:
                with suppress(FileNotFoundError):
                    text = (self._folder / "orders").read_bytes()
                    number, orders = msgspec.json.decode(text, type=tuple[int, Orders])
                    if number == news.number:
                        return orders
                time.sleep(0.05)
        return None
