"""The sequences that validation and the test score."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from raytrain.data.cache.shards import Ids, Rows
from raytrain.data.loading.plans import PlannedSource
from raytrain.spec.sections.sources import BYTES_PER_TOKEN
from raytrain.types.token_flags import NOT_A_TARGET
from raytrain.utils.spreading import spread_order

PADDING = -100  # the target that cross-entropy ignores
Stretch = tuple[Ids, int]  # the ids of a piece, and the bytes of its text


@dataclass(frozen=True)
class ValidationSet:
    name: str
    sequences: Ids  # rows of seq_len + 1 ids; the last is filled with PADDING
    text_bytes: int  # 0 for tokenized data

    @cached_property
    def targets(self) -> int:
        return _targets_in(self.sequences[:, 1:])


def _targets_in(ids: Ids) -> int:
    return int(np.count_nonzero((ids >= 0) & (ids < NOT_A_TARGET)))


def stretches_of(shards: Iterable[Rows]) -> Iterator[Stretch]:
    for rows in shards:
        for start, end, size in zip(rows.offsets, rows.offsets[1:], rows.text_bytes, strict=False):
            yield rows.ids[start:end], int(size)


def spread_stretches(
    source: PlannedSource, shards: Sequence[Rows], room_bytes: int, room_tokens: int
) -> Iterator[Stretch]:
    """In order if there is room for all, and else so that the first ones come from all over the shards."""
    tokens = sum(len(rows.ids) for rows in shards)
    size = sum(int(rows.text_bytes.sum()) for rows in shards)
    if source.tokenized or source.examples:
        size = tokens * BYTES_PER_TOKEN
    if size <= room_bytes and tokens < room_tokens:
        yield from stretches_of(shards)
        return
    starts = np.cumsum([0, *(len(rows.text_bytes) for rows in shards)])
    for place in spread_order(int(starts[-1])):
        number = int(np.searchsorted(starts, place, side="right")) - 1
        rows = shards[number]
        row = place - starts[number]
        ids = rows.ids[rows.offsets[row] : rows.offsets[row + 1]]
        is_filler = source.examples and len(ids) == 1  # It ends a source, and would shift the rows after it.
        if not is_filler:
            yield ids, int(rows.text_bytes[row])


def part_of(held_out: Iterable[Stretch], test_part: float, *, for_test: bool) -> Iterator[Stretch]:
    """For preparations 1 and 2. The second piece is the test's first, so a small source has both."""
    for index, stretch in enumerate(held_out):
        if (math.ceil(index * test_part) > math.ceil((index - 1) * test_part)) == for_test:
            yield stretch


def scored_set(
    source: PlannedSource,
    stretches: Iterable[Stretch],
    eos_id: int | None,
    seq_len: int,
    room_bytes: int,
    max_sequences: int,
) -> ValidationSet:
    # A leading end token lets the first real token be predicted, and so paid for.
    chunks = [np.array([] if source.tokenized or source.examples else [eos_id], np.int64)]
    room_tokens = max_sequences * seq_len + 1 - len(chunks[0])
    text_bytes = 0
    for ids, size in stretches:
        if room_bytes <= 0 or room_tokens <= 0:
            break
        chunks.append(ids[:room_tokens])
        is_cut = len(ids) > room_tokens
        text_bytes += size * _targets_in(chunks[-1]) // max(1, _targets_in(ids)) if is_cut else size
        room_bytes -= len(ids) * BYTES_PER_TOKEN if source.tokenized or source.examples else size
        room_tokens -= len(ids)
    return ValidationSet(source.name, _sequences(np.concatenate(chunks), seq_len), text_bytes)


def _sequences(ids: Ids, seq_len: int) -> Ids:
    count = -(-max(0, len(ids) - 1) // seq_len)
    padded = np.full(max(count, 1) * seq_len + 1, PADDING, np.int64)
    padded[: len(ids)] = ids
    return sliding_window_view(padded, seq_len + 1)[::seq_len][:count].copy()
