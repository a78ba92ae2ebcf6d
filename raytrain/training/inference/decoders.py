"""The next token's logits for a batch of growing rows, by the fastest way that is right for the model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from inspect import signature
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from raytrain.evaluation.prompts import Request
from raytrain.spec.cost import kv_cache_budget
from raytrain.training.inference.kv_cache import in_place_cache
from raytrain.training.inference.likelihoods import BATCH_TOKENS, BATCH_TOKENS_WITH_LOGITS
from raytrain.training.models.custom_code import CustomModel, inner_of
from raytrain.training.models.exported import cache_argument_of, is_a_known_family, is_right_with_a_cache

MAX_ROWS = 256
PARTS_OF_A_PROMPT = 6  # More would compute less padding, but each reads all the weights.


class Decoder(ABC):
    takes_padding = True  # If not, the prompts of a batch have one length.

    def __init__(self, model: Any) -> None:
        self._model = model
        self._device = model.device

    @abstractmethod
    def rows_for(self, prompt_tokens: int, new_tokens: int) -> int:
        """How many such rows a batch may have."""

    @abstractmethod
    def start(self, batch: Sequence[Request]) -> Tensor:
        """The logits after each prompt. They come longest first."""

    @abstractmethod
    def step(self, kept: list[int], tokens: list[int]) -> Tensor:
        """Drops all rows but the kept ones, and returns the logits after one more token in each."""

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._device)


def decoder_for(model: Any) -> Decoder:
    if is_a_known_family(model):
        return _KnownFamily(model)
    has_a_cache = is_right_with_a_cache(model) if isinstance(model, CustomModel) else cache_argument_of(model)
    return _AnyWithACache(model) if has_a_cache else _WithoutACache(model)


class _WithoutACache(Decoder):
    """Each step computes every row anew. Padding goes on the right, where no earlier token sees it."""

    def rows_for(self, prompt_tokens: int, new_tokens: int) -> int:
        return max(1, BATCH_TOKENS_WITH_LOGITS // (prompt_tokens + new_tokens))

    def start(self, batch: Sequence[Request]) -> Tensor:
        self._rows = [request.ids for request in batch]
        return self._logits()

    def step(self, kept: list[int], tokens: list[int]) -> Tensor:
        self._rows = [[*self._rows[row], token] for row, token in zip(kept, tokens, strict=True)]
        return self._logits()

    def _logits(self) -> Tensor:
        width = max(map(len, self._rows))
        ids = self._tensor([row + [0] * (width - len(row)) for row in self._rows])
        logits: Tensor = self._model(ids).logits
        return logits[range(len(self._rows)), [len(row) - 1 for row in self._rows]]


class _WithACache(Decoder):
    """Padding goes before a prompt, so that all rows write their next token into the same column."""

    _cache: Any
    _is_token: Tensor  # for each row and each column of the cache

    def rows_for(self, prompt_tokens: int, new_tokens: int) -> int:
        config = self._model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
        width = (getattr(config, "num_key_value_heads", None) or heads) * head_width
        row_bytes = 2 * 4 * config.num_hidden_layers * width * (prompt_tokens + new_tokens)
        budget = kv_cache_budget(sum(weight.numel() for weight in self._model.parameters()))
        return max(1, min(MAX_ROWS, budget // row_bytes))

    def step(self, kept: list[int], tokens: list[int]) -> Tensor:
        if len(kept) < len(self._is_token):
            self._select(self._tensor(kept))
        ids = self._tensor(tokens)[:, None]
        return self._extend(ids, torch.ones_like(ids, dtype=torch.bool))

    def _select(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)
        self._is_token = self._is_token[rows]

    def _padded(self, prompts: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        """Their ids, and which of those are no padding."""
        width = max(map(len, prompts))
        ids = self._tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts])
        return ids.clamp(min=0), ids >= 0

    def _extend(self, ids: Tensor, is_token: Tensor) -> Tensor:
        self._is_token = torch.cat([self._is_token, is_token], 1)
        positions = (self._is_token.cumsum(1)[: len(ids), -ids.shape[1] :] - 1).clamp(min=0)
        return self._forward(ids, positions)

    @abstractmethod
    def _forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        """The logits after the last of these ids, which join the cache."""


class _AnyWithACache(_WithACache):
    """Any other model of transformers. A patched one may ignore the mask, so it gets no padding."""

    def __init__(self, model: Any) -> None:
        super().__init__(inner_of(model))
        self._arguments = signature(self._model.forward).parameters
        self.takes_padding = model is self._model and "position_ids" in self._arguments

    def rows_for(self, prompt_tokens: int, new_tokens: int) -> int:
        in_one_pass = max(1, BATCH_TOKENS[self._device.type] // prompt_tokens)
        return min(in_one_pass, super().rows_for(prompt_tokens, new_tokens))

    def start(self, batch: Sequence[Request]) -> Tensor:
        # The config names the layers that keep a window or a recurrent state.
        self._cache = DynamicCache(config=self._model.config if self.takes_padding else None)
        ids, is_token = self._padded([request.ids for request in batch])
        self._is_token = is_token[:, :0]
        return self._extend(ids, is_token)

    def _forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        options: dict[Any, Any] = {cache_argument_of(self._model): self._cache, "use_cache": True}
        if self.takes_padding:
            options |= {"attention_mask": self._is_token.long(), "position_ids": positions}
        if "logits_to_keep" in self._arguments:
            options["logits_to_keep"] = 1
        logits: Tensor = self._model(ids, **options).logits
        return logits[:, -1]


class _KnownFamily(_WithACache):
    """It takes any mask, so a start that all prompts share, such as a system prompt, is computed once."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._cache_argument = cache_argument_of(model)

    def start(self, batch: Sequence[Request]) -> Tensor:
        prompts = [request.ids for request in batch]
        # A sliding window goes by the column, so there no padding may lie between two tokens.
        shared = 0 if getattr(self._model.config, "sliding_window", None) else _shared_length(prompts)
        columns = len(prompts[0]) + max(request.max_tokens for request in batch)
        self._cache = in_place_cache(self._model.config.num_hidden_layers, len(batch), columns)
        self._is_token = torch.ones(1 if shared else len(batch), 0, dtype=torch.bool, device=self._device)
        if shared:
            self._read([prompts[0][:shared]])
            self._select(self._tensor([0] * len(batch)))
        return self._read([prompt[shared:] for prompt in prompts])

    def _read(self, prompts: Sequence[list[int]]) -> Tensor:
        """They come longest first, so each few columns are computed only for the rows that have begun."""
        ids, is_token = self._padded(prompts)
        width = ids.shape[1]
        parts = PARTS_OF_A_PROMPT if len(prompts[-1]) < 0.9 * width else 1
        columns = max(1, min(BATCH_TOKENS[self._device.type] // len(prompts), math.ceil(width / parts)))
        for start in range(0, width, columns):
            end = start + columns
            begun = sum(width - len(prompt) < end for prompt in prompts)
            logits = self._extend(ids[:begun, start:end], is_token[:, start:end])
        return logits

    def _forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        keys = torch.arange(self._is_token.shape[1], device=self._device)
        queries = keys[-ids.shape[1] :, None]
        # A token of padding attends to itself, since a row of the mask may not be empty.
        mask = (self._is_token[: len(ids), None, :] & (keys < queries)) | (keys == queries)
        options: dict[Any, Any] = {self._cache_argument: self._cache, "use_cache": True, "logits_to_keep": 1}
        logits: Tensor = self._model(
            ids, attention_mask=mask[:, None], position_ids=positions, **options
        ).logits
        return logits[:, -1]


def _shared_length(prompts: Sequence[list[int]]) -> int:
    """Each prompt keeps at least its last token for itself."""
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    return len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
