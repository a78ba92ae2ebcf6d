"""The log-probabilities of a prompt's tokens and of generated ones, each with its likeliest alternatives."""

import time
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from raytrain.errors import BadInput
from raytrain.training.inference.detokenizer import REPLACEMENT
from raytrain.training.inference.likelihoods import MAX_LOGITS
from raytrain.training.models.exported import is_a_known_family
from raytrain.types.inference import ScoredToken


class TokenScorer:
    def __init__(self, tokenizer: Tokenizer, alternatives: int) -> None:
        self._tokenizer = tokenizer
        self._alternatives = alternatives
        # A token is decoded after this text, because some tokenizers drop a space at the start.
        self._lead_ids = tokenizer.encode("a", add_special_tokens=False).ids
        self._lead = tokenizer.decode(self._lead_ids, skip_special_tokens=False)
        self._text_of = lru_cache(maxsize=None)(self._decode)

    def scored(self, logits: Tensor, tokens: Sequence[int], offsets: Sequence[int]) -> list[ScoredToken]:
        """`logits` has a row for each token: the one that predicts it."""
        logprobs = logits.float().log_softmax(1)
        own = logprobs.gather(1, torch.tensor(tokens)[:, None])[:, 0].tolist()
        values, ids = logprobs.topk(min(self._alternatives, logprobs.shape[1]))
        likeliest = [
            list(zip(map(self._text_of, row_ids), row_values, strict=True))
            for row_ids, row_values in zip(ids.tolist(), values.tolist(), strict=True)
        ]
        return list(map(ScoredToken, map(self._text_of, tokens), offsets, own, likeliest))

    def of_prompt(
        self, model: Any, ids: list[int], offsets: list[int], window: int, deadline: float
    ) -> list[ScoredToken]:
        """Nothing predicts the first token, so it has no log-probability."""
        scored = [ScoredToken(self._text_of(ids[0]), offsets[0])]
        for logits in _logits_of(model, ids, window):
            if time.monotonic() > deadline:
                raise BadInput(f"scoring this prompt of {len(ids):,} tokens takes too long: send it in parts")
            place = slice(len(scored), len(scored) + len(logits))
            scored += self.scored(logits, ids[place], offsets[place])
        return scored

    def _decode(self, token: int) -> str:
        """A token that holds a part of a character goes by its name in the vocabulary."""
        text: str = self._tokenizer.decode([*self._lead_ids, token], skip_special_tokens=False)
        text = text.removeprefix(self._lead)
        if text and REPLACEMENT not in text:
            return text
        return str(self._tokenizer.id_to_token(token) or f"<{token}>")


@torch.no_grad()
def _logits_of(model: Any, ids: list[int], window: int) -> Iterator[Tensor]:
    """Yields the logits that predict all tokens but the first, in order and a few rows at a time.

    A long prompt's windows are counted from its end, so an answer there sees as much as in an evaluation.
    """
    rows = max(1, MAX_LOGITS["cpu"] // model.config.get_text_config().vocab_size)
    for end in reversed(range(len(ids) - 1, 0, -window)):
        inputs = torch.tensor([ids[max(0, end - window) : end]])
        if is_a_known_family(model):
            states = model.base_model(inputs, use_cache=False).last_hidden_state[0]
            yield from map(model.get_output_embeddings(), states.split(rows))
        else:
            yield from model(inputs).logits[0].split(rows)
