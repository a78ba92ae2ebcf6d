"""Groups a corpus's pieces into the contents of shards, from any shard on."""

from collections.abc import Iterator
from dataclasses import dataclass

from raytrain.data.holdout import Holdout
from raytrain.data.pieces import Piece
from raytrain.data.readers import parts_of
from raytrain.data.recipes import Recipe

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


def shard_length(number: int) -> int:
    """Small shards first, so that a small corpus is tokenized in parallel; then fewer files."""
    return FIRST_SHARD_LENGTH << min(number // 8, 3)


def shards_covering(length: int) -> int:
    count = 0
    while length > 0:
        length -= shard_length(count)
        count += 1
    return count


def cut_shards(recipe: Recipe, number: int = 0, start: Cursor = Cursor()) -> Iterator[Cut]:
    holdout = Holdout(recipe.held_out, start.seen, start.held)
    parts = parts_of(recipe.corpus)
    pieces: list[Piece] = []
    length, skip = 0, start.skip
    for index in range(start.part, len(parts)):
        part, seen, held = parts[index], holdout.seen, holdout.held
        part.check_unchanged()
        marked = (piece for unmarked in part.pieces() for piece in holdout.mark(unmarked))
        for position, piece in enumerate(marked):
            if position < skip:
                continue
            if length >= shard_length(number):
                part.check_unchanged()
                following = Cursor(index, seen, held, position)
                yield Cut(number, pieces, length, start, following)
                number, pieces, length, start = number + 1, [], 0, following
            pieces.append(piece)
            length += len(piece.content) + PIECE_OVERHEAD
        part.check_unchanged()
        skip = 0
    yield Cut(number, pieces, length, start, None)
