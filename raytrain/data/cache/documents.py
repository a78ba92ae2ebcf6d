"""Flagged ids as text again, to show what a model sees and what it learns."""

from collections.abc import Callable, Iterable
from itertools import pairwise

import numpy as np

from raytrain.data.cache.shards import Ids
from raytrain.types.previews import Document, Stretch
from raytrain.types.token_flags import ID_BITS, NOT_A_TARGET, STARTS_EXAMPLE

_LEAD_TOKENS = 8


def document_of(flagged: Ids, decode: Callable[[Iterable[int]], str]) -> Document:
    ids = (flagged & ID_BITS).tolist()
    has_loss = flagged < NOT_A_TARGET
    edges = [0, *(np.flatnonzero(np.diff(has_loss)) + 1).tolist(), len(ids)]
    stretches = []
    for start, end in pairwise(edges if ids else []):
        # Decoded after its neighbours, because some tokenizers drop a space at the start of a text.
        lead = max(0, start - _LEAD_TOKENS)
        before = decode(ids[lead:start])
        text = decode(ids[lead:end])
        text = text[len(before) :] if text.startswith(before) else decode(ids[start:end])
        stretches.append(Stretch(text, bool(has_loss[start])))
    trained = "".join(each.text for each in stretches if each.has_loss)
    return Document(decode(ids), ids, trained, stretches)


def sides_of(flagged: Ids) -> list[Ids]:
    """An example alone, or the chosen and the rejected side of a pair."""
    return np.split(flagged, np.flatnonzero(flagged & STARTS_EXAMPLE)[1:])
