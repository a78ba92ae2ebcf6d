"""JSON and CSV files. They go through Python's parsers, whose errors have a line."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import chain

from raytrain.data.sources.readers.columns import Picker, Records
from raytrain.data.sources.readers.streams import (
    MAX_RECORD_CHARS,
    MAX_RECORD_VALUES,
    numbered_lines,
    open_text,
    require_small_record,
    require_unicode,
)
from raytrain.errors import DataError

Row = tuple[int, list[str]]  # the line on which it begins, and its fields
SAMPLE_ROWS, SAMPLE_CHARS = 100, 2**22  # that show which columns hold text
_HEADER_CHARS = 2**16  # that show the delimiter
_NUMBER_OR_BLANK = re.compile(r"\s*+([-+]?[\d.,]+([eE][-+]?\d+)?|true|false)?\s*", re.IGNORECASE)


def read_json_lines(path: str, pick: Picker) -> Records:
    with open_text(path) as file:
        for number, line in numbered_lines(file, path):
            # `cat a.jsonl b.jsonl` leaves b's byte-order mark at the start of a line.
            if line := line.lstrip("\ufeff").strip():
                if line == "[":
                    raise DataError(
                        f"{path}:{number}: this is a JSON list, not JSON Lines; set `format: json`"
                    )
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
    if len(text) > MAX_RECORD_VALUES and sum(map(text.count, ",:[{")) > MAX_RECORD_VALUES:
        raise DataError(
            f"{path}:{first_line}: a JSON text has {MAX_RECORD_VALUES:,} commas, colons and brackets "
            "at most; save it as JSON Lines, with a document on each line"
        )
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise DataError(f"{path}:{line}: not valid JSON: {error.msg} (column {error.colno})") from None
    except (RecursionError, ValueError) as error:
        raise DataError(f"{path}:{first_line}: not valid JSON: {error}") from None


def read_delimited(path: str, pick: Picker, *, prefers_tabs: bool = False) -> Records:
    with open_text(path) as file:
        rows = _rows(numbered_lines(file, path), path, prefers_tabs)
        header_line, header = next(rows, (0, []))
        if not header:
            return
        sample = list(_sample(rows))
        wordy = {i for _, row in sample for i, cell in enumerate(row) if not _NUMBER_OR_BLANK.fullmatch(cell)}
        strings = [name for i, name in enumerate(header) if i in wordy]
        names = pick.columns(header, strings, f"{path}:{header_line}, taken as the header")
        positions = {name: header.index(name) for name in names}
        needed = max(positions.values()) + 1
        for line, row in chain(sample, rows):
            if len(row) < needed or any(row[len(header) :]):
                expected = f"the header on line {header_line} has {len(header)}"
                raise DataError(f"{path}:{line}: {len(row)} fields, where {expected}")
            yield pick({name: row[position] for name, position in positions.items()}, f"{path}:{line}")


def _sample(rows: Iterator[Row]) -> Iterator[Row]:
    chars = 0
    for count, row in enumerate(rows, start=1):
        yield row
        chars += len(row[1]) + sum(map(len, row[1]))
        if count == SAMPLE_ROWS or chars > SAMPLE_CHARS:
            return


def _delimiter_of(header: str, prefers_tabs: bool) -> str:
    unquoted = re.sub(r'"[^"]*"', "", header[:_HEADER_CHARS])
    commonest = max(",;\t|", key=unquoted.count)
    return "\t" if prefers_tabs and ("\t" in unquoted or commonest not in unquoted) else commonest


def _rows(lines: Iterator[tuple[int, str]], path: str, prefers_tabs: bool) -> Iterator[Row]:
    """Those that are not blank."""
    offset, first = next(((n - 1, line) for n, line in lines if line.strip()), (0, ""))
    if excel_hint := re.fullmatch(r"sep=(.)\n", first):
        delimiter, first = excel_hint[1], "\n"
    else:
        delimiter = _delimiter_of(first, prefers_tabs)
    csv.field_size_limit(MAX_RECORD_CHARS)
    # Only the header can tell whether a space after a delimiter is layout, or the start of a text.
    is_padded = first.count(f"{delimiter} ") == first.count(delimiter) > 0
    begins, chars, fields = offset + 1, 0, 0

    def measured() -> Iterator[str]:
        """With quoted line breaks, a row may span any number of lines."""
        nonlocal chars, fields
        for line in chain([first], (line for _, line in lines)):
            chars, fields = chars + len(line), fields + line.count(delimiter)
            if chars > MAX_RECORD_CHARS or fields > MAX_RECORD_VALUES:
                require_small_record(f"{path}:{begins}", chars, fields)
            yield line

    reader = csv.reader(measured(), delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    try:
        for row in reader:
            if any(field.strip() for field in row):
                yield begins, row
            begins, chars, fields = offset + reader.line_num + 1, 0, 0
    except csv.Error as error:
        raise DataError(f"{path}:{begins}: broken quoting: {error}".replace("\t", "\\t")) from None
