"""Where the blocks of a text or JSON Lines file begin: after a divider, so that no document is cut."""

import re
from collections.abc import Iterator, Sequence

import pyarrow as pa

from raytrain.data.sources.files import Block
from raytrain.data.sources.pieces import CONTEXT_CHARS, Piece, text_pieces
from raytrain.data.sources.readers.streams import open_seekable, read_text
from raytrain.data.sources.recipes import Corpus, PinnedFile

_FIRST_LOOK_BYTES = 2**14
_LINE_BREAK = rb"(?:\r\n|\n|\r(?=[^\n]))"
# In a file that is one document: the end of a line, else that of a word, else that of any character.
_INSIDE_A_DOCUMENT = (
    rb"(?<=\S)(?=\r?\n)",
    rb"(?<=\S)(?= \S)",
    rb"(?<=\S)(?=[!-~\xc2-\xf4])",
)


def is_one_document(file: PinnedFile, corpus: Corpus) -> bool:
    return file.format == "text" and not corpus.separator and corpus.documents in (None, "file")


def _dividers(file: PinnedFile, corpus: Corpus) -> Sequence[bytes]:
    """Patterns whose end is a place to begin, with the best first."""
    if is_one_document(file, corpus):
        return _INSIDE_A_DOCUMENT
    if file.format != "text" or corpus.documents == "line":
        return [_LINE_BREAK]
    if corpus.separator:
        return [_LINE_BREAK.join(map(re.escape, corpus.separator.encode().split(b"\n")))]
    return [_LINE_BREAK + rb"[ \t]*" + _LINE_BREAK]


def extent_of(file: PinnedFile, block: Block, corpus: Corpus) -> range:
    """A block without a divider is empty, and its bytes belong to the block before it."""
    dividers = _dividers(file, corpus)
    with open_seekable(file.path) as stream:
        start = _start_of(stream, block.part_of(file.size), dividers) if block.number else 0
        if start is None:
            return range(0)
        for number in range(block.number + 1, block.total):
            end = _start_of(stream, Block(number, block.total).part_of(file.size), dividers)
            if end is not None:
                return range(start, end)
    return range(start, file.size)


def _start_of(stream: pa.NativeFile, rough: range, dividers: Sequence[bytes]) -> int | None:
    for length in (min(_FIRST_LOOK_BYTES, len(rough)), len(rough)):
        content = stream.read_at(length, rough.start)
        for divider in dividers:
            match = re.search(divider, content)
            if match:
                return rough.start + match.end()
    return None


def line_at(path: str, offset: int) -> int:
    """It reads all that comes before, so it is only for an error's message."""
    line = 1
    with open_seekable(path) as stream:
        for start in range(0, offset, 2**24):
            line += stream.read_at(min(2**24, offset - start), start).count(b"\n")
    return line


def pieces_inside(file: PinnedFile, extent: range, corpus: Corpus, first_line: int) -> Iterator[Piece]:
    """Those of a stretch of a file that is one document. Only the file's own ends are the document's."""
    context_bytes = min(extent.start, CONTEXT_CHARS)
    with open_seekable(file.path) as stream:
        before = stream.read_at(context_bytes, extent.start - context_bytes).decode(errors="ignore")
        is_at_a_space = stream.read_at(1, extent.start) == b" "
    fragments = read_text(file.path, corpus, extent, first_line)
    for number, piece in enumerate(text_pieces(fragments, before=before)):
        if number == 0 and not is_at_a_space:
            # A token across the cut would go to the piece before it, which does not know what follows.
            piece = piece._replace(before="")
        yield piece._replace(ends_document=piece.ends_document and extent.stop == file.size)
