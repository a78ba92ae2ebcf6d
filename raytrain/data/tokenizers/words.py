"""The fast way for tokenizers that never look across words: each distinct word is tokenized once."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from raytrain.utils.splits import SPLIT_PATTERN

Ids = np.ndarray[Any, Any]
Tokenize = Callable[[list[str]], Iterable[list[int]]]

_PLAIN_WORD = re.compile(
    r"[ \n][ \t\n!-~]*[!-~]"
)  # It may follow any other, and has a byte for each character.
_BEFORE_A_LINE_BREAK = " a"  # A word of its own, since punctuation might take the line break.
_WORDS_IN_A_RUN = 64


class WordEnds(NamedTuple):
    """For each byte, whether a word ends between it and a space, and between it and a line break."""

    before_a_space: Ids
    before_a_line_break: Ids


_PRINTABLE = np.array([ord(" ") < byte < 0x7F for byte in range(256)])
_ALPHANUMERIC = np.array([bytes([byte]).isalnum() for byte in range(256)])
_OWN_SPLIT = {"type": "Split", "pattern": {"Regex": SPLIT_PATTERN}, "behavior": "Isolated", "invert": False}


def word_ends_of(definition: str) -> WordEnds | None:
    """None for a tokenizer that may look across words."""
    parts = json.loads(definition)
    splitter = parts.get("pre_tokenizer") or {}
    *before, last = splitter.get("pretokenizers") or [splitter]
    has_tokens_across_words = any(
        token["rstrip"] or token["single_word"] or re.search(r"\S[ \n]", token["content"])
        for token in parts["added_tokens"]
    )
    if (
        parts["model"].get("type") != "BPE"
        or parts.get("normalizer") not in (None, {"type": "NFC"})
        or last.get("type") != "ByteLevel"
        or last["add_prefix_space"]
        or has_tokens_across_words
    ):
        return None
    if last.get("use_regex", True):
        return WordEnds(_PRINTABLE, _PRINTABLE) if all(step["type"] == "Digits" for step in before) else None
    # In raytrain's own split, punctuation takes the line breaks that follow it.
    return WordEnds(_PRINTABLE, _ALPHANUMERIC) if before == [_OWN_SPLIT] else None


def token_sizes(tokenizer: Tokenizer) -> Ids:
    """The bytes of each id's text. A byte-level vocabulary spells a byte as one character."""
    vocabulary = tokenizer.get_vocab()
    sizes = np.zeros(max(vocabulary.values()) + 1, np.int32)
    sizes[list(vocabulary.values())] = list(map(len, vocabulary))
    for number, added in tokenizer.get_added_tokens_decoder().items():
        sizes[number] = len(added.content.encode())
    return sizes


def tokenize_by_words(texts: Sequence[str], word_ends: WordEnds, tokenize: Tokenize, sizes: Ids) -> list[Ids]:
    encoded = [text.encode() for text in texts]
    text_starts = np.cumsum([0, *map(len, encoded)])
    data = np.frombuffer(b"".join(encoded), np.uint8)
    is_start = np.zeros(len(data) + 1, bool)
    for gap, is_an_end in ((" ", word_ends.before_a_space), ("\n", word_ends.before_a_line_break)):
        places = np.flatnonzero(data[1:] == ord(gap))
        is_start[places + 1] = is_an_end[data[places]]
    is_start[text_starts] = True
    starts = np.flatnonzero(is_start).astype(np.int32)
    count = len(starts) - 1
    words = pa.Array.from_buffers(pa.string(), count, [None, pa.py_buffer(starts), pa.py_buffer(data)])
    distinct = words.dictionary_encode()
    which = np.frombuffer(distinct.indices.buffers()[1] or b"", np.int32, count)

    table, table_starts, table_lengths = _table_of(distinct.dictionary.to_pylist(), tokenize, sizes)
    lengths = table_lengths[which]
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    positions = np.repeat(table_starts[which] - offsets[:-1], lengths) + np.arange(
        offsets[-1], dtype=np.int32
    )
    return np.split(table[positions], offsets[np.searchsorted(starts, text_starts[1:])])[:-1]


class _Table(NamedTuple):
    """Word i is `ids[starts[i] : starts[i] + lengths[i]]`."""

    ids: Ids
    starts: Ids
    lengths: Ids


def _table_of(words: list[str], tokenize: Tokenize, sizes: Ids) -> _Table:
    is_plain = np.array([_PLAIN_WORD.fullmatch(word) is not None for word in words], bool)
    plain = _in_runs(list(compress(words, is_plain)), tokenize, sizes)
    if plain is None:
        return _one_by_one(words, tokenize)
    others = _one_by_one(list(compress(words, ~is_plain)), tokenize)
    starts = np.empty(len(words), np.int32)
    starts[is_plain] = plain.starts
    starts[~is_plain] = others.starts + len(plain.ids)
    lengths = np.empty(len(words), np.int32)
    lengths[is_plain] = plain.lengths
    lengths[~is_plain] = others.lengths
    return _Table(np.concatenate([plain.ids, others.ids]), starts, lengths)


def _one_by_one(words: list[str], tokenize: Tokenize) -> _Table:
    ids: list[int] = []
    ends = [0]
    for each in tokenize(words):
        ids += each
        ends.append(len(ids))
    bounds = np.array(ends, np.int32)
    return _Table(np.array(ids, np.uint32), bounds[:-1], np.diff(bounds))


def _in_runs(words: list[str], tokenize: Tokenize, sizes: Ids) -> _Table | None:
    """Half of a call's time is the same for any text, so words go end to end, and are parted by their bytes.

    It is None if the tokens do not spell them, as where an added token takes the spaces before it.
    """
    spaced = [word if word[0] == " " else _BEFORE_A_LINE_BREAK + word for word in words]
    runs = [
        "".join(spaced[start : start + _WORDS_IN_A_RUN]) for start in range(0, len(spaced), _WORDS_IN_A_RUN)
    ]
    ids = _one_by_one(runs, tokenize).ids
    token_edges = np.concatenate([[0], np.cumsum(sizes[ids])])
    ends = np.cumsum(np.fromiter(map(len, spaced), np.int64, len(spaced)))
    if token_edges[-1] != sum(map(len, runs)):
        return None
    starts = np.searchsorted(token_edges, ends - np.fromiter(map(len, words), np.int64, len(words)))
    return _Table(ids, starts, np.searchsorted(token_edges, ends) - starts)
