"""Turns one shard's pieces into its file. This is the work that runs as parallel tasks."""

from collections import Counter
from typing import Any

import numpy as np

from raytrain.data.cache.cutting import Cut
from raytrain.data.cache.documents import document_of
from raytrain.data.cache.entries import CacheEntrySpec, Transform
from raytrain.data.cache.packing import mark_examples, packed_rows
from raytrain.data.cache.shards import EncodedShard, Ids, ShardReport, encode_shard
from raytrain.data.cache.transforms import transformed
from raytrain.data.sources.notes import Note, tally_of
from raytrain.data.tokenizers.store import StoredTokenizer
from raytrain.data.tokenizers.text import encoder_of
from raytrain.types.token_flags import NOT_A_TARGET

OPENING_TOKENS = 200


def encode_cut(
    cut: Cut, tokenizer: StoredTokenizer | None, row_length: int | None, preparation: int
) -> EncodedShard:
    """`tokenizer` is None for tokenized data, and `row_length` for text."""
    pieces = cut.pieces
    sides = [piece.side for piece in pieces]
    if tokenizer is None:
        ids = [np.asarray(piece.content) for piece in pieces]
        return encode_shard(ids, [0] * len(pieces), sides, report=ShardReport(counts={**cut.counts}))
    notes = Counter(cut.notes)
    if row_length:
        examples = mark_examples(tokenizer, pieces, row_length, preparation, notes)
        report = _report(cut, tokenizer, [example.ids for example in examples], notes)
        rows, sizes, sides = packed_rows(examples, sides, row_length, ends_source=not cut.following)
        too_long = sum(example.is_cut for example in examples)
        return encode_shard(rows, sizes, sides, flagged=True, cut_examples=too_long, report=report)
    encoder = encoder_of(tokenizer)
    texts = [str(piece.content) for piece in pieces]
    ids = encoder.piece_ids(pieces, preparation)
    report = _report(cut, tokenizer, ids, notes + encoder.losses(texts, ids))
    return encode_shard(ids, [len(text.encode()) for text in texts], sides, report=report)


def encode_transformed_cut(
    cut: Cut, tokenizer: StoredTokenizer, preparation: int, transform: Transform
) -> EncodedShard:
    """It runs the spec's own code, so the service gives it a process of its own."""
    encoder = encoder_of(tokenizer)
    texts = [str(piece.content) for piece in cut.pieces]
    plain = encoder.piece_ids(cut.pieces, preparation)
    ids = transformed(transform, tokenizer, cut.number, cut.pieces, plain)
    report = _report(cut, tokenizer, ids, Counter(cut.notes) + encoder.losses(texts, plain))
    sizes = [len(text.encode()) for text in texts]
    return encode_shard(ids, sizes, [piece.side for piece in cut.pieces], flagged=True, report=report)


def task_for(cut: Cut, entry: CacheEntrySpec, tokenizer: StoredTokenizer | None) -> tuple[Any, ...]:
    """The function that encodes an entry's cut, and its arguments."""
    if entry.transform:
        return encode_transformed_cut, cut, tokenizer, entry.corpus.preparation, entry.transform
    return encode_cut, cut, tokenizer, entry.row_length, entry.corpus.preparation


def _report(cut: Cut, tokenizer: StoredTokenizer, encoded: list[Ids], notes: Counter[Note]) -> ShardReport:
    trained = (ids for ids, piece in zip(encoded, cut.pieces, strict=True) if not piece.held_out)
    first = None if cut.number else next(trained, None)
    opening = "" if first is None else _opening(first, tokenizer)
    return ShardReport(tally_of(notes), opening, {**cut.counts})


def _opening(ids: Ids, tokenizer: StoredTokenizer) -> str:
    if len(ids) <= OPENING_TOKENS:
        return document_of(ids, encoder_of(tokenizer).decode).marked
    # A long prompt would hide the answer.
    start = max(0, int((ids < NOT_A_TARGET).argmax()) - OPENING_TOKENS // 2)
    shown = document_of(ids[start : start + OPENING_TOKENS], encoder_of(tokenizer).decode).marked
    return f"{'…' * (start > 0)}{shown}{'…' * (start + OPENING_TOKENS < len(ids))}"
