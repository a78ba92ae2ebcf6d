"""Examples, packed whole into rows of `seq_len` flagged ids. A row is then read like any stretch of text."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer

from raytrain.data.cache.shards import Ids
from raytrain.data.sources.notes import Note
from raytrain.data.sources.pieces import Example, Piece, Side
from raytrain.data.tokenizers.answers import finder_of
from raytrain.data.tokenizers.chat import Span
from raytrain.data.tokenizers.store import StoredTokenizer
from raytrain.data.tokenizers.text import encoder_of
from raytrain.data.tokenizers.version1 import Renderer
from raytrain.types.token_flags import ID_BITS, NOT_A_TARGET, STARTS_EXAMPLE

FILLER = NOT_A_TARGET | STARTS_EXAMPLE
_JOINED = Note(
    "an answer's first token holds the end of its prompt, which is tokenized otherwise when it stands alone. "
    "Move the prompt's last space to the answer",
    "answer",
)
_UNPROMPTED = Note("an example has no prompt, so its first token has no loss", "example")
_LONG_PAIR = Note("the two sides of a pair do not fit train.seq_len together, so it is left out", "pair")
_SAME_TOKENS = Note("the two answers of a pair come to the same tokens, so it is left out", "pair")


class Marked(NamedTuple):
    ids: Ids
    answer_bytes: int
    is_cut: bool


def mark_examples(
    tokenizer: StoredTokenizer, pieces: Sequence[Piece], seq_len: int, preparation: int, notes: Counter[Note]
) -> list[Marked]:
    examples = [piece.example for piece in pieces if piece.example]
    if preparation == 1:
        render = Renderer(tokenizer)
        backend = Tokenizer.from_str(tokenizer.definition)
        return [
            _mark(backend.encode(text, add_special_tokens=False), text, spans, seq_len)
            for text, spans in map(render, examples)
        ]
    marked = _mark_sides(tokenizer, [side for each in examples for side in each.sides], seq_len, notes)
    if examples and examples[0].rejected:
        return [_pair(*sides, seq_len, notes) for sides in zip(marked[::2], marked[1::2], strict=True)]
    return marked


def _mark_sides(
    tokenizer: StoredTokenizer, examples: Sequence[Example], seq_len: int, notes: Counter[Note]
) -> list[Marked]:
    finder = finder_of(tokenizer)
    encoder = encoder_of(tokenizer)
    marked = []
    texts = []
    for example in examples:
        text, spans = finder.find(example, notes)
        encoding = encoder.backend.encode(text, add_special_tokens=False)
        leading = _leading_ids(tokenizer, example)
        leading = [] if leading and encoding.ids[: len(leading)] == leading else leading
        notes[_UNPROMPTED] += not leading and spans[0][0] == 0
        notes[_JOINED] += sum(_is_inside_a_token(encoding, start) for start, _ in spans)
        marked.append(_mark(encoding, text, spans, seq_len, leading))
        texts.append(text)
    notes.update(encoder.losses(texts, [example.ids & ID_BITS for example in marked]))
    return marked


def _leading_ids(tokenizer: StoredTokenizer, example: Example) -> list[int]:
    """A template writes its own."""
    return [] if tokenizer.chat_template and not example.is_verbatim else encoder_of(tokenizer).leading_ids


def _pair(chosen: Marked, rejected: Marked, seq_len: int, notes: Counter[Note]) -> Marked:
    """The two sides lie next to each other in one row. They are never cut, since their ends may decide."""
    ids = np.concatenate([chosen.ids, rejected.ids])
    if len(ids) > seq_len:
        notes[_LONG_PAIR] += 1
    elif np.array_equal(chosen.ids, rejected.ids):
        notes[_SAME_TOKENS] += 1
    else:
        return Marked(ids, chosen.answer_bytes + rejected.answer_bytes, is_cut=False)
    return Marked(ids | np.uint32(NOT_A_TARGET), 0, is_cut=False)  # A row takes nothing without a target.


def longest_example(tokenizer: StoredTokenizer, pieces: Sequence[Piece], known: int) -> int:
    """Its tokens, or `known` if none has more. Those of a preference are those of both its sides."""
    finder = finder_of(tokenizer)
    encoder = encoder_of(tokenizer)
    longest = known
    for example in (piece.example for piece in pieces if piece.example):
        texts = [finder.find(side, Counter())[0] for side in example.sides]
        leading = len(texts) * len(_leading_ids(tokenizer, example))
        # A token has at least one byte, but for a space that a tokenizer puts at the start.
        if leading + sum(len(text.encode()) for text in texts) >= longest // 2:
            longest = max(longest, leading + sum(map(len, encoder.plain_ids(texts))))
    return longest


def _is_inside_a_token(encoding: Encoding, place: int) -> bool:
    token = encoding.char_to_token(place) if place else None
    return token is not None and token == encoding.char_to_token(place - 1)


def _mark(
    encoding: Encoding, text: str, answers: list[Span], seq_len: int, leading: Sequence[int] = ()
) -> Marked:
    ids = np.array([*leading, *encoding.ids[:seq_len]][:seq_len], np.uint32)
    offsets = [*[(0, 0)] * len(leading), *encoding.offsets[:seq_len]][:seq_len]
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    is_answer = np.zeros(len(ids), bool)
    kept = int(ends.max(initial=0))
    for start, end in answers:
        is_answer |= (ends > start) & (starts < end)
    ids[~is_answer] |= np.uint32(NOT_A_TARGET)
    ids[:1] |= np.uint32(FILLER)
    size = sum(len(text[start : min(end, kept)].encode()) for start, end in answers)
    return Marked(ids, size, len(leading) + len(encoding) > seq_len)


def packed_rows(
    examples: Sequence[Marked], sides: Sequence[Side], seq_len: int, *, ends_source: bool
) -> tuple[list[Ids], list[int], list[Side]]:
    """The rows, the bytes of their answers, and the side of each."""
    rows = []
    sizes = []
    row_sides = []
    for wanted in Side:
        alike = (example for example, side in zip(examples, sides, strict=True) if side is wanted)
        for row in _pack([each for each in alike if (each.ids < NOT_A_TARGET).any()], seq_len):
            ids = np.concatenate([example.ids for example in row])
            rows.append(np.pad(ids, (0, seq_len - len(ids)), constant_values=FILLER))
            sizes.append(sum(example.answer_bytes for example in row))
            row_sides.append(wanted)
    if ends_source:  # a sample is one id longer than its row
        return [*rows, np.array([FILLER], np.uint32)], [*sizes, 0], [*row_sides, Side.TRAINING]
    return rows, sizes, row_sides


def _pack(examples: list[Marked], seq_len: int) -> list[list[Marked]]:
    """Each goes into the fullest row that has room for it. Taken in order, rows are not sorted by length."""
    rows: list[list[Marked]] = []
    rooms: list[tuple[int, int]] = []  # of each row, with its number
    for example in examples:
        place = bisect_left(rooms, (len(example.ids), 0))
        room, number = rooms.pop(place) if place < len(rooms) else (seq_len, len(rows))
        if number == len(rows):
            rows.append([])
        rows[number].append(example)
        insort(rooms, (room - len(example.ids), number))
    return rows
