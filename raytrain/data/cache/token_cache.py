"""The token cache: keeps one build going for each entry that is wanted, and evicts the rest."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from raytrain.data.base_models import BaseModels
from raytrain.data.cache.builder import Builder, PausedStreams
from raytrain.data.cache.entries import CacheEntrySpec
from raytrain.data.cache.index import CacheIndex, EntryRemoved, shard_path
from raytrain.data.cache.pinning import Pinner
from raytrain.data.cache.shards import DamagedShard, map_shard
from raytrain.data.cache.tasks import Tasks
from raytrain.data.loading.loader import Layout
from raytrain.data.loading.plans import Need
from raytrain.data.selection.contamination import TaskReader
from raytrain.data.tokenizers.store import TokenizerStore
from raytrain.errors import DataError
from raytrain.utils.files import is_disk_full

log = logging.getLogger(__name__)

MAX_BUILDS = 128
MAX_AHEAD_TOKENS = 64_000_000
RETRY_SECONDS = 3.0
MAX_UNEXPLAINED_FAULTS = 5
DISK_FULL = "the cache's disk is full: free some space, and the build goes on by itself"


class TokenCache:
    def __init__(
        self,
        root: Path,
        tokenizers: Path,
        base_models: Path,
        tasks: Tasks,
        find_recipe: Callable[[str], CacheEntrySpec],
        read_task: TaskReader,
    ) -> None:
        self._read_task = read_task
        self.index = CacheIndex(root)
        self.index.remove_strays()
        self._tokenizers = TokenizerStore(tokenizers)
        self._tasks = tasks
        self._find_recipe = find_recipe
        self.pin = Pinner(self.index, self._tokenizers, BaseModels(base_models), tasks, read_task).pin
        self._lock = threading.Lock()
        self._repairing = threading.Lock()
        self._paused = PausedStreams()
        self._wanted: dict[str, list[Need]] = {}
        self._met: dict[str, tuple[int, int]] = {}
        self._beyond: dict[str, int] = {}  # tokens that runs without an end have come to need
        self._builds: dict[str, threading.Thread] = {}
        self._failures: dict[str, str] = {}  # by recipe: another copy of the content may still serve
        self._troubles: dict[str, str] = {}
        self._grown: dict[str, set[str]] = {}  # entries, each with the recipes that wanted it

    def want(self, needs: Iterable[Need]) -> None:
        """Say everything that is needed now. Builds start, go further or stop to match."""
        wanted = defaultdict(list)
        for need in needs:
            wanted[need.key].append(need)
        recipes = {need.recipe for each in wanted.values() for need in each}
        with self._lock:
            released = self._wanted.keys() - wanted.keys()
            self._wanted = dict(wanted)
            self._met = {key: met for key, met in self._met.items() if key in wanted}
            self._beyond = {key: tokens for key, tokens in self._beyond.items() if key in wanted}
            self._failures = {recipe: why for recipe, why in self._failures.items() if recipe in recipes}
            self._builds = {key: thread for key, thread in self._builds.items() if thread.is_alive()}
            for key in wanted.keys() - self._builds.keys():
                if self._met.get(key) != self._target(key) and len(self._builds) < MAX_BUILDS:
                    self._builds[key] = threading.Thread(target=self._build, args=[key], daemon=True)
                    self._builds[key].start()
        if released:
            self.index.touch(released)

    def look_again(self, needs: Iterable[Need]) -> None:
        """For a new or retried run: what failed gets a new try, and what was removed a new build."""
        with self._lock:
            for need in needs:
                self._failures.pop(need.recipe, None)
                self._met.pop(need.key, None)

    def layout(self, key: str, tokens: int = 0, shards: int = 0) -> Layout:
        """What the entry has now. Raises the build's error if it will never have that much."""
        with self._lock:
            failures = [self._failures.get(need.recipe) for need in self._wanted.get(key, [])]
            if failures and tokens > max(need.tokens for need in self._wanted[key]):
                self._beyond[key] = max(self._beyond.get(key, 0), tokens + min(tokens, MAX_AHEAD_TOKENS))
        layout = self.index.layout(key)
        if failures and all(failures) and not layout.meets(tokens, shards):
            raise DataError(failures[0])
        return layout

    def take_grown(self) -> dict[str, set[str]]:
        """The entries in which a build has ended since the last call, each with the ids of its recipes."""
        with self._lock:
            grown = self._grown
            self._grown = {}
        return grown

    def trouble(self, key: str) -> str | None:
        """Why a build that will go on is held up."""
        return self._troubles.get(key)

    def verified_path(self, key: str, number: int) -> Path:
        """The shard's file, built again first if it is damaged."""
        path = shard_path(self.index.root, key, number)
        checksum = self.index.layout(key).shards[number].checksum
        with suppress(DamagedShard):
            map_shard(path, checksum)
            return path
        with self._repairing:
            try:
                map_shard(path, checksum)
            except DamagedShard as damage:
                log.warning("rebuilding a shard: %s", damage)
                self._rebuild(key, number)
        return path

    def evict(self, budget_bytes: int) -> None:
        """Remove the least recently used entries that nothing needs, until the rest fit."""
        entries = self.index.summaries()
        excess = sum(entry.file_bytes for entry in entries) - budget_bytes
        for entry in reversed(entries):
            if excess > 0 and entry.key not in self._wanted:
                self.index.remove(entry.key)
                excess -= entry.file_bytes

    def _target(self, key: str) -> tuple[int, int]:
        needs = self._wanted.get(key, [])
        tokens = max([self._beyond.get(key, 0), *(need.tokens for need in needs)])
        return tokens, max((n.shards for n in needs), default=0)

    def _builder(self, recipe: CacheEntrySpec) -> Builder:
        return Builder(recipe, self.index, self._tokenizers, self._tasks, self._read_task)

    def _rebuild(self, key: str, number: int) -> None:
        failure = DataError(f"shard {number} of entry {key} is damaged, and no run has its source")
        for need in self._wanted.get(key, []):
            try:
                return self._builder(self._find_recipe(need.recipe)).rebuild(number)
            except DataError as error:
                failure = error
        raise failure

    def _build(self, key: str) -> None:
        faults = 0
        while True:
            with self._lock:
                target = self._target(key)
                usable = [n.recipe for n in self._wanted.get(key, []) if n.recipe not in self._failures]
            try:
                if usable:
                    self._build_from(self._find_recipe(usable[0]), key)
                self._troubles.pop(key, None)
                if not usable or self.index.layout(key).meets(*target):
                    with self._lock:
                        self._met[key] = target
                        self._grown.setdefault(key, set()).update(usable)
                    return
            except EntryRemoved:
                continue
            except DataError as error:
                self._fail(key, usable[0], str(error))
            except Exception as error:
                log.exception("the build of %s was interrupted", key)
                faults += not is_disk_full(error)
                if faults >= MAX_UNEXPLAINED_FAULTS:
                    self._fail(key, usable[0], f"tokenizing failed: {type(error).__name__}: {error}")
                else:
                    self._hold_up(key, DISK_FULL if is_disk_full(error) else f"trying again after: {error}")

    def _build_from(self, recipe: CacheEntrySpec, key: str) -> None:
        if not self.index.layout(key).meets(*self._target(key)):
            self.index.open_entry(key, recipe.corpus, recipe.tokenizer, new_user=False)
            self._builder(recipe).build(lambda: self._target(key), self._paused)

    def _fail(self, key: str, recipe_id: str, cause: str) -> None:
        with self._lock:
            self._failures[recipe_id] = cause
        with suppress(Exception):  # only a label, and the disk may be full
            self.index.set_trouble(key, cause)

    def _hold_up(self, key: str, cause: str) -> None:
        self._troubles[key] = cause
        with suppress(Exception):
            self.index.set_trouble(key, cause)
        time.sleep(RETRY_SECONDS)
