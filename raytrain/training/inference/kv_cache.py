"""A KV cache that is written in place. transformers' own is copied whole for each token and each lost row."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicLayer

SPARE_COLUMNS = 32


def in_place_cache(layers: int, rows: int) -> Cache:
    return Cache(layers=[_InPlaceLayer(rows) for _ in range(layers)])


class _InPlaceLayer(DynamicLayer):
    """Its keys and values are views of one buffer, of (2, rows, heads, columns, width)."""

    _buffer: Tensor

    def __init__(self, rows: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._rows = rows

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """The states may be those of the first rows only. The others get zeros, as their padding."""
        start = self.get_seq_length()
        rows, heads, count, width = key_states.shape
        end = start + count
        if not start or end > self._buffer.shape[3]:
            # Under autocast the keys may be wider than the values, and neither is to be rounded.
            larger = key_states.new_zeros(2, self._rows, heads, end + SPARE_COLUMNS, width)
            if start:
                larger[:, :, :, :start] = self._buffer[:, :, :, :start]
            self._buffer = larger
            self.is_initialized = True
        self._buffer[0, :rows, :, start:end] = key_states
        self._buffer[1, :rows, :, start:end] = value_states
        keys, values = self._expose(end)
        return keys[:rows], values[:rows].to(value_states.dtype)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Where rows are lost, only those that change their place are copied."""
        rows = len(beam_idx)
        if rows > self._rows:
            self._buffer = self._buffer[:, beam_idx]
        else:
            moved = (beam_idx != torch.arange(rows, device=beam_idx.device)).nonzero()[:, 0]
            self._buffer[:, moved] = self._buffer[:, beam_idx[moved]]
            self._buffer = self._buffer[:, :rows]
        self._rows = rows
        self._expose(self.get_seq_length())

    def _expose(self, columns: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = self._buffer[:, :, :, :columns]
        return self.keys, self.values
