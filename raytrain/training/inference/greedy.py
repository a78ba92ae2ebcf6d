"""Greedy answers to many prompts, in batches. A row leaves its batch as soon as its answer ends."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from tokenizers import Tokenizer

from raytrain.evaluation.prompts import Request, Written, before_any_stop
from raytrain.training.devices import INFERENCE_LOCK
from raytrain.training.inference.decoders import Decoder, decoder_for
from raytrain.training.inference.generation import end_ids_of
from raytrain.training.inference.packed_weights import packed_weights
from raytrain.training.models.exported import autocast_for


class GreedyWriter:
    def __init__(self, model: Any, tokenizer: Tokenizer, eos_id: int, heartbeat: Callable[[], None]) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._heartbeat = heartbeat
        self._vocab = tokenizer.get_vocab_size()
        self._end_ids = end_ids_of(model, eos_id)
        added = tokenizer.get_added_tokens_decoder()
        self._special_tokens = {number: token.content for number, token in added.items() if token.special}

    @torch.no_grad()
    def write(self, requests: Sequence[Request]) -> list[Written]:
        with INFERENCE_LOCK, autocast_for(self._model):
            decoder = decoder_for(self._model)
        answers: dict[int, Written] = {}
        batches = list(_batches(requests, decoder))
        with packed_weights(self._model, rows=max(map(len, batches), default=1)):
            for numbers in batches:
                written = self._write_batch(decoder, [requests[number] for number in numbers])
                answers.update(zip(numbers, written, strict=True))
        return [answers[number] for number in range(len(requests))]

    def _write_batch(self, decoder: Decoder, batch: list[Request]) -> list[Written]:
        new_ids: list[list[int]] = [[] for _ in batch]
        answers: dict[int, Written] = {}
        active = list(range(len(batch)))
        kept: list[int] = []
        while active:
            self._heartbeat()
            with INFERENCE_LOCK, autocast_for(self._model):
                if kept:
                    logits = decoder.step(kept, [new_ids[number][-1] for number in active])
                else:
                    logits = decoder.start(batch)
                likeliest = logits[:, : self._vocab].max(1)
            choices = zip(likeliest.indices.tolist(), likeliest.values.isfinite().tolist(), strict=True)
            for number, (token, is_finite) in zip(active, choices, strict=True):
                new_ids[number].append(token)
                answer = (
                    self._ended(batch[number], new_ids[number]) if is_finite else Written("", False, False)
                )
                if answer:
                    answers[number] = answer
            kept = _without_gaps([row for row, number in enumerate(active) if number not in answers])
            active = [active[row] for row in kept]
        return [answers[number] for number in range(len(batch))]

    def _ended(self, request: Request, ids: list[int]) -> Written | None:
        """The answer, if these ids end it."""
        if ids[-1] in self._end_ids or self._special_tokens.get(ids[-1]) in request.stops:
            text = self._tokenizer.decode(ids[:-1])
            return Written(before_any_stop(text, request.stops), is_cut_off=False, is_finite=True)
        is_at_the_limit = len(ids) >= request.max_tokens
        if not (is_at_the_limit or self._may_have_stopped(ids, request.stops)):
            return None
        text = self._tokenizer.decode(ids)
        answer = before_any_stop(text, request.stops)
        if answer == text and not is_at_the_limit:
            return None
        return Written(answer, is_cut_off=answer == text, is_finite=True)

    def _may_have_stopped(self, ids: list[int], stops: Sequence[str]) -> bool:
        """Only the newest ids are decoded. A stop has at most one for each of its bytes."""
        if not stops:
            return False
        newest = self._tokenizer.decode(ids[-1 - max(len(stop.encode()) for stop in stops) :])
        return any(stop in newest for stop in stops)


def _without_gaps(rows: list[int]) -> list[int]:
    """The last rows take the places of those that have left, so that no other row has to move."""
    staying = set(rows)
    last = (row for row in rows if row >= len(rows))
    return [row if row in staying else next(last) for row in range(len(rows))]


def _batches(requests: Sequence[Request], decoder: Decoder) -> Iterator[list[int]]:
    """The requests' numbers. Prompts of like length go together, so that little is padded."""
    order = sorted(range(len(requests)), key=lambda number: -len(requests[number].ids))
    most_new_tokens = max((request.max_tokens for request in requests), default=0)
    start = 0
    while start < len(order):
        longest = len(requests[order[start]].ids)
        batch = order[start : start + decoder.rows_for(longest, most_new_tokens)]
        if not decoder.takes_padding:
            batch = [number for number in batch if len(requests[number].ids) == longest]
        yield batch
        start += len(batch)
