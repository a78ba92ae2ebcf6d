"""A request that comes again with the same Raytrain-Request header is done once, and gets the first answer.

The answer is stored encrypted under a key that only the sender can supply, because it may hold a new token.
"""

import asyncio
import base64
import hashlib
import re
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import msgspec
from cryptography.fernet import Fernet
from fastapi import APIRouter
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raytrain.server.schemas import json_answer
from raytrain.store import Store
from raytrain.types.headers import REQUEST_ID
from raytrain.types.status import Removal

MAX_ANSWER_BYTES = 2**24
# A pass is among these because it lives in the API's memory, so a stored one may be void.
_CHANGES_NOTHING = re.compile(r"/api/v1/(passes|plan/\w+|preview|sweeps/plan|uploads/missing)")
_ATOMIC_ROUTES = ("/users", "/invitations", "/cache/{key}")
_ACTION_ON_A_RUN = re.compile(r"/api/v1/runs/([0-9a-f]+)(/\w+|/publication/request)?")


class StoredAnswer(NamedTuple):
    status: int
    body: bytes


_keep_answer: ContextVar[Callable[[StoredAnswer], None] | None] = ContextVar("keep_answer", default=None)


def answer_atomically(router: APIRouter, store: Store) -> None:
    """These routes are quick, and their answers could not be made again: a new token, or what was removed.

    So each stores its answer in the transaction of its change. Call it before the router is included.
    """
    for route in router.routes:
        if isinstance(route, APIRoute) and route.path.startswith(_ATOMIC_ROUTES) and route.methods != {"GET"}:
            route.endpoint = _in_one_transaction(route.endpoint, route.status_code or 200, store)


def _in_one_transaction(endpoint: Callable[..., Any], status: int, store: Store) -> Callable[..., Any]:
    @wraps(endpoint)
    def serve(**arguments: Any) -> Any:
        with store.transaction():
            result = endpoint(**arguments)
            keep = _keep_answer.get()
            if keep:
                keep(StoredAnswer(status, bytes(json_answer(result).body)))
        return result

    return serve


class Repeats:
    """It stands before the guard, so that a request which revoked its own token still gets its answer."""

    def __init__(self, app: ASGIApp, store: Store) -> None:
        self._app = app
        self._store = store
        self._locks = WeakValueDictionary[str, asyncio.Lock]()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_a_change = scope.get("method", "GET") != "GET" and not _CHANGES_NOTHING.fullmatch(scope["path"])
        if not is_a_change or REQUEST_ID not in Headers(scope=scope):
            await self._app(scope, receive, send)
            return
        key, cipher = _key_and_cipher(scope)
        # A repeat waits for the first request, which may still be at work.
        async with self._locks.setdefault(key, asyncio.Lock()):
            response = await run_in_threadpool(self._earlier_answer, scope, key, cipher)
            if response:
                await _skip_body(receive)
                await response(scope, receive, send)
            else:
                await self._serve(scope, receive, send, key, cipher)

    async def _serve(self, scope: Scope, receive: Receive, send: Send, key: str, cipher: Fernet) -> None:
        status = 500
        body: bytes | None = None

        async def watch(message: Message) -> None:
            nonlocal status, body
            if message["type"] == "http.response.start":
                status = message["status"]
                is_json = Headers(raw=message["headers"]).get("content-type") == "application/json"
                body = b"" if is_json else None
            elif body is not None:
                body = body + message.get("body", b"") if len(body) < MAX_ANSWER_BYTES else None
                if body is not None and status < 300 and not message.get("more_body"):
                    with suppress(sqlite3.OperationalError):  # On a full disk it must still be sent.
                        await run_in_threadpool(self._keep, key, cipher, StoredAnswer(status, body))
            await send(message)

        previous = _keep_answer.set(partial(self._keep, key, cipher))
        try:
            with self._store.requests.serving(key):
                await self._app(scope, receive, watch)
        finally:
            _keep_answer.reset(previous)
            if status >= 300:  # What was refused or has failed is tried afresh.
                with suppress(sqlite3.OperationalError):
                    await run_in_threadpool(self._store.requests.forget, key)

    def _keep(self, key: str, cipher: Fernet, answer: StoredAnswer) -> None:
        self._store.requests.keep_answer(key, cipher.encrypt(msgspec.msgpack.encode(answer)))

    def _earlier_answer(self, scope: Scope, key: str, cipher: Fernet) -> Response | None:
        earlier = self._store.requests.earlier(key)
        if earlier is None:
            return None
        if earlier.answer is None:
            return self._answer_after_a_crash(scope)
        answer = msgspec.msgpack.decode(cipher.decrypt(earlier.answer), type=StoredAnswer)
        return Response(answer.body, answer.status, media_type="application/json")

    def _answer_after_a_crash(self, scope: Scope) -> Response | None:
        """The API ended after the request had changed the store, and before its answer was stored.

        An action on a run is not done again. Any other request is, which gives None: a submit has a key of
        its own, and the rest, such as gc or a change of settings, come to the same end.
        """
        action = _ACTION_ON_A_RUN.fullmatch(scope["path"])
        if not action:
            return None
        run_id = action[1]
        exists = self._store.runs.exists(run_id)
        if scope["method"] == "DELETE":
            return None if exists else json_answer(Removal(run_id, "the run", 0))
        return json_answer(self._store.views.get(run_id)) if exists else None


def _key_and_cipher(scope: Scope) -> tuple[str, Fernet]:
    """Both depend on the sender's credentials, so nobody else gets the answer."""
    headers = Headers(scope=scope)
    parts = [headers.get(name) for name in (REQUEST_ID, "authorization", "cookie", "content-length")]
    parts += [scope["method"], scope["path"], scope["query_string"]]
    digest = hashlib.sha512(ascii(parts).encode()).digest()
    return digest[:32].hex(), Fernet(base64.urlsafe_b64encode(digest[32:]))


async def _skip_body(receive: Receive) -> None:
    """A sender whose body is not read may find its connection reset before it reads the answer."""
    while (await receive()).get("more_body"):
        pass
