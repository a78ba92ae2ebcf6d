"""Gives each example of packed rows a row of its own, for a model that cannot tell them apart."""

from collections.abc import Collection, Iterator, Sequence
from inspect import Parameter, signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from raytrain.spec.families import FAMILIES

PACKING_ARGUMENTS = {"position_ids", "attention_mask"}


class Bucket(NamedTuple):
    """Examples of similar lengths. Padding follows an example, where a causal model does not look."""

    ids: Tensor  # (examples, length)
    is_token: Tensor  # of the same shape, and false for padding
    places: Tensor  # of those tokens, in the flattened packed rows


def takes(model: nn.Module, arguments: Collection[str]) -> bool:
    parameters = signature(model.forward).parameters
    takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in parameters.values())
    return takes_any or all(name in parameters for name in arguments)


def takes_packed_rows(model: nn.Module) -> bool:
    """transformers' other architectures take a mask, but may read it as one of padding, or ignore it."""
    if isinstance(model, PreTrainedModel) and type(model).__module__.startswith("transformers."):
        return model.config.model_type in FAMILIES
    return takes(model, PACKING_ARGUMENTS)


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


def packed_again(outputs: Sequence[Any], buckets: Sequence[Bucket], shape: torch.Size) -> Any:
    """One output of each bucket, as the packed rows would have given it. None unless it is per token."""
    if all(isinstance(output, tuple | list) for output in outputs):
        layers = tuple(packed_again(layer, buckets, shape) for layer in zip(*outputs, strict=True))
        return None if any(layer is None for layer in layers) else layers
    pairs = list(zip(outputs, buckets, strict=True))
    if not all(
        isinstance(output, Tensor) and output.shape[:2] == bucket.ids.shape for output, bucket in pairs
    ):
        return None
    order = torch.cat([bucket.places for bucket in buckets]).argsort()
    return torch.cat([output[bucket.is_token] for output, bucket in pairs])[order].unflatten(0, shape)
