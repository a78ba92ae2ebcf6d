"""Builds one entry: reads in order, tokenizes in parallel, and commits in order."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace

from raytrain.data.cache.cutting import Cut, cut_shards
from raytrain.data.cache.encoding import task_for
from raytrain.data.cache.entries import CacheEntrySpec
from raytrain.data.cache.index import CacheIndex
from raytrain.data.cache.shards import EncodedShard
from raytrain.data.cache.tasks import Tasks
from raytrain.data.selection.contamination import TaskReader
from raytrain.data.tokenizers.store import TokenizerStore
from raytrain.errors import DataError

Target = Callable[[], tuple[int, int]]  # the tokens and the shards wanted now; they may change
MAX_PAUSED = 4  # each holds a shard's text and its reader's buffers


class PausedStreams:
    """Where the last builds stopped, of entries in which that place is slow to find again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cuts: dict[tuple[str, int], Iterator[Cut]] = {}

    def keep(self, key: str, number: int, cuts: Iterator[Cut]) -> None:
        with self._lock:
            self._cuts = dict([*self._cuts.items(), ((key, number), cuts)][-MAX_PAUSED:])

    def take(self, key: str, number: int) -> Iterator[Cut] | None:
        with self._lock:
            return self._cuts.pop((key, number), None)


class Builder:
    def __init__(
        self,
        recipe: CacheEntrySpec,
        index: CacheIndex,
        tokenizers: TokenizerStore,
        tasks: Tasks,
        read_task: TaskReader,
    ) -> None:
        self._read_task = read_task
        self._recipe = recipe
        self._key = recipe.key
        self._index = index
        self._tasks = tasks
        self._tokenizer = tokenizers.get(recipe.tokenizer) if recipe.tokenizer else None
        self._pending: deque[tuple[Cut, Future[EncodedShard]]] = deque()
        self._layout = index.layout(self._key)
        self._tokens = sum(shard.train_tokens for shard in self._layout.shards)
        self._shards = len(self._layout.shards)
        self._tokens_per_length = 1 / 3  # a guess until a shard is finished

    def build(self, target: Target, paused: PausedStreams) -> None:
        """Goes on from the finished shards, until the target is met or the source ends."""
        if self._layout.complete:
            return
        cursor = self._index.cursor(self._key, self._shards)
        cuts = paused.take(self._key, self._shards)
        cuts = cuts or cut_shards(self._recipe, self._read_task, self._shards, cursor)
        has_more = True
        while has_more and self._wants_more(target):
            try:
                cut = next(cuts)
            except DataError:
                self._commit(all_pending=True)  # what came before a broken record is still good
                raise
            has_more = cut.following is not None
            self._tasks.take_slot()
            try:
                future = self._encode(cut)
            except BaseException:
                self._tasks.free_slot()
                raise
            future.add_done_callback(self._tasks.free_slot)
            self._pending.append((replace(cut, pieces=[]), future))
            del cut
            self._commit(all_pending=False)
        self._commit(all_pending=True)
        if has_more and self._recipe.resumes_slowly:
            paused.keep(self._key, self._shards, cuts)

    def rebuild(self, number: int) -> None:
        cut = next(cut_shards(self._recipe, self._read_task, number, self._index.cursor(self._key, number)))
        shard = self._encode(cut).result()
        original = self._layout.shards[number]
        if shard.info != original:
            raise DataError(
                f"shard {number} of {self._recipe.corpus.location} is damaged, and building it again "
                f"gave other tokens. Remove the entry with `raytrain cache rm {self._key}` and submit again"
            )
        self._index.write_shard_file(self._key, number, shard)

    def _wants_more(self, target: Target) -> bool:
        """Reads no further while the shards in flight look like enough."""
        while True:
            tokens, shards = target()
            expected = self._tokens + self._tokens_per_length * sum(cut.length for cut, _ in self._pending)
            if expected < tokens or self._shards + len(self._pending) < shards:
                return True
            if not self._pending:
                return False
            self._commit_oldest()

    def _encode(self, cut: Cut) -> Future[EncodedShard]:
        encode, *arguments = task_for(cut, self._recipe, self._tokenizer)
        if self._tokenizer:
            return self._tasks.submit(encode, *arguments)
        done: Future[EncodedShard] = Future()
        done.set_result(encode(*arguments))
        return done

    def _commit(self, *, all_pending: bool) -> None:
        limit = 0 if all_pending else 2 * self._tasks.slots
        while self._pending and (len(self._pending) > limit or self._pending[0][1].done()):
            self._commit_oldest()

    def _commit_oldest(self) -> None:
        cut, future = self._pending.popleft()
        shard = future.result()
        self._index.add_shard(self._key, cut, shard)
        self._tokens += shard.info.train_tokens
        self._shards += 1
        self._tokens_per_length = shard.info.train_tokens / max(1, cut.length)
