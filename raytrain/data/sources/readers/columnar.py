"""Parquet and Arrow files. Arrow unpacks a block in one go, so its size is checked beforehand."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raytrain.data.sources.files import WHOLE_FILE, Block, compression_of
from raytrain.data.sources.readers.records import Picker, Rows, unpadded
from raytrain.data.sources.readers.streams import (
    MAX_EXPANSION,
    MAX_RECORD_CHARS,
    open_bytes,
    open_seekable,
    require_small_record,
)
from raytrain.data.sources.recipes import Corpus
from raytrain.errors import DataError

BATCH_ROWS = 256
_FRAME_MAGICS = (0xFD2FB528, 0x184D2204)  # of Zstandard and LZ4


def read_parquet(path: str, pick: Picker, corpus: Corpus, block: Block = WHOLE_FILE) -> Rows:
    with _open(path) as file:
        parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        names = _picked_columns(parquet.schema_arrow, pick, path)
        groups = block.part_of(parquet.num_row_groups)
        rows_before = sum(parquet.metadata.row_group(number).num_rows for number in range(groups.start))
        batches = _parquet_batches(parquet, groups, names, path)
        yield from _records(batches, names, pick, corpus, path, rows_before)


def row_group_sizes(path: str) -> list[int]:
    """The bytes of each, unpacked."""
    with _open(path) as file:
        metadata = pq.read_metadata(file)
    return [metadata.row_group(number).total_byte_size for number in range(metadata.num_row_groups)]


def batch_count(path: str) -> int:
    """An Arrow stream can be read only from its start, so it counts as one."""
    with _open(path) as file:
        return int(pa.ipc.open_file(file).num_record_batches) if file.read(6) == b"ARROW1" else 1


def _parquet_batches(
    parquet: pq.ParquetFile, groups: range, names: list[str], path: str
) -> Iterator[pa.RecordBatch]:
    prefixes = tuple(f"{name}." for name in names)
    for number in groups:
        group = parquet.metadata.row_group(number)
        every_chunk = map(group.column, range(group.num_columns))
        chunks = [chunk for chunk in every_chunk if f"{chunk.path_in_schema}.".startswith(prefixes)]
        for chunk in chunks:
            require_small_record(path, values=chunk.num_values // max(1, group.num_rows))
        packed = sum(chunk.total_compressed_size for chunk in chunks)
        unpacked = sum(chunk.total_uncompressed_size for chunk in chunks)
        # Each row may repeat one entry of a dictionary, and that may be all of the group's text.
        rows = min(BATCH_ROWS, _times_it_fits(packed, unpacked, path))
        yield from parquet.iter_batches(rows, [number], names, use_threads=False)


def read_arrow(path: str, pick: Picker, corpus: Corpus, block: Block = WHOLE_FILE) -> Rows:
    """Both of Arrow's layouts: the file format, and the stream format that `datasets` saves."""
    with _open(path) as file:
        is_file_format = file.read(6) == b"ARROW1"
        file.seek(0)
        checked = _CheckedArrowFile(file, path)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        if is_file_format:
            reader = pa.ipc.open_file(checked, options=options)
            numbers = block.part_of(reader.num_record_batches)
            batches = map(reader.get_batch, numbers)
            if numbers.start:  # Arrow does not tell how many rows come before a batch.
                path = f"{path}, from batch {numbers.start + 1} on"
        else:
            batches = reader = pa.ipc.open_stream(checked, options=options)
        names = _picked_columns(reader.schema, pick, path)
        yield from _records((_validated(batch.select(names)) for batch in batches), names, pick, corpus, path)


def _validated(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Arrow trusts a file's offsets, so a damaged one would crash the process."""
    batch.validate(full=True)
    return batch


class _CheckedArrowFile(io.RawIOBase):
    """pyarrow does not tell how large a batch will be, but each frame in it follows its unpacked size."""

    def __init__(self, file: pa.NativeFile, path: str) -> None:
        self._file = file
        self._path = path

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(self._file.seek(offset, whence))

    def read(self, size: int = -1) -> bytes:
        block: bytes = self._file.read(min(size, self._file.size() - self._file.tell()))
        words = np.frombuffer(block, "<u4", len(block) // 8 * 2).reshape(-1, 2)
        sizes = words[:-1][np.isin(words[1:, 0], _FRAME_MAGICS)].view("<u8")
        # Other bytes may look like a frame by chance, but hardly with a size that a machine could hold.
        _times_it_fits(len(block), int(sizes[sizes < 2**40].sum()), self._path)
        return block


def _times_it_fits(packed: int, unpacked: int, path: str) -> int:
    room = max(MAX_RECORD_CHARS, MAX_EXPANSION * packed)
    if unpacked > room:
        raise DataError(
            f"{path}: {packed:,} bytes of it unpack to {unpacked:,}. A record is {MAX_RECORD_CHARS // 2**20} "
            "MiB at most; if none is larger, save the file in smaller batches or row groups"
        )
    return room // max(1, unpacked)


def _open(path: str) -> pa.NativeFile:
    if not compression_of(path):
        return open_seekable(path)
    with open_bytes(path) as stream:
        content = stream.read(MAX_RECORD_CHARS + 1)
    if len(content) > MAX_RECORD_CHARS:
        raise DataError(f"{path}: too large to read while compressed as a whole; decompress it first")
    return pa.BufferReader(content)


def _picked_columns(schema: pa.Schema, pick: Picker, path: str) -> list[str]:
    def is_text(kind: pa.DataType) -> bool:
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        return kind in (pa.string(), pa.large_string(), pa.string_view())

    return pick.columns(schema.names, [field.name for field in schema if is_text(field.type)], path)


def _records(
    batches: Iterable[pa.RecordBatch],
    names: list[str],
    pick: Picker,
    corpus: Corpus,
    path: str,
    rows_before: int = 0,
) -> Rows:
    """A row at a time, since many rows may share the bytes of one long text."""
    number = rows_before
    for batch in batches:
        names = [pick.chosen] if pick.chosen and pick.chosen in names else names
        for row in zip(*batch.select(names).columns, strict=True):
            number += 1
            place = f"{path}: row {number}"
            record = {name: _value(cell, place) for name, cell in zip(names, row, strict=True)}
            yield unpadded(record) if corpus.preparation > 1 else record, place


def _value(cell: pa.Scalar, place: str) -> Any:
    if isinstance(cell, pa.ListScalar) and cell.is_valid:
        require_small_record(place, values=len(cell))
    try:
        return cell.as_py()
    except UnicodeDecodeError:
        raise DataError(f"{place}: not UTF-8 text") from None
