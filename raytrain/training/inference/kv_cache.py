"""A KV cache that is written in place. transformers' own is copied whole for each token and each lost row."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicLayer


def in_place_cache(layers: int, rows: int, columns: int) -> Cache:
    """It never has more rows or columns than these."""
    return Cache(layers=[_InPlaceLayer(rows, columns) for _ in range(layers)])


class _InPlaceLayer(DynamicLayer):
    """Its keys and values are views of one buffer, of (2, rows, heads, columns, width)."""

    _buffer: Tensor

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._rows = rows
        self._columns = columns

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """The states may be those of the first rows only. The others get zeros, as their padding."""
        start = self.get_seq_length()
        rows, heads, count, width = key_states.shape
        end = start + count
        if not self.is_initialized:
            # Under autocast the keys may be wider than the values, and neither is to be rounded.
            self._buffer = key_states.new_empty(2, self._rows, heads, self._columns, width)
            self.is_initialized = True
        self._buffer[0, :rows, :, start:end] = key_states
        self._buffer[1, :rows, :, start:end] = value_states
        if rows < self._rows:
            self._buffer[:, rows:, :, start:end] = 0
        keys, values = self._expose(end)
        return keys[:rows], values[:rows].to(value_states.dtype)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Only the rows that change their place are copied."""
        self._rows = len(beam_idx)
        columns = self.get_seq_length()
        moved = (beam_idx != torch.arange(self._rows, device=beam_idx.device)).nonzero()[:, 0]
        written = self._buffer[:, :, :, :columns]
        written[:, moved] = written[:, beam_idx[moved]]
        self._buffer = self._buffer[:, : self._rows]
        self._expose(columns)

    def _expose(self, columns: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = self._buffer[:, :, :, :columns]
        return self.keys, self.values
