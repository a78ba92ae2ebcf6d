"""Opening a local or S3 file, compressed or not."""

import io
from collections.abc import Iterator
from typing import TextIO

import pyarrow as pa

from raytrain.data.file_names import compression_of
from raytrain.data.readers.limits import MAX_RECORD_CHARS, require_small_record
from raytrain.errors import DataError


def open_seekable(path: str) -> pa.NativeFile:
    if path.startswith("s3://"):
        from raytrain.data import s3

        filesystem, key = s3.locate(path)
        return filesystem.open_input_file(key)
    return pa.OSFile(path)


def open_bytes(path: str) -> pa.NativeFile:
    return pa.input_stream(open_seekable(path), compression=compression_of(path), buffer_size=2**20)


def open_text(path: str) -> TextIO:
    # Bad bytes pass as surrogates, for `require_unicode` to report with their line.
    return io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig", errors="surrogateescape")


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
        raise DataError(f"{path}:{line}: not UTF-8 text{sign}; save the file as UTF-8")


def numbered_lines(file: TextIO, path: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), start=1):
        if len(line) > MAX_RECORD_CHARS:
            require_small_record(f"{path}:{number}", len(line))
        require_unicode(line, path, number)
        yield number, line
