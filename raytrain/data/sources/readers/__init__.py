"""A corpus as documents, whatever its files are."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from raytrain.data.sources.files import WHOLE_FILE, Block
from raytrain.data.sources.notes import Note
from raytrain.data.sources.pieces import Example, Piece, record_pieces, text_pieces
from raytrain.data.sources.readers import columnar, extents, json_files, streams, tables, tokenized, version1
from raytrain.data.sources.readers.columns import TextPicker
from raytrain.data.sources.readers.examples import ExamplePicker
from raytrain.data.sources.readers.preferences import PreferencePicker
from raytrain.data.sources.readers.records import (
    HEAD_CHARS,
    HEAD_RECORDS,
    NotExamples,
    Picker,
    Rows,
    first_of,
    unpadded,
)
from raytrain.data.sources.recipes import ChangeGuard, Corpus, PinnedFile
from raytrain.errors import DataError
from raytrain.utils.formatting import plural
from raytrain.utils.spreading import spread_order

MAX_BAD_FILES, MAX_SEARCH_SECONDS = 50, 20.0  # for the other bad files of a folder
MAX_KEPT_HEADS = 256
_RECORD_READERS: dict[str, Callable[[str, Picker, Corpus], Rows]] = {
    "jsonl": json_files.read_json_lines,
    "json": json_files.read_json,
    "csv": tables.read_delimited,
    "tsv": partial(tables.read_delimited, prefers_tabs=True),
    "parquet": columnar.read_parquet,
    "arrow": columnar.read_arrow,
}
Read = Callable[[], Iterator[Piece | Note]]


@dataclass(frozen=True)
class Part:
    """A stretch of a corpus that can be read without reading those before it: a file or a block."""

    pieces: Read
    check_unchanged: Callable[[], None] = lambda: None


def parts_of(corpus: Corpus, blocks: Sequence[int] = (), first: int = 0) -> Iterator[Part]:
    """From the part with the number `first` on. `blocks` says how many each file is divided into.

    Without blocks, the files are read in order.
    """
    if corpus.hub:
        from raytrain.data.sources.readers import hub

        for rows in hub.part_readers(corpus.hub)[first:]:
            yield Part(partial(_read_stream, rows, corpus))
    elif blocks:
        yield from _spread_parts(corpus, blocks, first)
    else:
        for index in range(first, len(corpus.files)):
            guard = ChangeGuard(corpus.files[index])
            yield Part(partial(_read_among_others, corpus, index), guard.check)


def _spread_parts(corpus: Corpus, blocks: Sequence[int], first: int) -> Iterator[Part]:
    order = spread_order(sum(blocks))
    starts = np.cumsum([0, *blocks])
    files = np.searchsorted(starts, order, side="right") - 1
    first_visits = set(np.unique(files, return_index=True)[1].tolist())
    guard_of = cache(lambda index: ChangeGuard(corpus.files[index]))
    head_of = lru_cache(MAX_KEPT_HEADS)(lambda index: _head_of(corpus.files[index], corpus))
    for position in range(first, len(order)):
        index = int(files[position])
        block = Block(int(order[position] - starts[index]), blocks[index], position in first_visits)
        if block.total == 1:
            read = partial(_read_among_others, corpus, index)
        else:
            read = partial(_read_block, corpus.files[index], block, corpus, partial(head_of, index))
        yield Part(read, guard_of(index).check)


def all_pieces(corpus: Corpus, blocks: Sequence[int] = ()) -> Iterator[Piece]:
    for part in parts_of(corpus, blocks):
        part.check_unchanged()
        yield from (piece for piece in part.pieces() if isinstance(piece, Piece))
        part.check_unchanged()


def first_example(corpus: Corpus, *, required: bool) -> Example | None:
    """None if the corpus is text."""
    required = required or bool(corpus.prompt)
    try:
        if corpus.template or any(file.format not in _RECORD_READERS for file in corpus.files):
            raise NotExamples(f"{corpus.location}: examples need a format with records, such as JSON Lines")
        left_out = None  # it stands for records that have the form, and nothing to learn
        for each in chain.from_iterable(part.pieces() for part in parts_of(replace(corpus, examples=True))):
            if isinstance(each, Piece):
                return each.example
            left_out = Example([], 0, False)
        return left_out
    except NotExamples:
        if required:
            raise
        return None


def rows_of(file: PinnedFile, pick: Picker, corpus: Corpus) -> Rows:
    """Its records as they are, each with its place. Text and tokens have none."""
    if file.format in _RECORD_READERS:
        with _naming_faults(file):
            yield from _RECORD_READERS[file.format](file.path, pick, corpus)


def _picker(corpus: Corpus) -> Picker:
    if corpus.preparation == 1:
        return (version1.RecordExample if corpus.examples else version1.RecordText)(corpus.column)
    if corpus.preferences:
        return PreferencePicker(corpus)
    return (ExamplePicker if corpus.examples else TextPicker)(corpus)


def _read_stream(read: Callable[[], Rows], corpus: Corpus) -> Iterator[Piece | Note]:
    rows = read() if corpus.preparation == 1 else ((unpadded(record), place) for record, place in read())
    return record_pieces(_picker(corpus).records(rows), corpus.preparation)


def _read_among_others(corpus: Corpus, index: int) -> Iterator[Piece | Note]:
    """One bad file is seldom alone, so its error names the others too."""
    try:
        yield from _read_file(corpus.files[index], corpus)
    except NotExamples:
        raise
    except DataError as error:
        others = _faults_in(corpus.files[index + 1 :], corpus)
        if not others:
            raise
        advice = "Mend these files, or list them under `exclude` on the source"
        raise DataError("\n".join([str(error), *others, advice])) from None


def _faults_in(files: Sequence[PinnedFile], corpus: Corpus) -> list[str]:
    faults = list[str]()
    deadline = time.monotonic() + MAX_SEARCH_SECONDS
    for done, file in enumerate(files):
        try:
            is_late = any(time.monotonic() > deadline for _ in _read_file(file, corpus))
        except NotExamples:
            continue
        except DataError as error:
            faults.append(str(error))
            is_late = time.monotonic() > deadline
        if (is_late or len(faults) == MAX_BAD_FILES) and done + 1 < len(files):
            return [*faults, f"{plural(len(files) - done - 1, 'more file')} were not checked"]
    return faults


def _read_file(file: PinnedFile, corpus: Corpus) -> Iterator[Piece | Note]:
    with _naming_faults(file):
        if file.dtype and corpus.preparation < 3:
            yield from tokenized.read_ids(file)
        elif file.dtype:
            yield from tokenized.read_documents(file, WHOLE_FILE)
        elif file.format == "text":
            _require_no_template(file, corpus)
            yield from text_pieces(streams.read_text(file.path, corpus), corpus.preparation)
        else:
            pick = _picker(corpus)
            rows = _RECORD_READERS[file.format](file.path, pick, corpus)
            yield from record_pieces(pick.records(rows), corpus.preparation)


def _require_no_template(file: PinnedFile, corpus: Corpus) -> None:
    if corpus.template:
        raise DataError(f"{file.path}: `template` needs a format with records, such as JSON Lines")


def _head_of(file: PinnedFile, corpus: Corpus) -> list[Any]:
    """Its first records. They help to choose the column, so that all its blocks choose alike."""
    return [
        record for record, _ in first_of(rows_of(file, _picker(corpus), corpus), HEAD_RECORDS, HEAD_CHARS)
    ]


def _read_block(
    file: PinnedFile, block: Block, corpus: Corpus, head: Callable[[], list[Any]]
) -> Iterator[Piece | Note]:
    with _naming_faults(file):
        if file.dtype:
            yield from tokenized.read_documents(file, block)
            return
        if file.format in ("parquet", "arrow"):
            pick = _picker(corpus)
            read = columnar.read_parquet if file.format == "parquet" else columnar.read_arrow
            records = pick.records(read(file.path, pick, corpus, block), head())
            pieces = record_pieces(records, corpus.preparation)
        else:
            pieces = _read_lines(file, extents.extent_of(file, block, corpus), corpus, head)
        for piece in pieces:
            is_about_the_file = isinstance(piece, Note) and piece.unit == "file"
            if block.is_read_first or not is_about_the_file:
                yield piece


def _read_lines(
    file: PinnedFile, extent: range, corpus: Corpus, head: Callable[[], list[Any]]
) -> Iterator[Piece | Note]:
    def read(first_line: int, label: str) -> Iterator[Piece | Note]:
        if file.format != "text":
            pick = _picker(corpus)
            rows = json_files.read_json_lines(file.path, pick, corpus, extent, first_line)
            rows = ((record, place + label) for record, place in rows)
            return record_pieces(pick.records(rows, head()), corpus.preparation)
        _require_no_template(file, corpus)
        if extents.is_one_document(file, corpus):
            return extents.pieces_inside(file, extent, corpus, first_line)
        return text_pieces(streams.read_text(file.path, corpus, extent, first_line))

    if not extent:
        return
    try:
        yield from read(1, f" after byte {extent.start:,}")
    except DataError:
        # Counting the lines before a block is slow, so it is done only to meet the fault again at its line.
        for _ in read(extents.line_at(file.path, extent.start), ""):
            pass
        raise


@contextmanager
def _naming_faults(file: PinnedFile) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError, RecursionError, pa.ArrowException) as error:
        raise DataError(f"{file.path}: cannot be read as {file.format}: {error}") from None
