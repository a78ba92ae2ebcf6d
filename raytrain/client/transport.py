"""Requests to a service. It uses urllib, because importing httpx takes half of what `status` may."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.message import Message
from functools import cached_property
from http.client import HTTPException, HTTPResponse
from typing import Any, TypeVar
from urllib.error import HTTPError
from urllib.parse import urlencode, urlsplit
from urllib.request import (
    Request,
)

import msgspec

from raytrain.client import releases
from raytrain.client.destination import (
    destination,
    environment_allows_http,
    login_allows_http,
    plain_http_refusal,
    saved_token,
)
from raytrain.errors import (
    BadInput,
    Forbidden,
    NotFound,
    NotSignedIn,
    Problem,
    RaytrainError,
    ServiceUnreachable,
    SpecError,
)
from raytrain.home import Home
from raytrain.types.headers import HOME_ID, REQUEST_ID, VERSION
from raytrain.types.request_sizes import excess_of
from raytrain.types.users import Identity
from raytrain.utils.backoff import RetrySchedule
from raytrain.utils.http import is_loopback, opener_for
from raytrain.version import __version__

T = TypeVar("T")

TIMEOUT_SECONDS = 120
RETRY_SECONDS = RetrySchedule(0.1, 0.4, 1.0, 2.0)
# These may first read whole checkpoints from the archive, which takes as long as it takes.
_UNLIMITED = ("/gc", "/model", "/gguf", "/publication", "/files", "/output/tar")


class _Refusal(msgspec.Struct):
    error: str
    problems: list[Problem] = []


class _Health(msgspec.Struct):
    version: str


class Connection:
    def __init__(self, url: str | None, token: str | None, *, allow_http: bool = False) -> None:
        home = Home.default()
        token = token or os.environ.get("RAYTRAIN_TOKEN")
        service = home.running_service()
        if not url:
            chosen = destination(home)
            url = chosen.url if chosen else None
        if not url:
            if not service:
                raise ServiceUnreachable("the service is not running; `raytrain up` starts it")
            url = service.url
            token = home.token
        self.url = url.partition("#")[0].rstrip("/")  # An address that was copied from the page has a place.
        if not token:  # the home's token goes nowhere else
            token = saved_token(home, self.url) or (
                home.token if service and self.url == service.url else None
            )
        self.token = (token or "").strip()
        if not (self.token.isascii() and self.token.isprintable()):
            raise BadInput("the token holds characters that no token has")
        is_own_address = service is not None and self.url == service.url
        self._opener = opener_for(self.url, is_local=is_own_address)
        address = urlsplit(self.url)
        self.may_send_secrets = (
            address.scheme == "https"
            or is_loopback(address.hostname)
            or is_own_address
            or allow_http
            or environment_allows_http()
            or login_allows_http(home, self.url)
        )
        if self.token and not self.may_send_secrets:
            raise plain_http_refusal(self.url)
        # Whoever has a home's own token is on its machine, or tunnels to it.
        self.is_own = home.token_file.exists() and self.token == home.token
        self.home_id: str | None = None  # of the home that last answered
        self._mismatch: str | None = None

    @cached_property
    def identity(self) -> Identity:
        return self.call(Identity, "GET", "/session")

    def call(
        self,
        kind: type[T],
        method: str,
        path: str,
        body: object = None,
        headers: Mapping[str, str] | None = None,
        **query: object,
    ) -> T:
        """Tries again when the connection fails. The service knows a repeat by its id, and does it once."""
        if method != "GET":
            headers = {REQUEST_ID: os.urandom(16).hex(), **(headers or {})}
        return self.call_safe_to_repeat(kind, method, path, body, headers, **query)

    def call_safe_to_repeat(
        self,
        kind: type[T],
        method: str,
        path: str,
        body: object = None,
        headers: Mapping[str, str] | None = None,
        **query: object,
    ) -> T:
        """For a request that does no harm by arriving twice. The service keeps no answer to it."""
        retries = 0
        while True:
            try:
                with self.open(method, path, body, headers, **query) as response:
                    return msgspec.json.decode(response.read(), type=kind)
            except msgspec.DecodeError as error:
                raise RaytrainError(
                    self._with_mismatch(f"{self.url} did not answer as a raytrain service does: {error}")
                ) from None
            except (ServiceUnreachable, OSError, HTTPException) as error:
                delay = RETRY_SECONDS.next_delay(retries)
                if delay is None:
                    raise (error if isinstance(error, ServiceUnreachable) else self._silence(error)) from None
                time.sleep(delay)
                retries += 1

    def send_file(self, path: str, blocks: Iterator[bytes], size: int) -> dict[str, str]:
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(size)}
        with self.open("POST", path, blocks, headers) as response:
            return msgspec.json.decode(response.read(), type=dict[str, str])

    def open(
        self,
        method: str,
        path: str,
        body: object = None,
        headers: Mapping[str, str] | None = None,
        **query: Any,
    ) -> HTTPResponse:
        if body is not None and not self.may_send_secrets:  # A body may hold a Hub token.
            raise plain_http_refusal(self.url)
        given = {name: value for name, value in query.items() if value is not None}
        content = body if body is None or isinstance(body, Iterator) else msgspec.json.encode(body)
        if isinstance(content, bytes) and (excess := excess_of(path, len(content))):
            raise BadInput(excess)
        request = Request(
            f"{self.url}/api/v1{path}?{urlencode(given, doseq=True, errors='replace')}",
            content,
            {
                "Authorization": f"Bearer {self.token}",
                "Content-Type": "application/json",
                VERSION: __version__,
                **(headers or {}),
            },
            method=method,
        )
        timeout = None if path.endswith(_UNLIMITED) else TIMEOUT_SECONDS
        try:
            response: HTTPResponse = self._opener.open(request, timeout=timeout)
        except HTTPError as answer:
            raise self._error(answer) from None
        except (OSError, HTTPException) as error:
            raise self._silence(error) from None
        self._note_labels(response.headers)
        if self._mismatch:
            releases.warn_once(self._mismatch)
        return response

    def _note_labels(self, headers: Message) -> None:
        self.home_id = headers.get(HOME_ID)
        theirs = headers.get(VERSION) or self._unlabelled_version
        self._mismatch = theirs and releases.mismatch(theirs, self.url, is_own=self.is_own)

    @cached_property
    def _unlabelled_version(self) -> str | None:
        """A service before 0.3.0 tells its release only when it is asked."""
        with (
            suppress(OSError, HTTPException, msgspec.DecodeError),
            self._opener.open(f"{self.url}/api/v1/health", timeout=TIMEOUT_SECONDS) as response,
        ):
            return msgspec.json.decode(response.read(), type=_Health).version
        return None

    def _with_mismatch(self, error: str) -> str:
        return f"{error}\n{self._mismatch}" if self._mismatch else error

    def _silence(self, error: Exception) -> ServiceUnreachable:
        return ServiceUnreachable(f"no service answers at {self.url}: {getattr(error, 'reason', error)}")

    def _error(self, answer: HTTPError) -> RaytrainError:
        try:
            refusal = msgspec.json.decode(answer.read(), type=_Refusal)
        except msgspec.DecodeError:
            kind = ServiceUnreachable if answer.code in (502, 503, 504) else RaytrainError
            return kind(f"{self.url} answered {answer.code} {answer.reason}")
        self._note_labels(answer.headers)
        if refusal.problems:
            if self._mismatch:
                releases.warn_once(self._mismatch)
            return SpecError(refusal.problems)
        kinds: dict[int, type[RaytrainError]] = {
            400: BadInput,
            401: NotSignedIn,
            403: Forbidden,
            404: NotFound,
            413: BadInput,
        }
        kinds |= dict.fromkeys((429, 503), ServiceUnreachable)
        return kinds.get(answer.code, RaytrainError)(self._with_mismatch(refusal.error))
