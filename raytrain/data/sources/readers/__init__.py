"""A corpus as documents, whatever its files are."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from raytrain.data.sources.pieces import Example, Piece, record_pieces, text_pieces
from raytrain.data.sources.readers import columnar, streams, tables, tokenized
from raytrain.data.sources.readers.columns import Picker, Records, RecordText
from raytrain.data.sources.readers.examples import NotExamples, RecordExample
from raytrain.data.sources.recipes import ChangeGuard, Corpus, PinnedFile
from raytrain.errors import DataError

_RECORD_READERS: dict[str, Callable[[str, Picker], Records]] = {
    "jsonl": tables.read_json_lines,
    "json": tables.read_json,
    "csv": tables.read_delimited,
    "tsv": partial(tables.read_delimited, prefers_tabs=True),
    "parquet": columnar.read_parquet,
    "arrow": columnar.read_arrow,
}


@dataclass(frozen=True)
class Part:
    """A stretch of a corpus that can be read without reading those before it: a file, usually."""

    pieces: Callable[[], Iterator[Piece]]
    check_unchanged: Callable[[], None] = lambda: None


def parts_of(corpus: Corpus) -> list[Part]:
    if corpus.hub:
        from raytrain.data.sources.readers import hub

        return [Part(read) for read in hub.part_readers(corpus.hub, partial(_picker, corpus))]
    return [Part(partial(_read_file, file, corpus), ChangeGuard(file).check) for file in corpus.files]


def all_pieces(corpus: Corpus) -> Iterator[Piece]:
    for part in parts_of(corpus):
        part.check_unchanged()
        yield from part.pieces()
        part.check_unchanged()


def first_example(corpus: Corpus, *, required: bool) -> Example | None:
    """None if the corpus is text."""
    try:
        if any(file.format not in _RECORD_READERS for file in corpus.files):
            raise NotExamples(f"{corpus.location}: examples need a format with records, such as JSON Lines")
        return next((piece.example for piece in all_pieces(replace(corpus, examples=True))), None)
    except NotExamples:
        if required:
            raise
        return None


def _picker(corpus: Corpus) -> Picker:
    return RecordExample(corpus.column) if corpus.examples else RecordText(corpus.column)


def _read_file(file: PinnedFile, corpus: Corpus) -> Iterator[Piece]:
    try:
        if file.dtype:
            yield from tokenized.read_ids(file)
        elif file.format == "text":
            yield from text_pieces(streams.read_text(file.path, corpus.documents, corpus.separator))
        else:
            yield from record_pieces(_RECORD_READERS[file.format](file.path, _picker(corpus)))
    except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
        raise DataError(f"{file.path}: cannot be read as {file.format}: {error}") from None
