"""Groups a corpus's pieces into the contents of shards, and chooses those that are held out."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from raytrain.data.sources.notes import Note
from raytrain.data.sources.pieces import Piece, cut_near
from raytrain.data.sources.readers import parts_of
from raytrain.data.sources.recipes import CacheEntrySpec

FIRST_AFTER = 1024  # so that even a tiny corpus gets some validation data
MIN_STRIPE, MAX_STRIPE = 256, 8192


@dataclass
class Holdout:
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
            return piece._replace(held_out=True)
        return piece

    def _stripes(self, piece: Piece) -> Iterator[Piece]:
        """A long document gives up evenly spaced stripes, which lengthen as the source does."""
        rest, done = piece.content, 0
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
            yield piece.part(done + start, done + end)._replace(held_out=True)
            self.seen += end
            self.held += end - start
            rest, done = rest[end:], done + end
        self.seen += len(rest)
        yield piece.part(done, len(piece.content))


FIRST_SHARD_LENGTH = 2**20
PIECE_OVERHEAD = 16  # so that a shard of very short documents does not outgrow memory


@dataclass(frozen=True)
class Cursor:
    """Where a shard begins: the holdout's state at the start of a part, and pieces to skip in it."""

    part: int = 0
    seen: int = 0
    held: int = 0
    skip: int = 0


@dataclass(frozen=True)
class Cut:
    number: int
    pieces: list[Piece]
    length: int
    start: Cursor
    following: Cursor | None  # None: the source ends here
    notes: Counter[Note]


def shard_length(number: int) -> int:
    """Small shards first, so that a small corpus is tokenized in parallel; then fewer files."""
    return FIRST_SHARD_LENGTH << min(number // 8, 3)


def shards_covering(length: int) -> int:
    count = 0
    while length > 0:
        length -= shard_length(count)
        count += 1
    return count


def cut_shards(recipe: CacheEntrySpec, number: int = 0, start: Cursor = Cursor()) -> Iterator[Cut]:
    holdout = Holdout(recipe.held_out, start.seen, start.held)
    parts = parts_of(recipe.corpus)
    pieces, notes = list[Piece](), Counter[Note]()
    length, skip = 0, start.skip
    for index in range(start.part, len(parts)):
        part, seen, held = parts[index], holdout.seen, holdout.held
        part.check_unchanged()
        flagged: Iterator[Piece | Note] = chain.from_iterable(
            [each] if isinstance(each, Note) else holdout.mark(each) for each in part.pieces()
        )
        for position, piece in enumerate(flagged):
            if position < skip:
                continue
            if isinstance(piece, Note):
                notes[piece] += 1
                continue
            if length >= shard_length(number):
                part.check_unchanged()
                following = Cursor(index, seen, held, position)
                yield Cut(number, pieces, length, start, following, notes)
                number, pieces, length, start, notes = number + 1, [], 0, following, Counter()
            pieces.append(piece)
            length += len(piece.content) + PIECE_OVERHEAD
        part.check_unchanged()
        skip = 0
    yield Cut(number, pieces, length, start, None, notes)
