"""The text that a new tokenizer learns from: a sample from all over what is trained on."""

import heapq
from collections.abc import Sequence
from dataclasses import replace

from xxhash import xxh3_64_intdigest

from raytrain.data.cache.cutting import cut_shards
from raytrain.data.cache.entries import CacheEntrySpec
from raytrain.data.selection.rules import Cleaning

SAMPLE_CHARS = 16 * 2**20
MIN_BLOCKS = 32  # that a sample comes from, where reading that many is not too slow
MAX_READ_SAMPLES = 8


def without_cleaning(entry: CacheEntrySpec) -> CacheEntrySpec:
    """Runs that differ only in their cleaning get one tokenizer, so that their losses can be compared."""
    if entry.selection is None:
        return entry
    return replace(entry, selection=replace(entry.selection, cleaning=Cleaning()))


def tokenizer_sample(entries: Sequence[CacheEntrySpec]) -> list[str]:
    texts = []
    for entry in entries:
        room = SAMPLE_CHARS // len(entries)
        texts += _sample_of(entry, room // 2 if entry.corpus.hub else room)
    return texts


def _sample_of(entry: CacheEntrySpec, room: int) -> list[str]:
    """Each piece draws a number, and those with the highest draws stay."""
    kept: list[tuple[int, str]] = []
    kept_chars = 0
    read_chars = 0
    count = 0
    for cut in cut_shards(entry):
        for piece in cut.pieces:
            if piece.held_out:
                continue
            text = str(piece.content)
            count += 1
            heapq.heappush(kept, (xxh3_64_intdigest(count.to_bytes(8)), text))
            kept_chars += len(text)
            while kept_chars - len(kept[0][1]) >= room:
                kept_chars -= len(heapq.heappop(kept)[1])
        read_chars += cut.length
        if cut.following and _has_read_enough(entry, read_chars / room, cut.following.part):
            break
    return [text for _, text in kept]


def _has_read_enough(entry: CacheEntrySpec, samples: float, blocks: int) -> bool:
    if entry.corpus.hub:
        return samples >= 1
    if entry.selection and entry.selection.blocks:
        return samples >= MAX_READ_SAMPLES or (samples >= 1 and blocks >= MIN_BLOCKS)
    return False  # It is read in its own order, which may be sorted, so only its end is enough.
