"""Gives a fine-tune the default sequence length that holds its longest example."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from itertools import islice

from raytrain.data.cache.cutting import HUB_VALIDATION_SHARDS, cut_shards
from raytrain.data.cache.entries import CacheEntrySpec
from raytrain.data.cache.memos import Memos
from raytrain.data.cache.packing import longest_example
from raytrain.data.cache.tasks import Tasks
from raytrain.data.selection.contamination import TaskReader
from raytrain.data.tokenizers.store import TokenizerStore
from raytrain.spec import Spec
from raytrain.spec.configs import longest_default_sequence, with_seq_len


class ExampleLengths:
    def __init__(
        self,
        tokenizers: TokenizerStore,
        tasks: Tasks,
        memos: Memos,
        read_task: TaskReader,
        most_shards: int | None,
    ) -> None:
        self._tokenizers = tokenizers
        self._tasks = tasks
        self._memos = memos
        self._read_task = read_task
        self._most_shards = most_shards

    def fitted(
        self, spec: Spec, entries: Sequence[CacheEntrySpec], tokenizer: str | None, notes: list[str]
    ) -> Spec:
        """It doubles the usual length, so that few shapes have to be compiled."""
        usual = spec.train.seq_len
        most = longest_default_sequence(spec)
        longest = usual
        for entry in entries:
            if tokenizer and entry.corpus.examples and usual < most:
                longest = max(longest, self._longest_in(entry, tokenizer, usual, most))
        seq_len = usual
        while seq_len < longest:
            seq_len *= 2
        spec = with_seq_len(spec, min(seq_len, most))
        if spec.train.seq_len > usual:
            purpose = "to hold the longest example" if longest <= most else "which is all that the model has"
            notes.append(
                f"train.seq_len is {spec.train.seq_len:,}, {purpose}; a batch has {spec.train.batch_size:,}"
            )
        return spec

    def _longest_in(self, entry: CacheEntrySpec, tokenizer_id: str, least: int, most: int) -> int:
        def measure() -> str:
            tokenizer = self._tokenizers.get(tokenizer_id)
            shards = HUB_VALIDATION_SHARDS if entry.corpus.hub else self._most_shards
            pending: deque[Future[int]] = deque()
            longest = least
            for cut in islice(cut_shards(entry, self._read_task), shards):
                pending.append(self._tasks.submit(longest_example, tokenizer, cut.pieces, longest))
                if len(pending) > self._tasks.slots:
                    longest = max(longest, pending.popleft().result())
                if longest > most:
                    break
            return str(max([longest, *(future.result() for future in pending)]))

        return int(self._memos.once(f"longest:{entry.key}:{tokenizer_id}:{least}:{most}", measure))
