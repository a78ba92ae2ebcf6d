"""A KV cache that is written in place. transformers' own is copied whole for each token and each lost row."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicLayer

SPARE_COLUMNS = 32


def in_place_cache() -> Cache:
    return Cache(layer_class_to_replicate=_InPlaceLayer)


class _InPlaceLayer(DynamicLayer):
    """Its keys and values are views of one buffer, of (2, rows, heads, columns, width)."""

    _buffer: Tensor

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        rows, heads, count, width = key_states.shape
        end = start + count
        if not start or end > self._buffer.shape[3]:
            # Under autocast the keys may be wider than the values, and neither is to be rounded.
            larger = key_states.new_empty(2, rows, heads, end + SPARE_COLUMNS, width)
            if start:
                larger[:, :, :, :start] = self._buffer[:, :, :, :start]
            self._buffer = larger
            self.is_initialized = True
        self._buffer[0, :, :, start:end] = key_states
        self._buffer[1, :, :, start:end] = value_states
        keys, values = self._expose(end)
        return keys, values.to(value_states.dtype)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Where rows are lost, only those that change their place are copied."""
        rows = len(beam_idx)
        if rows > self._buffer.shape[1]:
            self._buffer = self._buffer[:, beam_idx]
        else:
            moved = (beam_idx != torch.arange(rows, device=beam_idx.device)).nonzero()[:, 0]
            self._buffer[:, moved] = self._buffer[:, beam_idx[moved]]
            self._buffer = self._buffer[:, :rows]
        self._expose(self.get_seq_length())

    def _expose(self, columns: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = self._buffer[:, :, :, :columns]
        return self.keys, self.values
