"""Divides a large corpus into blocks, so that its first megabytes to be read come from all over it."""

from typing import NamedTuple

import pyarrow as pa

from raytrain.data.sources.files import compression_of
from raytrain.data.sources.readers import columnar
from raytrain.data.sources.readers.extents import is_one_document
from raytrain.data.sources.recipes import Corpus, PinnedFile

BLOCK_BYTES = 2**18
S3_BLOCK_BYTES = 2**20  # Each block costs several requests.
MAX_BLOCK_BYTES = 2**23  # With larger ones, a shuffle window would hold too few of them.
MAX_WHOLE_DOCUMENT_BYTES = 2**22
ASSUMED_COMPRESSION = 4


class Division(NamedTuple):
    blocks: tuple[int, ...]  # how many each file has
    size: int  # about how many bytes all files hold, unpacked
    unseekable: str | None  # a large file that can be read only from its start


def divide(corpus: Corpus, block_bytes: int | None = None) -> Division:
    blocks = []
    total = 0
    unseekable = None
    for file in corpus.files:
        wanted = block_bytes or (S3_BLOCK_BYTES if file.path.startswith("s3://") else BLOCK_BYTES)
        size, most = _size_and_most_blocks(file, corpus)
        count = max(1, min(most, size // wanted))
        if size // count > MAX_BLOCK_BYTES:
            unseekable = unseekable or file.path
        blocks.append(count)
        total += size
    return Division(tuple(blocks), total, unseekable)


def _size_and_most_blocks(file: PinnedFile, corpus: Corpus) -> tuple[int, int]:
    if compression_of(file.path):
        return file.size * ASSUMED_COMPRESSION, 1
    try:
        if file.format == "parquet":
            sizes = columnar.row_group_sizes(file.path)
            return sum(sizes), len(sizes)
        if file.format == "arrow":
            return file.size, columnar.batch_count(file.path)
    except (OSError, pa.ArrowException):  # Its reader will meet the same fault, and name it.
        return file.size, 1
    if is_one_document(file, corpus) and file.size <= MAX_WHOLE_DOCUMENT_BYTES:
        return file.size, 1
    # A line break in a table may stand inside quotes, and in UTF-16 its byte may be half of any character.
    has_plain_lines = file.format in ("text", "jsonl") and corpus.encoding in (None, "utf-8")
    return file.size, file.size if has_plain_lines or file.dtype else 1
