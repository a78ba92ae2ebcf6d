"""Tokens from a model, one at a time. It draws from a generator of its own, never from the training's."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import DynamicCache

from raytrain.data.tokenizers.store import leading_ids
from raytrain.training.devices import INFERENCE_LOCK
from raytrain.training.models.building import as_ids
from raytrain.training.models.exported import cache_argument_of, positions_of

TOP_K = 50


def prompt_ids(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """As a document begins in training: with the tokenizer's BOS, and without what it puts at the end."""
    leading = leading_ids(tokenizer)
    ids = list(tokenizer.encode(prompt, add_special_tokens=False).ids)
    return ids if ids[: len(leading)] == leading else leading + ids


def end_ids_of(model: Any, eos_id: int) -> set[int]:
    """The tokens that end a text or a turn."""
    in_the_config = getattr(model.config, "eos_token_id", None)
    return {eos_id, *as_ids(in_the_config), *as_ids(model.generation_config.eos_token_id)}


def next_ids(
    model: Any,
    prompt: Sequence[int],
    vocab: int,
    eos_id: int,
    temperature: float,
    seed: int | None,
    top_p: float = 1.0,
    on_logits: Callable[[torch.Tensor], None] = lambda _: None,
) -> Iterator[int]:
    """Until an end token, which is never the first. A temperature of 0 always takes the likeliest.

    `on_logits` gets the model's own logits before each draw.
    """
    stops = [each for each in end_ids_of(model, eos_id) if 0 <= each < vocab]
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if seed is None else seed)
    ids = list(prompt) or [eos_id]
    prompt_length = len(ids)
    predict = _Predictor(model)
    while True:
        with INFERENCE_LOCK:
            logits = predict(ids)
        on_logits(logits)
        logits = logits[:vocab].to("cpu", torch.float32, copy=True)
        if len(ids) == prompt_length:
            logits[stops] = -torch.inf
        ids.append(_choose(logits, temperature, top_p, generator))
        if ids[-1] in stops:
            return
        yield ids[-1]


class _Predictor:
    """The logits after some ids, which grow by one from call to call."""

    def __init__(self, model: Any) -> None:
        self._model = model.inner if getattr(model, "decodes_with_a_cache", False) else model
        self._context = positions_of(model)
        self._cache_argument = cache_argument_of(self._model)
        self._cache: DynamicCache | None = None

    @torch.no_grad()
    def __call__(self, ids: list[int]) -> torch.Tensor:
        # Small models know only the positions that they trained on, so the window slides.
        unseen = ids[-self._context :]
        options: dict[str, Any] = {}
        if self._cache_argument:
            if self._cache is None:
                self._cache = DynamicCache()
            elif self._cache.get_seq_length() >= self._context:  # A full cache starts anew, half full.
                unseen = ids[-(self._context + 1) // 2 :]
                self._cache = DynamicCache()
            else:
                unseen = ids[-1:]
            options = {self._cache_argument: self._cache, "logits_to_keep": 1}
        logits: torch.Tensor = self._model(
            torch.tensor([unseen], device=self._model.device), **options
        ).logits
        return logits[0, -1]


def _choose(logits: torch.Tensor, temperature: float, top_p: float, generator: torch.Generator) -> int:
    if temperature < 1e-4:
        return int(logits.argmax())
    likeliest, ids = logits.topk(min(TOP_K, len(logits)))
    chances = (likeliest / temperature).softmax(-1)
    if top_p < 1:
        chances[1:] *= chances.cumsum(0)[:-1] < top_p
    return int(ids[torch.multinomial(chances, 1, generator=generator)])
