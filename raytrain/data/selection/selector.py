"""Takes a source's pieces as they are read, and gives each part of them its side or leaves it out."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from raytrain.data.selection.cleaning import Cleaner
from raytrain.data.selection.holdout import Holdout
from raytrain.data.selection.overlap import HeldOutText
from raytrain.data.selection.rules import TO_THE_END, Span
from raytrain.data.selection.sections import Section, closing_piece, divided, overlaid, sections_of
from raytrain.data.sources.notes import Note
from raytrain.data.sources.pieces import Piece, Side
from raytrain.types.counts import Fate

BATCH_LENGTH = 2**19  # of the sections that are cleaned at once
_SECTION_OVERHEAD = 64
_TRAINED: tuple[Fate, ...] = ("read", "trained")


class Selected(NamedTuple):
    """What became of one piece."""

    length: int  # as it was read, so that cleaning moves no held-out text to another shard
    parts: Sequence[Piece]
    counted: Sequence[Fate] = ()


class Selector:
    def __init__(self, holdout: Holdout, held_out: HeldOutText | None, cleaner: Cleaner | None) -> None:
        self._holdout = holdout
        self._held_out = held_out
        self._cleaner = cleaner

    def select(self, pieces: Iterable[Piece | Note]) -> Iterator[Selected | Note]:
        for batch in batches_of(sections_of(pieces), BATCH_LENGTH if self._cleaner else 0):
            sections = [each for each in batch if isinstance(each, Section)]
            faults = iter(self._cleaner.faults_of(sections) if self._cleaner else ())
            for each in batch:
                if isinstance(each, Note):
                    yield each
                else:
                    yield from self._select_in(each, next(faults, None))

    def _select_in(self, section: Section, fault: Fate | None) -> Iterator[Selected]:
        """What is held out stays so whatever the cleaning, so that runs that differ in it can be compared."""
        spans: Sequence[Span] = self._holdout.spans(section)
        first = section.pieces[0]
        if self._held_out:
            spans = overlaid(spans, self._held_out.spans_in(section))
        if not (spans or fault) and len(section.pieces) == 1 and first.starts_document:
            yield Selected(len(first.content), section.pieces, _TRAINED)
            return

        counted: list[Fate] = ["read"] if first.starts_document else []
        counted += ["held_out" for span in spans if span.side is not Side.LEFT_OUT]
        if any(span.side is Side.LEFT_OUT and span.start < len(section.content) for span in spans):
            counted.append("overlapping")
        parts_of_each = _parts_of(section, spans)
        if fault and _has_training_text(parts_of_each):
            counted.append(fault)
            parts_of_each = _parts_of(section, overlaid(spans, [Span(0, TO_THE_END, Side.LEFT_OUT)]))
        if first.starts_document and _has_training_text(parts_of_each):
            counted.append("trained")
        for piece, parts in zip(section.pieces, parts_of_each, strict=True):
            yield Selected(len(piece.content), parts, counted if piece is first else ())


def _parts_of(section: Section, spans: Sequence[Span]) -> list[list[Piece]]:
    """Those of each piece that are not left out. A document keeps its start and its end token."""
    parts_of_each = []
    offset = 0
    is_start_due = section.pieces[0].starts_document
    for piece in section.pieces:
        parts = [part for part in divided(piece, offset, spans) if part.side is not Side.LEFT_OUT]
        if parts and is_start_due:
            parts[0] = parts[0]._replace(starts_document=True)
            is_start_due = False
        parts_of_each.append(parts)
        offset += len(piece.content)
    last = section.pieces[-1]
    is_closed = any(part.ends_document and not part.held_out for part in parts_of_each[-1])
    if last.ends_document and not is_closed and _has_training_text(parts_of_each):
        parts_of_each[-1].append(closing_piece(last))
    return parts_of_each


def _has_training_text(parts_of_each: Iterable[Iterable[Piece]]) -> bool:
    return any(not part.held_out for parts in parts_of_each for part in parts)


def batches_of(sections: Iterable[Section | Note], length: int) -> Iterator[list[Section | Note]]:
    batch: list[Section | Note] = []
    room = length
    for each in sections:
        batch.append(each)
        room -= _SECTION_OVERHEAD + (len(each.content) if isinstance(each, Section) else 0)
        if room < 0:
            yield batch
            batch = []
            room = length
    yield batch
