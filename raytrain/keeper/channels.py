"""How a keeper reaches the service: over HTTP, or through files on a node."""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec
import psutil

from raytrain.client.destination import saved_token
from raytrain.client.transport import Connection
from raytrain.errors import Forbidden, NotFound, NotSignedIn, RaytrainError
from raytrain.handover import DISMISSAL_FILE, LOCK_FILE, ORDERS_FILE, REPORT_FILE, Handover
from raytrain.home import Home
from raytrain.types.commands import KeeperOrders, StatusReport, Turns, WaitingKeepers
from raytrain.utils.files import write_atomically

DISMISSED = KeeperOrders(must_end=True, is_over=True)
ORDERS_TIMEOUT_SECONDS = 2.0
SEARCH_INTERVAL_SECONDS = 10.0  # between two searches for a home that has moved
_API_ARGUMENTS = ["-P", "-m", "raytrain.server.serving"]
T = TypeVar("T")


class Refused(Exception):
    """The home that accepted the command refuses this request, so a retry would not help."""


class Channel(Protocol):
    def send(self, report: StatusReport) -> KeeperOrders | None:
        """Returns the service's answer, or None while the service cannot be reached."""


class HttpChannel:
    """Talks to the API.

    Only the home that accepted the command can dismiss its keeper. If that home is missing, or another
    one answers in its place, the service counts as down.
    """

    def __init__(self, handover: Handover) -> None:
        self._handover = handover
        self._token = handover.token
        self._home = Home(Path(handover.home)) if handover.home else None
        self._connection: Connection | None = None
        self._next_search_at = 0.0

    def send(self, report: StatusReport) -> KeeperOrders | None:
        try:
            return self._post(KeeperOrders, f"/runs/{self._handover.run}/keeper", report)
        except Refused:
            return DISMISSED

    def turns(self, waiting: WaitingKeepers) -> Turns | None:
        """Asks which of these keepers need not wait any longer. Returns None while the service is down."""
        turns = self._post(Turns, "/keepers/turns", waiting)
        if not turns or not turns.unknown:
            return turns
        if self._is_connected_to_own_home():  # The unknown runs were removed.
            return Turns(due=turns.due, over=turns.over + turns.unknown)
        self._connection = None
        if turns.due or turns.over:
            return Turns(due=turns.due, over=turns.over)
        return None

    def _post(self, answer_type: type[T], path: str, body: object) -> T | None:
        try:
            self._connection = self._connection or self._connect()
            if self._connection:
                return self._connection.call_safe_to_repeat(answer_type, "POST", path, body)
        except NotSignedIn:
            # The token of the account's own service is read again at the next connection.
            may_have_new_token = self._home is not None or self._reload_token()
            if not may_have_new_token and self._is_connected_to_own_home():
                raise Refused from None
        except (NotFound, Forbidden):
            if self._is_connected_to_own_home():
                raise Refused from None
        except (RaytrainError, OSError):  # The service is down, or its disk is full.
            pass
        self._connection = None
        return None

    def _is_connected_to_own_home(self) -> bool:
        assert self._connection
        return self._handover.home_id in (None, self._connection.home_id)

    def _connect(self) -> Connection | None:
        if not self._home:
            return Connection(self._handover.url, self._token, allow_http=self._handover.allow_http)

        # The account's own service is on this machine. It may come back on another port, or in a moved home.
        home_id = self._handover.home_id
        if home_id and not _has_id(self._home, home_id) and time.monotonic() > self._next_search_at:
            self._home = _find_moved_home(home_id) or Home(Path(self._handover.home))
            self._next_search_at = time.monotonic() + SEARCH_INTERVAL_SECONDS
        service = self._home.running_service()
        if not service:
            return None
        return Connection(service.url, self._home.token, allow_http=True)

    def _reload_token(self) -> bool:
        """Returns whether the user has signed in again, with another token."""
        old_token = self._token
        self._token = saved_token(Home.default(), self._handover.url) or old_token
        return self._token != old_token


def _has_id(home: Home, home_id: str) -> bool:
    try:
        return home.id == home_id
    except OSError:
        return False


def _find_moved_home(home_id: str) -> Home | None:
    """Finds a home by the command line of the API process that runs in it."""
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            arguments = process.cmdline()
            if arguments[1:4] != _API_ARGUMENTS or len(arguments) < 5:
                continue
            home = Home(Path(arguments[4]))
            # Another account could pose as the home, with links to its secrets.
            is_run_by_owner = process.uids().real == home.ray_token_file.stat().st_uid
            if is_run_by_owner and _has_id(home, home_id):
                return home
    return None


class FileChannel:
    """Talks through a mailbox folder, since a node may have no route to the API.

    The scheduler fetches each report from the folder, and leaves its orders there.
    """

    def __init__(self, mailbox: str) -> None:
        os.chdir(mailbox)  # The folder may lie in a home that is moved, and a working directory moves along.
        self._last_written_number = -1
        # The subreaper inherits the lock, so it is held until the command's last process is gone.
        self._lock = Path(LOCK_FILE).open("a")  # noqa: SIM115
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def send(self, report: StatusReport) -> KeeperOrders | None:
        if Path(DISMISSAL_FILE).exists() or not Path(LOCK_FILE).exists():
            return DISMISSED
        deadline = time.monotonic() + ORDERS_TIMEOUT_SECONDS
        with suppress(OSError):
            if report.number != self._last_written_number:
                write_atomically(Path(REPORT_FILE), msgspec.json.encode(report))
                self._last_written_number = report.number
            if report.exit:  # The file keeps the exit, and a further attempt gets a keeper of its own.
                return DISMISSED
            return self._wait_for_orders(report.number, deadline)
        return None

    def _wait_for_orders(self, report_number: int, deadline: float) -> KeeperOrders | None:
        while time.monotonic() < deadline:
            with suppress(FileNotFoundError):
                encoded = Path(ORDERS_FILE).read_bytes()
                answered_number, orders = msgspec.json.decode(encoded, type=tuple[int, KeeperOrders])
                if answered_number == report_number:
                    return orders
            time.sleep(0.05)
        return None
