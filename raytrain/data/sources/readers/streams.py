"""Reading a local or S3 file, compressed or not, as bytes, lines or fragments of bounded size."""

import io
import re
from collections.abc import Iterator
from typing import TextIO

import pyarrow as pa

from raytrain.data.sources.files import compression_of
from raytrain.data.sources.pieces import Fragment
from raytrain.data.sources.recipes import Corpus
from raytrain.errors import DataError

MAX_RECORD_CHARS = 128 * 2**20
MAX_RECORD_VALUES = 4_000_000  # however short, each becomes an object of about 70 bytes
MAX_EXPANSION = 100  # of a Parquet or Arrow block that is larger than a record. Prose has about 3
# An example is tokenized in one piece, and its chat is rendered again for each answer.
MAX_EXAMPLE_CHARS = 4_000_000
MAX_MESSAGES = 2000


def require_small_record(place: str, chars: int = 0, values: int = 0) -> None:
    if chars > MAX_RECORD_CHARS:
        raise DataError(f"{place}: a record is {MAX_RECORD_CHARS // 2**20} MiB at most")
    if values > MAX_RECORD_VALUES:
        raise DataError(f"{place}: a record has {MAX_RECORD_VALUES:,} values at most")


def open_seekable(path: str) -> pa.NativeFile:
    if path.startswith("s3://"):
        from raytrain.data.sources import s3

        filesystem, key = s3.locate(path)
        return filesystem.open_input_file(key)
    return pa.OSFile(path)


def open_bytes(path: str) -> pa.NativeFile:
    return pa.input_stream(open_seekable(path), compression=compression_of(path), buffer_size=2**20)


def open_text(path: str, encoding: str | None, extent: range | None = None) -> TextIO:
    """`extent` is a range of the bytes of a file that is not compressed."""
    if extent is None:
        stream = open_bytes(path)
    else:
        stream = pa.input_stream(open_seekable(path).get_stream(extent.start, len(extent)), buffer_size=2**20)
    # Bad bytes pass as surrogates, for `require_unicode` to report with their line.
    encoding = "utf-8-sig" if encoding in (None, "utf-8") else encoding
    return io.TextIOWrapper(stream, encoding=encoding, errors="surrogateescape")


def require_unicode(text: str, path: str, first_line: int) -> None:
    position = text.find("\0")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            position = error.start
    if position >= 0:
        line = first_line + text.count("\n", 0, position)
        sign = " (it holds a NUL byte)" if text[position] == "\0" else ""
        raise DataError(
            f"{path}:{line}: not UTF-8 text{sign}; save the file as UTF-8, or set the source's `encoding`"
        )


def numbered_lines(file: TextIO, path: str, first_line: int = 1) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), start=first_line):
        if len(line) > MAX_RECORD_CHARS:
            require_small_record(f"{path}:{number}", len(line))
        require_unicode(line, path, number)
        yield number, line


READ_CHARS = 2**20
_LONGEST_DIVIDER = 4096
_DIVIDERS = {"line": r"\n", "blank_line": r"\n[ \t]*\n"}


def read_text(
    path: str, corpus: Corpus, extent: range | None = None, first_line: int = 1
) -> Iterator[Fragment]:
    divider = re.escape(corpus.separator) if corpus.separator else _DIVIDERS.get(corpus.documents or "file")
    line = first_line
    tail = ""
    with open_text(path, corpus.encoding, extent) as file:
        while chunk := file.read(READ_CHARS):
            require_unicode(chunk, path, line)
            line += chunk.count("\n")
            *finished, rest = re.split(divider, tail + chunk) if divider else [tail + chunk]
            yield from ((document, True) for document in finished)
            # The next chunk may complete a divider that begins in this one.
            yield rest[:-_LONGEST_DIVIDER], False
            tail = rest[-_LONGEST_DIVIDER:]
    yield tail, True
