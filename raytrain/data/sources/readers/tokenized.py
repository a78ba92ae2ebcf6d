"""Data that other trainers tokenized: Megatron and GPT-NeoX `.bin`/`.idx`, and datatrove `.ds`.

Both keep the ids of all documents end to end, with their end tokens. The files beside them only
have to say how wide an id is, and that nothing is missing.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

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
    if (index := find(f"{path}.index")) and index.size:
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
    dtype = np.dtype(file.dtype)
    with open_bytes(file.path) as stream:
        while block := stream.read(PIECE_LENGTH * dtype.itemsize):
            ids = np.frombuffer(block, dtype)
            if ids.min() < 0 or ids.max() >= 2**32:
                raise DataError(
                    f"{file.path}: holds {ids.min() if ids.min() < 0 else ids.max()}, which is no id"
                )
            yield Piece(ids, False, False)
