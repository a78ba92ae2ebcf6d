"""Turns one shard's pieces into its file. This is the work that runs as parallel tasks."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial

import numpy as np
from tokenizers import Tokenizer

from raytrain.data.pieces import Piece
from raytrain.data.shards import EncodedShard, Ids, encode_shard
from raytrain.data.tokenizers import END_OF_TEXT, StoredTokenizer, bytes_tokenizer
from raytrain.data.words import can_go_by_words, tokenize_by_words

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
