"""Data that other trainers tokenized: Megatron and GPT-NeoX `.bin`/`.idx`, and datatrove `.ds`.

Both keep the ids of all documents end to end, with their end tokens. The files beside them say how
wide an id is, where each document begins, and that nothing is missing.
"""

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from raytrain.data.sources.files import Block
from raytrain.data.sources.listing import ListedFile, find
from raytrain.data.sources.pieces import PIECE_LENGTH, Piece
from raytrain.data.sources.readers.streams import open_bytes, open_seekable
from raytrain.data.sources.recipes import PinnedFile
from raytrain.errors import DataError

_MMAP_MAGIC = b"MMIDIDX\x00\x00"
_MMAP_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents
_LAZY_MAGIC = b"TNTIDX\x00\x00"
_LAZY_HEADER = struct.Struct("<8sQQQQQQ")  # magic, version, dtype, width, sequences, sizes, documents
# Codes 6 and 7 are floats, which no tokenizer writes.
_MEGATRON_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_READ_IDS = 2**20  # at a time


@dataclass(frozen=True)
class _Index:
    path: str

    def unpack(self, layout: struct.Struct | str, offset: int) -> tuple[int, ...]:
        layout = struct.Struct(layout) if isinstance(layout, str) else layout
        with open_seekable(self.path) as file:
            if not 0 <= offset <= file.size() - layout.size:
                raise DataError(f"{self.path}: the index is cut short")
            return layout.unpack(file.read_at(layout.size, offset))

    def head(self, length: int) -> bytes:
        with open_seekable(self.path) as file:
            return bytes(file.read(length))


def megatron_dtype(path: str, size: int) -> str:
    index = _Index(path.removesuffix(".bin") + ".idx")
    magic = index.head(len(_MMAP_MAGIC))
    if magic == _MMAP_MAGIC:
        _, version, code, sequences, _ = index.unpack(_MMAP_HEADER, 0)
    elif magic.startswith(_LAZY_MAGIC):
        _, version, code, _, sequences, _, _ = index.unpack(_LAZY_HEADER, 0)
    else:
        raise DataError(f"{index.path}: not a Megatron index: it starts with {magic!r}")
    if version != 1:
        raise DataError(f"{index.path}: index version {version} is unknown; only 1 can be read")
    if code not in _MEGATRON_DTYPES:
        raise DataError(f"{index.path}: type code {code} is not a type of token id")
    width = np.dtype(_MEGATRON_DTYPES[code]).itemsize
    if magic == _MMAP_MAGIC:  # int32 lengths, then int64 byte offsets
        (last_length,) = index.unpack("<i", _MMAP_HEADER.size + 4 * (sequences - 1))
        (last_offset,) = index.unpack("<q", _MMAP_HEADER.size + 12 * sequences - 8)
        described = last_offset + last_length * width if sequences else 0
    else:  # two arrays of sequences + 1 int64s; the second ends with the count of ids
        described = index.unpack("<q", _LAZY_HEADER.size + 16 * (sequences + 1) - 8)[0] * width
    if described != size:
        raise DataError(f"{path}: has {size:,} bytes, but its index describes {described:,}")
    return _MEGATRON_DTYPES[code]


def datatrove_dtype(path: str, size: int, token_bytes: int | None) -> str:
    width = token_bytes
    index = find(f"{path}.index")
    if index and index.size:
        (tokens,) = _Index(index.path).unpack("<Q", index.size - 8)  # where the last document ends
        if size not in ([tokens * width] if width else [tokens * 2, tokens * 4]):
            raise DataError(f"{path}: has {size:,} bytes, but its index describes {tokens:,} tokens")
        width = 4 if size == tokens * 4 else 2
    elif not width and (metadata := find(f"{path}.metadata")):
        # Its first line is `tokenizer|width`. Before ids could be wider than 2, it had no width.
        first_line = _Index(metadata.path).head(4096).split(b"\n")[0].strip()
        width = 4 if first_line.endswith(b"|4") else 2
    if not width:
        raise DataError(f"{path}: no .index or .metadata says how wide its ids are; set `token_bytes`")
    if size % width:
        raise DataError(f"{path}: {size:,} bytes are not a whole number of {width}-byte ids")
    return f"<u{width}"


def dtype_of(file: ListedFile, token_bytes: int | None) -> str | None:
    """None for a file of text."""
    if file.format == "megatron":
        return megatron_dtype(file.path, file.size)
    return datatrove_dtype(file.path, file.size, token_bytes) if file.format == "datatrove" else None


def read_ids(file: PinnedFile) -> Iterator[Piece]:
    """As preparations 1 and 2 do it, which know no documents here."""
    with open_bytes(file.path) as stream:
        while content := stream.read(PIECE_LENGTH * np.dtype(file.dtype).itemsize):
            yield Piece(_checked_ids(content, file), False, False)


def _checked_ids(content: bytes, file: PinnedFile) -> np.ndarray[Any, Any]:
    ids = np.frombuffer(content, file.dtype)
    if ids.min() < 0 or ids.max() >= 2**32:
        raise DataError(f"{file.path}: holds {ids.min() if ids.min() < 0 else ids.max()}, which is no id")
    return ids


class _Starts(NamedTuple):
    """An array in an index, which has the start of every document but the first."""

    path: str
    offset: int
    length: int
    is_in_bytes: bool = False


def _starts_of(file: PinnedFile) -> _Starts | None:
    if file.format == "datatrove":
        found = find(f"{file.path}.index")
        return _Starts(found.path, 0, found.size // 8 - 1) if found and found.size else None
    index = _Index(file.path.removesuffix(".bin") + ".idx")
    if index.head(len(_MMAP_MAGIC)) == _MMAP_MAGIC:
        sequences = index.unpack(_MMAP_HEADER, 0)[3]
        return _Starts(index.path, _MMAP_HEADER.size + 4 * sequences + 8, sequences - 1, is_in_bytes=True)
    sequences = index.unpack(_LAZY_HEADER, 0)[4]
    return _Starts(index.path, _LAZY_HEADER.size + 8 * (sequences + 1) + 8, sequences - 1)


def _document_edges(file: PinnedFile, extent: range, width: int) -> list[int]:
    """The places in the extent, both ends included, at which a document begins or ends. They count ids."""
    total = file.size // width
    edges = {0, total} & {extent.start, extent.stop}
    starts = _starts_of(file)
    if starts and starts.length > 0:
        unit = width if starts.is_in_bytes else 1
        with open_seekable(starts.path) as index:

            def start_of(number: int) -> int:
                return int(struct.unpack("<q", index.read_at(8, starts.offset + 8 * number))[0]) // unit

            first = bisect_left(range(starts.length), extent.start, key=start_of)
            end = bisect_right(range(starts.length), extent.stop, key=start_of)
            content = index.read_at(8 * max(0, end - first), starts.offset + 8 * first)
        edges.update((np.frombuffer(content, "<i8") // unit).tolist())
    return sorted(edge for edge in edges if extent.start <= edge <= extent.stop)


def _block_edge(file: PinnedFile, place: int, width: int) -> int:
    """Moves it to the next document's start if that is near, so that no short document is divided."""
    total = file.size // width
    near = _document_edges(file, range(place, min(total, place + PIECE_LENGTH)), width)
    return near[0] if near else place


def read_documents(file: PinnedFile, block: Block) -> Iterator[Piece]:
    width = np.dtype(file.dtype).itemsize
    rough = block.part_of(file.size // width)
    start = _block_edge(file, rough.start, width)
    end = _block_edge(file, rough.stop, width)
    with open_seekable(file.path) as stream:
        while start < end:
            stop = end
            if end - start > 2 * _READ_IDS:
                stop = _block_edge(file, start + _READ_IDS, width)
            ids = _checked_ids(stream.read_at((stop - start) * width, start * width), file)
            edges = {edge - start for edge in _document_edges(file, range(start, stop), width)}
            for low, high in pairwise(sorted({0, len(ids), *edges})):
                for cut in range(low, high, PIECE_LENGTH):
                    cut_end = min(high, cut + PIECE_LENGTH)
                    yield Piece(ids[cut:cut_end], cut in edges, cut_end in edges)
            start = stop
