"""CSV and TSV files. They go through Python's parser, whose errors have a line."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Literal

from raytrain.data.sources.notes import quoted
from raytrain.data.sources.readers.records import Picker, Rows
from raytrain.data.sources.readers.streams import (
    MAX_RECORD_CHARS,
    MAX_RECORD_VALUES,
    numbered_lines,
    open_text,
    require_small_record,
)
from raytrain.data.sources.recipes import Corpus
from raytrain.errors import DataError

Row = tuple[int, list[str]]  # the line on which it begins, and its fields
SAMPLE_ROWS, SAMPLE_CHARS = 100, 2**22  # that show which columns hold text
_HEADER_CHARS = 2**16  # that show the delimiter
_NUMBER_OR_BLANK = re.compile(r"\s*+([-+]?[\d.,]+([eE][-+]?\d+)?|true|false)?\s*", re.IGNORECASE)
_DATA_NOT_A_NAME = re.compile(r"\s\S+[.!?]$|.{40}")
_QUOTED_FIELD = re.compile(r'"(?:[^"]|"")*+"')
_QUOTED_LINES = re.compile(f"^{_QUOTED_FIELD.pattern}$", re.MULTILINE)
_LOOKAHEAD_LINES = 1000  # from a TSV file's first quote on, that show what its quotes mean


def read_delimited(path: str, pick: Picker, corpus: Corpus, *, prefers_tabs: bool = False) -> Rows:
    with open_text(path, corpus.encoding) as file:
        rows = _rows(numbered_lines(file, path), path, corpus, prefers_tabs)
        header_line, header = next(rows, (0, []))
        if not header:
            return
        if corpus.header is False:
            rows, header = chain([(header_line, header)], rows), [str(n + 1) for n in range(len(header))]
        sample = list(_sample(rows))
        wordy = {i for _, row in sample for i, cell in enumerate(row) if not _NUMBER_OR_BLANK.fullmatch(cell)}
        strings = [name for i, name in enumerate(header) if i in wordy]
        if corpus.preparation > 1:
            _check_header(header, strings, sample, corpus, f"{path}:{header_line}")
        names = pick.columns(header, strings, f"{path}:{header_line}, taken as the header")
        positions = {name: header.index(name) for name in names}
        needed = max(positions.values()) + 1
        if corpus.preparation > 1:  # some programs leave out the empty fields that end a row
            usual = [name for name in names if name.strip().lower() in ("text", "content")]
            needed = max((positions[name] for name in usual or strings if name in positions), default=0) + 1
        for line, row in chain(sample, rows):
            if len(row) < needed or any(row[len(header) :]):
                first = "the first row" if corpus.header is False else "the header"
                raise DataError(
                    f"{path}:{line}: {len(row)} fields, where {first} on line {header_line} has {len(header)}"
                )
            yield {name: row[at] for name, at in positions.items() if at < len(row)}, f"{path}:{line}"


def _check_header(
    header: list[str], strings: list[str], sample: list[Row], corpus: Corpus, place: str
) -> None:
    """A first row that is data would be lost in silence, and so would one of two texts with one name."""
    names = [name.strip().lower() for name in strings if name.strip()]
    usual = [name for name in names if name in ("text", "content")]
    if corpus.header is None and not (usual or corpus.column or corpus.template or corpus.prompt):
        if header[0].strip() and not any(header[1:]) and any(all(row[:2]) for _, row in sample if row[1:]):
            raise DataError(
                f"{place}, taken as the header: cannot tell its columns. Remove the lines above them"
            )
        is_numbered = any(name.strip().isdecimal() for name in header)
        if any(_DATA_NOT_A_NAME.search(name) or (is_numbered and " " in name) for name in names):
            raise DataError(
                f"{place}: the first row looks like data, not like names of columns. "
                "Set `header: false` on the source, or `header: true`"
            )
    if repeated := [name for name, count in Counter(usual or names).items() if count > 1]:
        raise DataError(f"{place}: two columns are named {quoted(repeated[0])}; rename one")


def _sample(rows: Iterator[Row], most: int = SAMPLE_ROWS) -> Iterator[Row]:
    chars = 0
    for count, row in enumerate(rows, start=1):
        yield row
        chars += len(row[1]) + sum(map(len, row[1]))
        if count == most or chars > SAMPLE_CHARS:
            return


def _delimiter_of(header: str, prefers_tabs: bool) -> str:
    unquoted = re.sub(r'"[^"]*"', "", header[:_HEADER_CHARS])
    commonest = max(",;\t|", key=unquoted.count)
    return "\t" if prefers_tabs and ("\t" in unquoted or commonest not in unquoted) else commonest


def _rows(lines: Iterator[tuple[int, str]], path: str, corpus: Corpus, prefers_tabs: bool) -> Iterator[Row]:
    """Those that are not blank."""
    offset, first = next(((n - 1, line) for n, line in lines if line.strip()), (0, ""))
    if excel_hint := re.fullmatch(r"sep=(.)\n", first):
        delimiter, first = excel_hint[1], "\n"
    else:
        delimiter = _delimiter_of(first, prefers_tabs)
    csv.field_size_limit(MAX_RECORD_CHARS)
    # Only the header can tell whether a space after a delimiter is layout, or the start of a text.
    is_padded = first.count(f"{delimiter} ") == first.count(delimiter) > 0
    texts = chain([first], (line for _, line in lines))
    quoting = True if corpus.preparation == 1 or delimiter != "\t" else None
    quoting = quoting if corpus.quoting is None else corpus.quoting
    if quoting is not None:
        yield from _parsed(texts, path, offset, delimiter, is_padded, quoting)
        return
    # Up to the first quote, both readings give the same rows.
    width, ahead = first.count("\t"), list[str]()

    def unquoted() -> Iterator[str]:
        nonlocal offset
        for line in texts:
            if '"' in line:
                as_rows = ((0, [each]) for each in chain([line], texts))
                ahead.extend(row[0] for _, row in _sample(as_rows, _LOOKAHEAD_LINES))
                return
            offset += 1
            yield line

    yield from _parsed(unquoted(), path, offset, delimiter, is_padded, quoting=False)
    quoting = _has_quoted_fields(ahead, width, '"' in first)
    for line, row in _parsed(chain(ahead, texts), path, offset, delimiter, is_padded, quoting):
        if quoting and _may_be_several(row, width):
            raise DataError(
                f"{path}:{line}: a quote here would join several rows. If quotes are part of the text, set "
                "`quoting: false` on the source; otherwise `quoting: true`"
            )
        yield line, row


def _has_quoted_fields(lines: list[str], tabs: int, quotes_header: bool) -> bool:
    """Plain TSV has one row on each line, and its quotes are text. Programs that quote do so tidily."""
    lines = [line.rstrip("\n") for line in lines if line.strip()]
    if any(line.count("\t") != tabs for line in lines):
        return any(cell.startswith('"') for line in lines for cell in line.split("\t"))
    cells = [cell for line in lines for cell in line.split("\t") if '"' in cell]
    if not tabs and any(cell.count('"') % 2 for cell in cells):  # a field may go on over the next lines
        return '"' not in _QUOTED_LINES.sub("", "\n".join(lines))
    if not (cells and all(map(_QUOTED_FIELD.fullmatch, cells))):
        return False
    # They quote every text, or else only what needs it. For Excel, a comma does.
    bare = [cell for line in lines for cell in line.split("\t") if '"' not in cell]
    needs_quotes = '",' if not any("," in cell for cell in bare) else '"'
    return quotes_header or all(set(needs_quotes) & set(cell[1:-1]) for cell in cells)


def _may_be_several(row: list[str], tabs: int) -> bool:
    """Each of its lines would be a whole row too."""
    lines = "\t".join(row).split("\n")
    return len(lines) > 1 and all(line.count("\t") == tabs for line in lines if line)


def _parsed(
    lines: Iterator[str], path: str, offset: int, delimiter: str, is_padded: bool, quoting: bool
) -> Iterator[Row]:
    begins, chars, fields = offset + 1, 0, 0

    def measured() -> Iterator[str]:
        """With quoted line breaks, a row may span any number of lines."""
        nonlocal chars, fields
        for line in lines:
            chars, fields = chars + len(line), fields + line.count(delimiter)
            if chars > MAX_RECORD_CHARS or fields > MAX_RECORD_VALUES:
                require_small_record(f"{path}:{begins}", chars, fields)
            yield line

    quotes: Literal[0, 3] = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
    reader = csv.reader(
        measured(), delimiter=delimiter, skipinitialspace=is_padded, strict=True, quoting=quotes
    )
    try:
        for row in reader:
            if any(field.strip() for field in row):
                yield begins, row
            begins, chars, fields = offset + reader.line_num + 1, 0, 0
    except csv.Error as error:
        advice = "If quotes are part of the text, set `quoting: false` on the source"
        raise DataError(f"{path}:{begins}: broken quoting: {error}. {advice}".replace("\t", "\\t")) from None
