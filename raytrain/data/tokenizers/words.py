"""The fast way for tokenizers that never look across words: each distinct word is tokenized once."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

Ids = np.ndarray[Any, Any]


@lru_cache(maxsize=2)
def can_go_by_words(definition: str) -> bool:
    parts = json.loads(definition)
    splitter = parts.get("pre_tokenizer") or {}
    *before, last = splitter.get("pretokenizers") or [splitter]
    return bool(
        parts["model"].get("type") == "BPE"
        and parts.get("normalizer") in (None, {"type": "NFC"})
        and all(step["type"] == "Digits" for step in before)
        and last.get("type") == "ByteLevel"
        and last.get("use_regex", True)
        and not last["add_prefix_space"]
        and not any(
            token["rstrip"] or token["single_word"] or re.search(r"\S[ \n]", token["content"])
            for token in parts["added_tokens"]
        )
    )


def tokenize_by_words(
    texts: Sequence[str], tokenize: Callable[[list[str]], Iterable[list[int]]]
) -> list[Ids]:
    encoded = [text.encode() for text in texts]
    text_starts = np.cumsum([0, *map(len, encoded)])
    data = np.frombuffer(b"".join(encoded), np.uint8)
    is_start = np.zeros(len(data) + 1, bool)
    is_gap = (data[1:] == ord(" ")) | (data[1:] == ord("\n"))
    is_start[1:-1] = is_gap & (data[:-1] > ord(" ")) & (data[:-1] < 0x7F)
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
