"""A section is what is judged as one: a whole document, or about a million characters of a longer one."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from raytrain.data.selection.rules import Span
from raytrain.data.sources.notes import Note
from raytrain.data.sources.pieces import Content, Example, Piece, Side

SECTION_LENGTH = 2**20
_SPACES = b" \t\r\f\v"


class Section(NamedTuple):
    pieces: Sequence[Piece]
    content: Content

    @property
    def is_whole(self) -> bool:
        return self.pieces[0].starts_document and self.pieces[-1].ends_document

    @property
    def identity(self) -> int:
        """Sections that share it fall on one side. Preferences go by their prompt, which many may have."""
        example = self.pieces[0].example
        if example and example.rejected:
            prompt = example._replace(messages=example.messages[: example.first_answer], rejected=None)
            return fingerprint(_text_of(prompt))
        return fingerprint(self.content)

    @property
    def is_plain_text(self) -> bool:
        """Only that has lines which can be taken out of it."""
        return isinstance(self.content, str) and not self.pieces[0].example


def sections_of(pieces: Iterable[Piece | Note]) -> Iterator[Section | Note]:
    pending: list[Piece] = []
    length = 0
    for piece in pieces:
        if isinstance(piece, Note):
            yield piece
            continue
        if piece.starts_document and pending:  # A block of a long document ended before it.
            yield _joined(pending)
            pending = []
            length = 0
        pending.append(piece)
        length += len(piece.content)
        if piece.ends_document or length >= SECTION_LENGTH:
            yield _joined(pending)
            pending = []
            length = 0
    if pending:
        yield _joined(pending)


def _joined(pieces: list[Piece]) -> Section:
    first = pieces[0]
    if first.example:
        return Section(pieces, _text_of(first.example))
    if len(pieces) == 1:
        return Section(pieces, first.content)
    if isinstance(first.content, str):
        return Section(pieces, "".join(str(piece.content) for piece in pieces))
    return Section(pieces, np.concatenate([piece.content for piece in pieces]))


def _text_of(example: Example) -> str:
    """Without roles and weights, so that a chat is a copy of the prompt and completion that it spells."""
    return "\n".join(f"{each['content']}{each.get('tool_calls', '')}" for each in example.all_messages)


def folded(text: str) -> bytes:
    """The text without what differs between copies that were saved otherwise. Line breaks stay."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", "")
    return text.encode().translate(None, _SPACES)


def fingerprint(content: Content) -> int:
    """It is the same for copies that differ only in their spaces, line breaks or Unicode form."""
    if isinstance(content, str):
        return xxh3_64_intdigest(folded(content).replace(b"\n", b""))
    return xxh3_64_intdigest(content.astype("<u4").tobytes())


def overlaid(spans: Sequence[Span], below: Iterable[Span]) -> list[Span]:
    """Both are in order. Those below keep only what the others do not cover."""
    result = list(spans)
    for start, end, side in below:
        for upper in spans:
            if upper.end <= start or upper.start >= end:
                continue
            if upper.start > start:
                result.append(Span(start, upper.start, side))
            start = upper.end
        if start < end:
            result.append(Span(start, end, side))
    return sorted(result)


def divided(piece: Piece, offset: int, spans: Sequence[Span]) -> Iterator[Piece]:
    """The parts of a piece, each with its side. The piece begins at `offset` in the spans' section."""
    length = len(piece.content)
    done = 0
    for span in spans:
        start = max(0, span.start - offset)
        end = min(length, span.end - offset)
        if start >= end:
            continue
        if end - start == length or piece.example:
            yield piece._replace(side=span.side)
            return
        if start > done:
            yield piece.part(done, start)
        yield piece.part(start, end)._replace(side=span.side)
        done = end
    if not done:
        yield piece
    elif done < length:
        yield piece.part(done, length)


def closing_piece(piece: Piece) -> Piece:
    """It gives the end token to a document whose own end is not trained on."""
    return Piece(piece.content[:0], False, True, Side.TRAINING)
