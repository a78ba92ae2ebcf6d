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
from raytrain.data.cache.encoding import encode_cut, encode_transformed_cut
from raytrain.data.cache.entries import CacheEntrySpec
from raytrain.data.cache.packing import longest_example
from raytrain.data.cache.tasks import Tasks
from raytrain.data.cache.token_cache import TokenCache
from raytrain.data.loading.loader import Layout
from raytrain.data.tokenizers.store import load_pretrained
from raytrain.evaluation.reading import item_texts
from raytrain.home import Home
from raytrain.runtime import actors
from raytrain.runtime.service.environment import credentials_of, enter_service_process
from raytrain.store import Store
from raytrain.utils.files import is_disk_full
from raytrain.utils.scratch import clear_abandoned

POLL_SECONDS = 0.05
BUSY_POLL_SECONDS = 0.02
PERIODIC_SECONDS = 2.0
MAX_TASKS = 32


class CacheActor:
    def __init__(self, home: Home) -> None:
        enter_service_process(home)
        self._home = home
        self._store = Store(home.store_file)
        self._home_node = actors.this_node()
        self._tasks = Tasks(self._submit, _task_slots())
        self._cache = TokenCache(
            home.cache, home.tokenizers, home.base_models, self._tasks, self._entry_spec, item_texts
        )
        clear_abandoned(*home.cache.glob("**/"))  # An earlier actor may have left half-written shards.
        self._heartbeat = Heartbeat(home, TOKEN_CACHE)
        self._preparation = Preparation(home, self._store, self._cache)
        self._preparation.advance()  # A running run may ask for a repair before `serve` is called.
        self._periodic_at = -math.inf

    def serve(self) -> None:
        seen_revision = None
        while True:
            self._heartbeat.beat()
            revision = self._store.revision()
            started_at = time.monotonic()
            try:
                self._cycle(started_at, has_store_changed=revision != seen_revision)
            except Exception as error:
                if not is_disk_full(error):
                    raise
                drop_ballast(self._home)
                time.sleep(PERIODIC_SECONDS)
            seen_revision = revision
            self._sleep_after_cycle(time.monotonic() - started_at)

    def _cycle(self, now: float, *, has_store_changed: bool) -> None:
        is_periodic_due = now > self._periodic_at + PERIODIC_SECONDS
        if has_store_changed or self._preparation.is_busy or is_periodic_due:
            self._preparation.advance(self._heartbeat.beat)
        if is_periodic_due:
            self._tasks.slots = _task_slots()
            self._periodic_at = now
            if not self._preparation.is_pinning:
                self._cache.evict(self._store.cluster.settings().cache_budget_bytes)

    def _sleep_after_cycle(self, cycle_seconds: float) -> None:
        """The sleep grows with the time that the cycle took, so that the loop does not occupy a core."""
        shortest = BUSY_POLL_SECONDS if self._preparation.is_busy else POLL_SECONDS
        time.sleep(max(shortest, min(1.0, 4 * cycle_seconds)))

    def layout(self, key: str, tokens: int, shards: int) -> Layout:
        return self._cache.layout(key, tokens, shards)

    def repair(self, key: str, number: int) -> None:
        """Builds the shard again if it is missing or damaged."""
        self._cache.verified_path(key, number)

    def fetch(self, key: str, number: int) -> bytes:
        """Returns the shard's content, for a worker on another node."""
        content = self._cache.verified_path(key, number).read_bytes()
        self._cache.index.count_transfer(key)
        return content

    def _entry_spec(self, recipe_id: str) -> CacheEntrySpec:
        return CacheEntrySpec.from_json(self._store.tokens.recipe(recipe_id))

    def _submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        if function in (encode_cut, longest_example):  # Tokenizing is spread over all nodes.
            task = actors.start_task(None, function, *arguments)
        elif function is encode_transformed_cut:
            task = actors.start_task(None, function, *arguments, alone=True)
        elif function is load_pretrained:
            # The process ends with the task, and so do the Hub's token and the memory of transformers.
            task = actors.start_task(
                self._home_node, _with_credentials, self._home, function, *arguments, alone=True
            )
        else:  # Only the service's node is sure to have a tokenizer's files.
            task = actors.start_task(self._home_node, function, *arguments)
        return _as_future(task)


def _with_credentials(home: Home, function: Callable[..., Any], *arguments: Any) -> Any:
    os.environ.update(credentials_of(home))
    return function(*arguments)


def _as_future(task: Any) -> Future[Any]:
    """The future raises the task's own error, without Ray's wrapper."""
    result: Future[Any] = Future()

    def copy_outcome(done: Future[Any]) -> None:
        error = done.exception()
        if error:
            result.set_exception(actors.own_error(error))
        else:
            result.set_result(done.result())

    task.future().add_done_callback(copy_outcome)
    return result


def _task_slots() -> int:
    """Returns how many tasks may run at once: one for each core of the cluster."""
    cores = int(ray.cluster_resources().get("CPU", 0))
    return min(MAX_TASKS, max(1, cores))
