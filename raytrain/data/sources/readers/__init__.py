"""A corpus as documents, whatever its files are."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import pyarrow as pa

from raytrain.data.sources.notes import Note
from raytrain.data.sources.pieces import Example, Piece, record_pieces, text_pieces
from raytrain.data.sources.readers import columnar, json_files, streams, tables, tokenized, version1
from raytrain.data.sources.readers.columns import TextPicker
from raytrain.data.sources.readers.examples import ExamplePicker
from raytrain.data.sources.readers.records import NotExamples, Picker, Rows, unpadded
from raytrain.data.sources.recipes import ChangeGuard, Corpus, PinnedFile
from raytrain.errors import DataError
from raytrain.utils.formatting import plural

MAX_BAD_FILES, MAX_SEARCH_SECONDS = 50, 20.0  # for the other bad files of a folder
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
    """A stretch of a corpus that can be read without reading those before it: a file, usually."""

    pieces: Read
    check_unchanged: Callable[[], None] = lambda: None


def parts_of(corpus: Corpus) -> list[Part]:
    if corpus.hub:
        from raytrain.data.sources.readers import hub

        return [Part(partial(_read_stream, rows, corpus)) for rows in hub.part_readers(corpus.hub)]
    return [
        Part(partial(_read_among_others, corpus, index), ChangeGuard(file).check)
        for index, file in enumerate(corpus.files)
    ]


def all_pieces(corpus: Corpus) -> Iterator[Piece]:
    for part in parts_of(corpus):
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
    try:
        if file.format in _RECORD_READERS:
            yield from _RECORD_READERS[file.format](file.path, pick, corpus)
    except (OSError, UnicodeError, RecursionError, pa.ArrowException) as error:
        raise DataError(f"{file.path}: cannot be read as {file.format}: {error}") from None


def _picker(corpus: Corpus) -> Picker:
    if corpus.preparation == 1:
        return (version1.RecordExample if corpus.examples else version1.RecordText)(corpus.column)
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
        if not (others := _faults_in(corpus.files[index + 1 :], corpus)):
            raise
        advice = "Mend these files, or list them under `exclude` on the source"
        raise DataError("\n".join([str(error), *others, advice])) from None


def _faults_in(files: Sequence[PinnedFile], corpus: Corpus) -> list[str]:
    faults, deadline = list[str](), time.monotonic() + MAX_SEARCH_SECONDS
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
    try:
        if file.dtype:
            yield from tokenized.read_ids(file)
        elif file.format == "text":
            if corpus.template:
                raise DataError(f"{file.path}: `template` needs a format with records, such as JSON Lines")
            yield from text_pieces(streams.read_text(file.path, corpus), corpus.preparation)
        else:
            pick = _picker(corpus)
            rows = _RECORD_READERS[file.format](file.path, pick, corpus)
            yield from record_pieces(pick.records(rows), corpus.preparation)
    except (OSError, UnicodeError, RecursionError, pa.ArrowException) as error:
        raise DataError(f"{file.path}: cannot be read as {file.format}: {error}") from None
