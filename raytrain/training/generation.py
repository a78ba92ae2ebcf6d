"""Tokens from a model, one at a time. It draws from a generator of its own, never from the training's."""

from collections.abc import Iterator, Sequence
from inspect import signature
from typing import Any

import torch
from transformers import DynamicCache

TOP_K = 50


def next_ids(
    model: Any, prompt: Sequence[int], vocab: int, eos_id: int, temperature: float, seed: int | None
) -> Iterator[int]:
    """Until the end token, which is never the first. A temperature of 0 always takes the likeliest."""
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if seed is None else seed)
    ids = list(prompt) or [eos_id]
    first_new, context, cache = len(ids), model.config.max_position_embeddings, None
    cache_name = (
        "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
    )  # by version
    while True:
        # Small models know only the positions that they trained on, so the window slides.
        unseen = ids[-1:]
        if cache is None or cache.get_seq_length() >= context:
            unseen, cache = ids[-context if cache is None else -(context + 1) // 2 :], DynamicCache()
        with torch.no_grad():
            output = model(
                torch.tensor([unseen], device=model.device), logits_to_keep=1, **{cache_name: cache}
            )
        logits = output.logits[0, -1, :vocab].float().cpu()
        if len(ids) == first_new:
            logits[eos_id] = -torch.inf
        ids.append(_choose(logits, temperature, generator))
        if ids[-1] == eos_id:
            return
        yield ids[-1]


def _choose(logits: torch.Tensor, temperature: float, generator: torch.Generator) -> int:
    if temperature < 1e-4:
        return int(logits.argmax())
    likeliest, ids = logits.topk(min(TOP_K, len(logits)))
    return int(ids[torch.multinomial((likeliest / temperature).softmax(-1), 1, generator=generator)])
