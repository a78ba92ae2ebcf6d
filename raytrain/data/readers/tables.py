"""Formats with records. JSON and CSV go through Python's parsers, whose errors have a line."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice

import pyarrow as pa
import pyarrow.parquet as pq

from raytrain.data.listing import compression_of
from raytrain.data.pieces import Example
from raytrain.data.readers.columns import Picker
from raytrain.data.readers.streams import (
    MAX_RECORD_CHARS,
    numbered_lines,
    open_bytes,
    open_seekable,
    open_text,
    require_unicode,
)
from raytrain.errors import DataError

Records = Iterator[str | Example]
BATCH_ROWS = 256
_NUMBER_OR_BLANK = re.compile(r"\s*([-+]?[\d.,]+([eE][-+]?\d+)?|true|false)?\s*", re.IGNORECASE)


def read_json_lines(path: str, pick: Picker) -> Records:
    with open_text(path) as file:
        for number, line in numbered_lines(file, path):
            # `cat a.jsonl b.jsonl` leaves b's byte-order mark at the start of a line.
            if line := line.lstrip("\ufeff").strip():
                yield pick(_parse_json(line, path, number), f"{path}:{number}")


def read_json(path: str, pick: Picker) -> Records:
    """A list of records, bare or under one key; or JSON Lines, which C4 and others call `.json`."""
    with open_text(path) as file:
        lines = (line.strip() for _, line in numbered_lines(file, path) if not line.isspace())
        first, second = next(lines, ""), next(lines, "")
    if not first or (second and first.startswith("{") and first.endswith("}")):
        yield from read_json_lines(path, pick)
        return
    with open_text(path) as file:
        whole = file.read(MAX_RECORD_CHARS + 1)
    if len(whole) > MAX_RECORD_CHARS:
        raise DataError(
            f"{path}: a JSON file is {MAX_RECORD_CHARS // 2**20} MiB at most; save it as JSON Lines"
        )
    require_unicode(whole, path, 1)
    for number, record in enumerate(_records_in(_parse_json(whole, path, 1), pick.wanted), start=1):
        yield pick(record, f"{path}: record {number}")


def _records_in(value: object, column: str | None) -> list[object]:
    if isinstance(value, dict):
        for name, inner in value.items():
            if name.lower() in ([column.lower()] if column else ["text", "content"]):
                return inner if isinstance(inner, list) else [value]
        lists = [inner for name, inner in value.items() if isinstance(inner, list) and name != "messages"]
        return lists[0] if len(lists) == 1 else [value]
    return value if isinstance(value, list) else [value]


def _parse_json(text: str, path: str, first_line: int) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise DataError(f"{path}:{line}: not valid JSON: {error.msg} (column {error.colno})") from None
    except (RecursionError, ValueError) as error:
        raise DataError(f"{path}:{first_line}: not valid JSON: {error}") from None


def read_delimited(path: str, pick: Picker, *, delimiters: str) -> Records:
    with open_text(path) as file:
        rows = _rows(numbered_lines(file, path), path, delimiters)
        header_line, header = next(rows, (0, []))
        if not header:
            return
        sample = list(islice(rows, 100))
        strings = [
            name
            for i, name in enumerate(header)
            if any(i < len(row) and not _NUMBER_OR_BLANK.fullmatch(row[i]) for _, row in sample)
        ]
        positions = {
            name: header.index(name) for name in pick.columns(header, strings, f"{path}:{header_line}")
        }
        needed = max(positions.values()) + 1
        for line, row in chain(sample, rows):
            if len(row) < needed or any(row[len(header) :]):
                raise DataError(f"{path}:{line}: {len(row)} fields, where the header has {len(header)}")
            yield pick({name: row[position] for name, position in positions.items()}, f"{path}:{line}")


def _rows(lines: Iterator[tuple[int, str]], path: str, delimiters: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the line on which it begins."""
    offset, first = next(((n - 1, line) for n, line in lines if line.strip()), (0, ""))
    if excel_hint := re.fullmatch(r"sep=(.)\n", first):
        delimiter, first = excel_hint[1], "\n"
    else:
        delimiter = max(delimiters, key=re.sub(r'"[^"]*"', "", first).count)
    csv.field_size_limit(MAX_RECORD_CHARS)
    # Only the header can tell whether a space after a delimiter is layout, or the start of a text.
    is_padded = first.count(f"{delimiter} ") == first.count(delimiter) > 0
    text = chain([first], (line for _, line in lines))
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    begins = offset + 1
    try:
        for row in reader:
            if any(field.strip() for field in row):
                yield begins, row
            begins = offset + reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}:{begins}: broken quoting: {error}".replace("\t", "\\t")) from None


def read_parquet(path: str, pick: Picker) -> Records:
    with _open_binary_table(path) as file:
        parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        names = _picked_columns(parquet.schema_arrow, pick, path)
        yield from _records(
            parquet.iter_batches(BATCH_ROWS, columns=names, use_threads=False), names, pick, path
        )


def read_arrow(path: str, pick: Picker) -> Records:
    """Both of Arrow's layouts: the file format, and the stream format that `datasets` saves."""
    with _open_binary_table(path) as file:
        is_file_format = file.read(6) == b"ARROW1"
        file.seek(0)
        if is_file_format:
            reader = pa.ipc.open_file(file)
            batches = (reader.get_batch(i) for i in range(reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(file)
        yield from _records(batches, _picked_columns(reader.schema, pick, path), pick, path)


def _open_binary_table(path: str) -> pa.NativeFile:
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


def _records(batches: Iterable[pa.RecordBatch], names: list[str], pick: Picker, path: str) -> Records:
    row = 0
    for batch in batches:
        for start in range(0, batch.num_rows, BATCH_ROWS):
            try:
                values = batch.select(names).slice(start, BATCH_ROWS).to_pylist()
            except UnicodeDecodeError:
                raise DataError(f"{path}: rows {row + 1} to {row + BATCH_ROWS}: not UTF-8 text") from None
            for value in values:
                row += 1
                yield pick(value, f"{path}: row {row}")


READERS: dict[str, Callable[[str, Picker], Records]] = {
    "jsonl": read_json_lines,
    "json": read_json,
    "csv": partial(read_delimited, delimiters=",;\t|"),
    "tsv": partial(read_delimited, delimiters="\t"),
    "parquet": read_parquet,
    "arrow": read_arrow,
}
