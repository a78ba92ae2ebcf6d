"""What a build has put on each side, as text. It is for the `bytes` tokenizer."""

from typing import NamedTuple

import numpy as np

from raytrain.data.cache.index import shard_path
from raytrain.data.cache.shards import map_shard
from raytrain.data.loading.scoring import stretches_of
from raytrain.types.token_flags import ID_BITS

END = 256


class Sides(NamedTuple):
    trained: list[str]  # its documents
    validation: list[str]  # its documents and stripes
    test: list[str]


def text_of(ids):
    ids = np.asarray(ids).ravel()
    ids = ids[ids >= 0].astype(np.int64) & ID_BITS
    return np.where(ids == END, 1, ids).astype(np.uint8).tobytes().decode(errors="replace")


def _pieces(cache, sources, side):
    for source in sources:
        for number in range(len(cache.layout(source.key).shards)):
            shard = map_shard(shard_path(cache.root, source.key, number), None)
            yield from (text_of(ids) for ids, _ in stretches_of([getattr(shard, side)]))


def sides_of(cache, pinned):
    plan = pinned.plan
    trained = "".join(_pieces(cache, plan.sources, "train")).split("\x01")[:-1]
    validation = [*_pieces(cache, plan.sources, "validation"), *_pieces(cache, plan.validation, "train")]
    test = [*_pieces(cache, plan.sources, "test"), *_pieces(cache, plan.test, "train")]
    return Sides(trained, *([text.removesuffix("\x01") for text in texts] for texts in (validation, test)))


def counts_of(cache, pinned):
    return [cache.layout(source.key).counts for source in pinned.plan.sources]
