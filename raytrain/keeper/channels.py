"""How a keeper reaches the service. Each request gives None while that is away."""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec

from raytrain.client.destination import saved_token
from raytrain.client.transport import Connection
from raytrain.errors import Forbidden, NotFound, NotSignedIn, RaytrainError
from raytrain.handover import DISMISSAL_FILE, LOCK_FILE, Handover
from raytrain.home import Home
from raytrain.keeper.homes import has_id, running_home
from raytrain.types.commands import KeeperOrders, StatusReport, Turns, WaitingKeepers
from raytrain.utils.files import write_atomically

DISMISSED = KeeperOrders(must_end=True, is_over=True)
ANSWER_SECONDS = 2.0
SEARCH_SECONDS = 10.0  # between two searches for a home that has moved
T = TypeVar("T")


class Refused(Exception):
    """The home that took the command will not hear this request."""


class Channel(Protocol):
    def ask(self, news: StatusReport) -> KeeperOrders | None: ...


class HttpChannel:
    """Only the home that took the command can dismiss it. One that is missing, or another one, cannot."""

    def __init__(self, handover: Handover) -> None:
        self._handover = handover
        self._token = handover.token
        self._home = Home(Path(handover.home)) if handover.home else None
        self._connection: Connection | None = None
        self._next_search = 0.0

    def ask(self, news: StatusReport) -> KeeperOrders | None:
        try:
            return self._post(KeeperOrders, f"/runs/{self._handover.run}/keeper", news)
        except Refused:
            return DISMISSED

    def turns(self, waiting: WaitingKeepers) -> Turns | None:
        turns = self._post(Turns, "/keepers/turns", waiting)
        if not turns or not turns.unknown:
            return turns
        if self._reached_its_home():
            return Turns(turns.due, turns.over + turns.unknown)
        self._connection = None
        return Turns(turns.due, turns.over) if turns.due or turns.over else None

    def _post(self, kind: type[T], path: str, body: object) -> T | None:
        try:
            self._connection = self._connection or self._connect()
            if self._connection:
                return self._connection.call_safe_to_repeat(kind, "POST", path, body)
        except NotSignedIn:
            if not self._home and not self._takes_a_newer_token() and self._reached_its_home():
                raise Refused from None
        except (NotFound, Forbidden):
            if self._reached_its_home():
                raise Refused from None
        except (RaytrainError, OSError):  # a full disk too
            pass
        self._connection = None
        return None

    def _reached_its_home(self) -> bool:
        assert self._connection
        return self._handover.home_id in (None, self._connection.home_id)

    def _connect(self) -> Connection | None:
        """An account's own service is on this machine. It may come back on another port or path."""
        if not self._home:
            return Connection(self._handover.url, self._token, allow_http=self._handover.allow_http)
        home_id = self._handover.home_id
        if home_id and not has_id(self._home, home_id) and time.monotonic() > self._next_search:
            self._home = running_home(home_id) or Home(Path(self._handover.home))
            self._next_search = time.monotonic() + SEARCH_SECONDS
        service = self._home.running_service()
        return Connection(service.url, self._home.token, allow_http=True) if service else None

    def _takes_a_newer_token(self) -> bool:
        old = self._token
        self._token = saved_token(Home.default(), self._handover.url) or old
        return self._token != old


class FileChannel:
    """On a node, which may have no way to the API. The scheduler fetches the news and leaves the orders."""

    def __init__(self, folder: str) -> None:
        os.chdir(folder)  # The folder may lie in a home that is moved, and a working directory moves along.
        self._sent = -1
        # The command's parent inherits the lock, so it is held until the command's last process is gone.
        self._lock = Path(LOCK_FILE).open("a")  # noqa: SIM115
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def ask(self, news: StatusReport) -> KeeperOrders | None:
        if Path(DISMISSAL_FILE).exists() or not Path(LOCK_FILE).exists():
            return DISMISSED
        deadline = time.monotonic() + ANSWER_SECONDS
        with suppress(OSError):
            if news.number != self._sent:
                write_atomically(Path("news"), msgspec.json.encode(news))
                self._sent = news.number
            if news.exit:  # the file keeps it, and a further attempt has a keeper of its own
                return DISMISSED
            while time.monotonic() < deadline:
                with suppress(FileNotFoundError):
                    number, orders = msgspec.json.decode(
                        Path("orders").read_bytes(), type=tuple[int, KeeperOrders]
                    )
                    if number == news.number:
                        return orders
                time.sleep(0.05)
        return None
