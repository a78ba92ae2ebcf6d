"""Turns one shard's pieces into its file. This is the work that runs as parallel tasks."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from raytrain.data.cache.shards import EncodedShard, Ids, encode_shard
from raytrain.data.sources.pieces import Piece
from raytrain.data.tokenizers.store import END_OF_TEXT, StoredTokenizer, bytes_tokenizer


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


BATCH_CHARS = 2**17  # the tokenizer holds about 100 bytes for each token of a batch
TEXT_OVERHEAD_CHARS = 16


def encode_tokenized(pieces: Sequence[Piece]) -> EncodedShard:
    ids = [np.asarray(piece.content) for piece in pieces]
    return encode_shard(ids, [0] * len(ids), [piece.held_out for piece in pieces])


def encode_text(tokenizer: StoredTokenizer, pieces: Sequence[Piece]) -> EncodedShard:
    texts = [str(piece.content) for piece in pieces]
    is_bytes = tokenizer.definition == bytes_tokenizer().definition
    encoded = _bytes_as_ids(texts, tokenizer.eos_id) if is_bytes else _tokenize(texts, tokenizer.definition)
    end = np.array([tokenizer.eos_id], np.uint32)
    ids = [
        np.concatenate([tokens, end]) if piece.ends_document else tokens
        for tokens, piece in zip(encoded, pieces, strict=True)
    ]
    return encode_shard(ids, [len(text.encode()) for text in texts], [piece.held_out for piece in pieces])


@lru_cache(maxsize=2)
def _parsed(definition: str) -> Tokenizer:
    return Tokenizer.from_str(definition)


def _tokenize(texts: list[str], definition: str) -> Iterable[Ids]:
    if can_go_by_words(definition):
        return tokenize_by_words(texts, partial(_in_batches, definition))
    return (np.array(ids, np.uint32) for ids in _in_batches(definition, texts))


def _in_batches(definition: str, texts: list[str]) -> Iterator[list[int]]:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # one core for each task
    tokenizer = _parsed(definition)
    start = chars = 0
    for end, text in enumerate(texts, start=1):
        chars += len(text) + TEXT_OVERHEAD_CHARS
        if chars >= BATCH_CHARS or end == len(texts):
            for encoding in tokenizer.encode_batch_fast(texts[start:end], add_special_tokens=False):
                yield encoding.ids
            start, chars = end, 0


def _bytes_as_ids(texts: list[str], eos_id: int) -> Iterator[Ids]:
    for text in texts:
        # 0xFF is in no UTF-8, so it can stand for the end token.
        raw = np.frombuffer(text.encode().replace(END_OF_TEXT.encode(), b"\xff"), np.uint8)
        yield np.where(raw == 0xFF, np.uint32(eos_id), raw)
