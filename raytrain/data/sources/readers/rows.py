"""The rows of a CSV or TSV file. They go through Python's parser, whose errors have a line."""

import csv
import re
from collections.abc import Iterator
from itertools import chain
from typing import Literal

from raytrain.data.sources.readers.streams import (
    MAX_RECORD_CHARS,
    MAX_RECORD_VALUES,
    require_small_record,
)
from raytrain.data.sources.recipes import Corpus
from raytrain.errors import DataError

Row = tuple[int, list[str]]  # the line on which it begins, and its fields
SAMPLE_ROWS, SAMPLE_CHARS = 100, 2**22  # that show which columns hold text
_HEADER_CHARS = 2**16  # that show the delimiter
_QUOTED_FIELD = re.compile(r'"(?:[^"]|"")*+"')
_QUOTED_LINES = re.compile(f"^{_QUOTED_FIELD.pattern}$", re.MULTILINE)
_WHOLE_QUOTED_FIELD = re.compile(rf"(?<![^\t\n]){_QUOTED_FIELD.pattern}(?![^\t\n])")
_LOOKAHEAD_LINES = 1000  # from a TSV file's first quote on, that show what its quotes mean


def first_rows(rows: Iterator[Row], most: int = SAMPLE_ROWS) -> Iterator[Row]:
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


def rows_of(lines: Iterator[tuple[int, str]], path: str, corpus: Corpus, prefers_tabs: bool) -> Iterator[Row]:
    """Those that are not blank."""
    offset, first = next(((n - 1, line) for n, line in lines if line.strip()), (0, ""))
    excel_hint = re.fullmatch(r"sep=(.)\n", first)
    if excel_hint:
        delimiter = excel_hint[1]
        first = "\n"
    else:
        delimiter = "\t" if prefers_tabs and corpus.header is False else _delimiter_of(first, prefers_tabs)
    csv.field_size_limit(MAX_RECORD_CHARS)
    # Only the header can tell whether a space after a delimiter is layout, or the start of a text.
    is_padded = corpus.header is not False and first.count(f"{delimiter} ") == first.count(delimiter) > 0
    texts = chain([first], (line for _, line in lines))
    quoting = True if corpus.preparation == 1 or delimiter != "\t" else None
    quoting = quoting if corpus.quoting is None else corpus.quoting
    if quoting is not None:
        yield from _parsed(texts, path, offset, delimiter, is_padded, quoting)
        return
    # Up to the first quote, both readings give the same rows.
    width = first.count("\t")
    ahead = list[str]()

    def unquoted() -> Iterator[str]:
        nonlocal offset
        for line in texts:
            if '"' in line:
                as_rows = ((0, [each]) for each in chain([line], texts))
                ahead.extend(row[0] for _, row in first_rows(as_rows, _LOOKAHEAD_LINES))
                return
            offset += 1
            yield line

    yield from _parsed(unquoted(), path, offset, delimiter, is_padded, quoting=False)
    is_escaped = corpus.preparation > 2 and _has_escaped_quotes(ahead)
    quoting = is_escaped or _has_quoted_fields(ahead, width, '"' in first)
    for line, row in _parsed(chain(ahead, texts), path, offset, delimiter, is_padded, quoting):
        if quoting and not is_escaped and _may_be_several(row, width):
            raise DataError(
                f"{path}:{line}: a quote here would join several rows. If quotes are part of the text, set "
                "`quoting: false` on the source; otherwise `quoting: true`"
            )
        yield line, row


def _has_escaped_quotes(lines: list[str]) -> bool:
    """Only a program doubles the quotes inside a quoted field, and puts no other quote anywhere."""
    text = "".join(lines)
    fields = _WHOLE_QUOTED_FIELD.findall(text)
    return any('""' in field[1:-1] for field in fields) and '"' not in _WHOLE_QUOTED_FIELD.sub("", text)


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
    begins = offset + 1
    chars = 0
    fields = 0

    def measured() -> Iterator[str]:
        """With quoted line breaks, a row may span any number of lines."""
        nonlocal chars, fields
        for line in lines:
            chars = chars + len(line)
            fields = fields + line.count(delimiter)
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
            begins = offset + reader.line_num + 1
            chars = 0
            fields = 0
    except csv.Error as error:
        advice = "If quotes are part of the text, set `quoting: false` on the source"
        raise DataError(f"{path}:{begins}: broken quoting: {error}. {advice}".replace("\t", "\\t")) from None
