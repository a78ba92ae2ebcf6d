"""How preparations 1 and 2 hold out a share: by position. Runs that began with them need it unchanged."""

from collections.abc import Iterator
from dataclasses import dataclass

from raytrain.data.sources.pieces import Piece, Side, cut_near

FIRST_AFTER = 1024  # so that even a tiny corpus gets some validation data
MIN_STRIPE = 256
MAX_STRIPE = 8192


@dataclass
class PositionalHoldout:
    """Lengths are in characters, or in tokens for tokenized data."""

    share: float
    seen: int = 0
    held: int = 0

    def mark(self, piece: Piece) -> Iterator[Piece]:
        length = len(piece.content)
        is_whole = piece.starts_document and piece.ends_document
        if not self.share:
            yield piece
        elif piece.example or (is_whole and (self.held or length <= FIRST_AFTER)):
            yield self._whole_document(piece, length)
        else:
            yield from self._stripes(piece)

    def _whole_document(self, piece: Piece, length: int) -> Piece:
        is_due = self.held < self.share * self.seen
        self.seen += length
        if is_due and self.held + length <= max(FIRST_AFTER, 2 * self.share * self.seen):
            self.held += length
            return piece._replace(side=Side.VALIDATION)
        return piece

    def _stripes(self, piece: Piece) -> Iterator[Piece]:
        """A long document gives up evenly spaced stripes, which lengthen as the source does."""
        rest = piece.content
        done = 0
        while True:
            stripe = min(MAX_STRIPE, max(MIN_STRIPE, int(self.share * self.seen / 8)))
            due_at = int((self.held + stripe) / self.share) - stripe
            lead = max(0, (due_at if self.held else min(due_at, FIRST_AFTER)) - self.seen)
            start = cut_near(rest, lead)
            end = cut_near(rest, start + stripe)
            if end >= len(rest):
                break
            if start:
                yield piece.part(done, done + start)
            yield piece.part(done + start, done + end)._replace(side=Side.VALIDATION)
            self.seen += end
            self.held += end - start
            rest = rest[end:]
            done = done + end
        self.seen += len(rest)
        yield piece.part(done, len(piece.content))
