"""Gives each example of packed rows a row of its own, for a model that cannot tell them apart."""

from collections.abc import Iterator
from inspect import Parameter, signature
from typing import NamedTuple

import torch
from torch import Tensor, nn

PACKING_ARGUMENTS = {"position_ids", "attention_mask"}


class Bucket(NamedTuple):
    """Examples of similar lengths. Padding follows an example, where a causal model does not look."""

    ids: Tensor  # (examples, length)
    is_token: Tensor  # of the same shape, and false for padding
    places: Tensor  # of those tokens, in the flattened packed rows


def takes_packed_rows(model: nn.Module) -> bool:
    parameters = signature(model.forward).parameters
    takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in parameters.values())
    return takes_any or parameters.keys() >= PACKING_ARGUMENTS


def buckets_of(ids: Tensor, position_ids: Tensor) -> Iterator[Bucket]:
    """A bucket's lengths differ by less than a factor of two, so padding at most doubles the work."""
    flat_ids = ids.flatten()
    starts = (position_ids.flatten() == 0).nonzero()[:, 0]
    lengths = starts.diff(append=starts.new_tensor([len(flat_ids)]))
    magnitudes = lengths.float().log2().ceil()
    for magnitude in magnitudes.unique():
        is_chosen = magnitudes == magnitude
        columns = torch.arange(int(lengths[is_chosen].max()), device=ids.device)
        is_token = columns < lengths[is_chosen, None]
        places = starts[is_chosen, None] + columns
        padded = flat_ids[places.where(is_token, 0)].where(is_token, 0)
        yield Bucket(padded, is_token, places[is_token])
