"""The fast way for tokenizers that never look across words: each distinct word is tokenized once."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raytrain.utils.splits import SPLIT_PATTERN

Ids = np.ndarray[Any, Any]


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


def tokenize_by_words(
    texts: Sequence[str], word_ends: WordEnds, tokenize: Callable[[list[str]], Iterable[list[int]]]
) -> list[Ids]:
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

    table: list[int] = []
    ends = [0]
    for ids in tokenize(distinct.dictionary.to_pylist()):
        table += ids
        ends.append(len(table))
    bounds = np.array(ends, np.int32)
    lengths = np.diff(bounds)[which]
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    positions = np.repeat(bounds[which] - offsets[:-1], lengths) + np.arange(offsets[-1], dtype=np.int32)
    tokens = np.array(table, np.uint32)[positions]
    return np.split(tokens, offsets[np.searchsorted(starts, text_starts[1:])])[:-1]
