"""The token-cache actor. It hands out shards, never batches, and tokenizes through Ray tasks."""

import math
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray

from raytrain.control.runs.preparation import Preparation
from raytrain.control.upkeep.ballast import drop_ballast
from raytrain.control.upkeep.health import TOKEN_CACHE, Heartbeat
from raytrain.data.cache.encoding import encode_cut
from raytrain.data.cache.tasks import Tasks
from raytrain.data.cache.token_cache import TokenCache
from raytrain.data.loading.loader import Layout
from raytrain.data.sources.recipes import CacheEntrySpec
from raytrain.data.tokenizers.store import load_pretrained
from raytrain.home import Home
from raytrain.runtime import actors
from raytrain.runtime.service.environment import credentials_of, enter_service_process
from raytrain.store import Store
from raytrain.utils.files import is_disk_full
from raytrain.utils.scratch import clear_abandoned

POLL_SECONDS, BUSY_POLL_SECONDS = 0.05, 0.02
PERIODIC_SECONDS = 2.0
MAX_TASKS = 32


class CacheActor:
    def __init__(self, home: Home) -> None:
        enter_service_process(home)
        self._home, self._store, self._node = home, Store(home.store_file), actors.this_node()
        self._tasks = Tasks(self._submit, _task_slots())
        self._cache = TokenCache(home.cache, home.tokenizers, home.base_models, self._tasks, self._recipe)
        clear_abandoned(*home.cache.glob("**/"))  # shards that an earlier actor was writing
        self._heartbeat = Heartbeat(home, TOKEN_CACHE)
        self._preparation = Preparation(home, self._store, self._cache)
        self._preparation.advance()  # a running run may ask for a repair at once

    def serve(self) -> None:
        seen, periodic_at = None, -math.inf
        while True:
            self._heartbeat.beat()
            revision, began = self._store.revision(), time.monotonic()
            is_periodic_due = began > periodic_at + PERIODIC_SECONDS
            try:
                if revision != seen or self._preparation.is_busy or is_periodic_due:
                    self._preparation.advance(self._heartbeat.beat)
                if is_periodic_due:
                    periodic_at, self._tasks.slots = began, _task_slots()
                    if not self._preparation.is_pinning:
                        self._cache.evict(self._store.cluster.settings().cache_budget_bytes)
            except Exception as error:
                if not is_disk_full(error):
                    raise
                drop_ballast(self._home)
                time.sleep(PERIODIC_SECONDS)
            seen = revision
            shortest = BUSY_POLL_SECONDS if self._preparation.is_busy else POLL_SECONDS
            time.sleep(max(shortest, min(1.0, 4 * (time.monotonic() - began))))

    def layout(self, key: str, tokens: int, shards: int) -> Layout:
        return self._cache.layout(key, tokens, shards)

    def repair(self, key: str, number: int) -> None:
        self._cache.verified_path(key, number)

    def fetch(self, key: str, number: int) -> bytes:
        content = self._cache.verified_path(key, number).read_bytes()
        self._cache.index.count_transfer(key)
        return content

    def _recipe(self, recipe_id: str) -> CacheEntrySpec:
        return CacheEntrySpec.from_json(self._store.tokens.recipe(recipe_id))

    def _submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        if function is not load_pretrained:  # only this node is sure to have a tokenizer's files
            return _as_future(
                actors.start_task(None if function is encode_cut else self._node, function, *arguments)
            )
        # Its process ends with it, and so do the Hub's token and the memory that transformers takes.
        task = actors.start_task(self._node, _with_credentials, self._home, function, *arguments, alone=True)
        return _as_future(task)


def _with_credentials(home: Home, function: Callable[..., Any], *arguments: Any) -> Any:
    os.environ.update(credentials_of(home))
    return function(*arguments)


def _as_future(task: Any) -> Future[Any]:
    result: Future[Any] = Future()

    def settle(done: Future[Any]) -> None:
        if error := done.exception():
            result.set_exception(actors.own_error(error))
        else:
            result.set_result(done.result())

    task.future().add_done_callback(settle)
    return result


def _task_slots() -> int:
    return min(MAX_TASKS, max(1, int(ray.cluster_resources().get("CPU", 0))))
