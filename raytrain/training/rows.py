"""From rows of `seq_len + 1` marked ids to what a model takes. A negative id is padding."""

from typing import Any

import torch
from torch import Tensor

from raytrain.marks import ID_BITS, NOT_A_TARGET, STARTS_EXAMPLE

IGNORED = -1


def targets_of(rows: Tensor) -> Tensor:
    targets = rows[:, 1:].flatten().clamp(min=IGNORED)
    return targets.where(targets < NOT_A_TARGET, IGNORED)


def inputs_of(rows: Tensor, packed: bool) -> dict[str, Any]:
    """In packed rows, each example counts its positions from 0 and sees only itself."""
    marked = rows[:, :-1].clamp(min=0)
    inputs = {"input_ids": marked & ID_BITS, "use_cache": False}
    if not packed:
        return inputs
    places = torch.arange(marked.shape[1], device=rows.device)
    starts = places.where((marked & STARTS_EXAMPLE) > 0, 0).cummax(1).values
    sees = (starts[:, :, None] <= places) & (places <= places[:, None])
    return inputs | {"position_ids": places - starts, "attention_mask": sees[:, None]}
