"""CSV and TSV files as records, named by their header."""

import re
from collections import Counter
from itertools import chain

from raytrain.data.sources.notes import quoted
from raytrain.data.sources.readers.records import Picker, Rows
from raytrain.data.sources.readers.rows import Row, first_rows, rows_of
from raytrain.data.sources.readers.streams import (
    numbered_lines,
    open_text,
)
from raytrain.data.sources.recipes import Corpus
from raytrain.errors import DataError

_NUMBER_OR_BLANK = re.compile(r"\s*+([-+]?[\d.,]+([eE][-+]?\d+)?|true|false)?\s*", re.IGNORECASE)
_DATA_NOT_A_NAME = re.compile(r"\s\S+[.!?]$|.{40}")


def read_delimited(path: str, pick: Picker, corpus: Corpus, *, prefers_tabs: bool = False) -> Rows:
    with open_text(path, corpus.encoding) as file:
        rows = rows_of(numbered_lines(file, path), path, corpus, prefers_tabs)
        header_line, header = next(rows, (0, []))
        if not header:
            return
        if corpus.header is False:
            rows = chain([(header_line, header)], rows)
            header = [str(n + 1) for n in range(len(header))]
        sample = list(first_rows(rows))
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
    repeated = [name for name, count in Counter(usual or names).items() if count > 1]
    if repeated:
        raise DataError(f"{place}: two columns are named {quoted(repeated[0])}; rename one")
