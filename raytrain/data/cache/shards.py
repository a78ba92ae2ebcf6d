"""The shard file: Arrow IPC with a record batch each for training, validation and any test data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from raytrain.data.sources.notes import Tally
from raytrain.data.sources.pieces import Side
from raytrain.types.token_flags import ID_BITS

SHARD_VERSION = 2  # A shard without the test's batch is written as version 1, which it is.
Ids = np.ndarray[Any, Any]


@dataclass(frozen=True)
class ShardReport:
    """What a run's log tells of a shard."""

    notes: Tally = ()
    opening: str = ""  # of the source's first document, with the text that has a loss set off
    counts: dict[str, int] = field(default_factory=dict)  # of its documents, by their fate


@dataclass(frozen=True)
class ShardInfo:
    train_tokens: int
    validation_tokens: int  # with the test's
    text_bytes: int
    file_bytes: int
    max_id: int
    checksum: str
    cut_examples: int = 0  # that were longer than a row
    report: ShardReport = field(default_factory=ShardReport, compare=False)


@dataclass(frozen=True)
class EncodedShard:
    content: bytes
    info: ShardInfo


@dataclass(frozen=True)
class Rows:
    """Piece i is `ids[offsets[i]:offsets[i + 1]]`, and came from `text_bytes[i]` bytes of text."""

    ids: Ids
    offsets: Ids
    text_bytes: Ids


_NO_ROWS = Rows(np.empty(0, np.uint16), np.zeros(1, np.int32), np.empty(0, np.int32))


@dataclass(frozen=True)
class Shard:
    train: Rows
    validation: Rows
    test: Rows


class DamagedShard(Exception):
    """The file is missing, or is not what was written."""


def encode_shard(
    pieces: Sequence[Ids],
    text_bytes: Sequence[int],
    sides: Sequence[Side],
    *,
    flagged: bool = False,
    cut_examples: int = 0,
    report: ShardReport,
) -> EncodedShard:
    max_id = max((int((ids & ID_BITS if flagged else ids).max()) for ids in pieces if len(ids)), default=0)
    dtype = np.dtype(np.uint16 if max_id < 2**16 and not flagged else np.uint32)
    has_test = Side.TEST in sides
    schema = pa.schema(
        [("tokens", pa.list_(pa.from_numpy_dtype(dtype))), ("text_bytes", pa.int32())],
        metadata={"raytrain.cache_version": str(SHARD_VERSION if has_test else 1)},
    )
    sink = pa.BufferOutputStream()
    counts = []
    with pa.ipc.new_file(sink, schema) as writer:
        for wanted in (Side.TRAINING, Side.VALIDATION, Side.TEST)[: 3 if has_test else 2]:
            chosen = [i for i, side in enumerate(sides) if side is wanted]
            ids = np.concatenate(
                [np.empty(0, dtype), *(pieces[i] for i in chosen)], dtype=dtype, casting="unsafe"
            )
            offsets = np.cumsum([0, *(len(pieces[i]) for i in chosen)], dtype=np.int32)
            sizes = np.array([text_bytes[i] for i in chosen], np.int32)
            tokens = pa.ListArray.from_arrays(_to_arrow(offsets), _to_arrow(ids))
            writer.write_batch(pa.RecordBatch.from_arrays([tokens, _to_arrow(sizes)], schema=schema))
            counts.append(len(ids))
    content = sink.getvalue().to_pybytes()
    sizes_of_shard = counts[0], sum(counts[1:]), sum(text_bytes), len(content)
    return EncodedShard(
        content, ShardInfo(*sizes_of_shard, max_id, checksum_of(content), cut_examples, report)
    )


def checksum_of(content: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def map_shard(path: Path, checksum: str | None) -> Shard:
    """Memory-map a shard, checking it first if a checksum is given. It stays valid if the file goes."""
    try:
        with pa.memory_map(str(path)) as file:
            content = file.read_buffer()
    except OSError as error:
        raise DamagedShard(str(error)) from None
    if checksum and checksum_of(memoryview(content)) != checksum:
        raise DamagedShard(f"{path} does not match its checksum")
    reader = pa.ipc.open_file(content)
    test = _rows(reader.get_batch(Side.TEST)) if reader.num_record_batches > Side.TEST else _NO_ROWS
    return Shard(_rows(reader.get_batch(Side.TRAINING)), _rows(reader.get_batch(Side.VALIDATION)), test)


def _rows(batch: pa.RecordBatch) -> Rows:
    tokens = batch.column("tokens")
    return Rows(*map(_to_numpy, (tokens.values, tokens.offsets, batch.column("text_bytes"))))


# pyarrow's own conversions import pandas, which costs each process half a second and 50 MB.
def _to_arrow(values: Ids) -> pa.Array:
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def _to_numpy(array: pa.Array) -> Ids:
    return np.frombuffer(array.buffers()[1] or b"", str(array.type), count=len(array))
