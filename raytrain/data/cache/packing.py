"""Examples, packed whole into rows of `seq_len` flagged ids. A row is then read like any stretch of text."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer

from raytrain.data.cache.shards import EncodedShard, Ids, encode_shard
from raytrain.data.sources.pieces import Piece
from raytrain.data.tokenizers.chat import Renderer, Span
from raytrain.data.tokenizers.store import StoredTokenizer
from raytrain.types.token_flags import NOT_A_TARGET, STARTS_EXAMPLE

FILLER = NOT_A_TARGET | STARTS_EXAMPLE


class _Marked(NamedTuple):
    ids: Ids
    answer_bytes: int
    is_cut: bool


def encode_examples(
    tokenizer: StoredTokenizer, pieces: Sequence[Piece], seq_len: int, ends_source: bool
) -> EncodedShard:
    render, backend = Renderer(tokenizer), Tokenizer.from_str(tokenizer.definition)
    rows, sizes, held_out, cut = [], [], [], 0
    for is_held in (False, True):
        rendered = (render(piece.example) for piece in pieces if piece.example and piece.held_out == is_held)
        examples = [
            _mark(backend.encode(text, add_special_tokens=False), text, spans, seq_len)
            for text, spans in rendered
        ]
        cut += sum(example.is_cut for example in examples)
        for row in _pack([each for each in examples if (each.ids < NOT_A_TARGET).any()], seq_len):
            ids = np.concatenate([example.ids for example in row])
            rows.append(np.pad(ids, (0, seq_len - len(ids)), constant_values=FILLER))
            sizes.append(sum(example.answer_bytes for example in row))
            held_out.append(is_held)
    if ends_source:  # a sample is one id longer than its row
        rows, sizes, held_out = [*rows, np.array([FILLER], np.uint32)], [*sizes, 0], [*held_out, False]
    shard = encode_shard(rows, sizes, held_out, flagged=True)
    return replace(shard, info=replace(shard.info, cut_examples=cut))


def _mark(encoding: Encoding, text: str, answers: list[Span], seq_len: int) -> _Marked:
    ids = np.array(encoding.ids[:seq_len], np.uint32)
    starts, ends = np.array(encoding.offsets[:seq_len], np.int64).reshape(-1, 2).T
    is_answer, kept = np.zeros(len(ids), bool), int(ends.max(initial=0))
    for start, end in answers:
        is_answer |= (ends > start) & (starts < end)
    ids[~is_answer] |= np.uint32(NOT_A_TARGET)
    ids[:1] |= np.uint32(FILLER)
    size = sum(len(text[start : min(end, kept)].encode()) for start, end in answers)
    return _Marked(ids, size, len(encoding) > seq_len)


def _pack(examples: list[_Marked], seq_len: int) -> list[list[_Marked]]:
    """Each goes into the fullest row that has room for it. Taken in order, rows are not sorted by length."""
    rows: list[list[_Marked]] = []
    rooms: list[tuple[int, int]] = []  # of each row, with its number
    for example in examples:
        place = bisect_left(rooms, (len(example.ids), 0))
        room, number = rooms.pop(place) if place < len(rooms) else (seq_len, len(rows))
        if number == len(rows):
            rows.append([])
        rows[number].append(example)
        insort(rooms, (room - len(example.ids), number))
    return rows
