"""Reads a corpus, and groups what is selected of it into the contents of shards."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice

from raytrain.data.cache.entries import CacheEntrySpec
from raytrain.data.selection.cleaning import Cleaner
from raytrain.data.selection.contamination import ItemText, TaskReader
from raytrain.data.selection.holdout import Holdout
from raytrain.data.selection.overlap import HeldOutText
from raytrain.data.selection.rules import Cleaning, HeldOutSource, Selection
from raytrain.data.selection.sections import Section, sections_of
from raytrain.data.selection.selector import BATCH_LENGTH, Selected, Selector, batches_of
from raytrain.data.selection.version2 import PositionalHoldout
from raytrain.data.sources.notes import Note
from raytrain.data.sources.pieces import Piece
from raytrain.data.sources.readers import Part, all_pieces, parts_of
from raytrain.data.sources.recipes import Corpus
from raytrain.types.counts import Fate

FIRST_SHARD_LENGTH = 2**20
PIECE_OVERHEAD = 16  # so that a shard of very short documents does not outgrow memory
# Validation draws on so many leading shards of a large source, and on all of one that is read whole.
FILE_VALIDATION_SHARDS = 24
HUB_VALIDATION_SHARDS = 8


@dataclass(frozen=True)
class Cursor:
    """Where a shard begins: a part, and how many pieces and notes to skip in it."""

    part: int = 0
    seen: int = 0  # These two are a positional holdout's state at the start of the part.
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
    counts: Counter[str]  # of its documents, by their fate


# What a part gave, with the cursor of the part's start.
_PartOutcome = tuple[Cursor, Part, Iterable[Selected | Note]]


def shard_length(number: int) -> int:
    """Small shards first, so that a small corpus is tokenized in parallel; then fewer files."""
    return FIRST_SHARD_LENGTH << min(number // 8, 3)


def shards_covering(length: int) -> int:
    count = 0
    while length > 0:
        length -= shard_length(count)
        count += 1
    return count


def no_tasks(*_: object) -> list[ItemText]:
    """The task reader for entries that are not decontaminated."""
    raise AssertionError("an entry that is decontaminated needs a reader of tasks")


def cut_shards(
    recipe: CacheEntrySpec, read_task: TaskReader = no_tasks, number: int = 0, start: Cursor = Cursor()
) -> Iterator[Cut]:
    if recipe.selection:
        outcomes = _selected_by_content(recipe.corpus, recipe.selection, read_task, start.part)
    else:
        outcomes = _selected_by_position(recipe, start)
    first = start
    pieces: list[Piece] = []
    notes: Counter[Note] = Counter()
    counted: list[Fate] = []
    length = 0
    limit = shard_length(number)
    for at, part, outcome in outcomes:
        skip = first.skip if at.part == first.part else 0
        part.check_unchanged()
        for position, each in enumerate(islice(outcome, skip, None), start=skip):
            if isinstance(each, Note):
                notes[each] += 1
                continue
            if length >= limit:
                part.check_unchanged()
                following = Cursor(at.part, at.seen, at.held, position)
                yield Cut(number, pieces, length, start, following, notes, Counter(counted))
                number += 1
                start = following
                pieces = []
                notes = Counter()
                counted = []
                length = 0
                limit = shard_length(number)
            pieces += each.parts
            counted += each.counted
            length += each.length + PIECE_OVERHEAD
        part.check_unchanged()
    yield Cut(number, pieces, length, start, None, notes, Counter(counted))


def _selected_by_position(recipe: CacheEntrySpec, start: Cursor) -> Iterator[_PartOutcome]:
    holdout = PositionalHoldout(recipe.held_out, start.seen, start.held)

    def marked(part: Part) -> Iterator[Selected | Note]:
        for each in part.pieces():
            if isinstance(each, Note):
                yield each
            else:
                yield from (Selected(len(piece.content), [piece]) for piece in holdout.mark(each))

    for index, part in enumerate(parts_of(recipe.corpus, first=start.part), start=start.part):
        yield Cursor(index, holdout.seen, holdout.held), part, marked(part)


def _selected_by_content(
    corpus: Corpus, selection: Selection, read_task: TaskReader, first_part: int
) -> Iterator[_PartOutcome]:
    with ExitStack() as stack:
        cleaner = None
        if selection.cleaning != Cleaning():
            cleaner = stack.enter_context(closing(Cleaner(selection.cleaning, read_task)))
        holdout = Holdout(selection.shares, dict(selection.exceptions))
        if cleaner and selection.cleaning.deduplicate == "near":
            for batch in batches_of(_scored_documents(corpus, selection, holdout), BATCH_LENGTH):
                cleaner.note_held_out([each for each in batch if isinstance(each, Section)])
        selector = Selector(holdout, _held_out_text(selection.held_out_sources), cleaner)

        # Whether a document is a duplicate depends on all that come before it.
        first_read = 0 if selection.cleaning.deduplicate else first_part
        for index, part in enumerate(parts_of(corpus, selection.blocks, first_read), start=first_read):
            outcome = selector.select(part.pieces())
            if index >= first_part:
                yield Cursor(index), part, outcome
                continue
            for _ in outcome:
                pass
            part.check_unchanged()


def _held_out_text(sources: Iterable[HeldOutSource]) -> HeldOutText | None:
    text = None
    for section in _sections_in(sources):
        text = text or HeldOutText(finds_passages=True)
        text.add(section.content, has_lines=section.is_plain_text, identity=section.identity)
    return text


def _sections_in(sources: Iterable[HeldOutSource]) -> Iterator[Section]:
    for source in sources:
        recipe = CacheEntrySpec(source.corpus, None, 0.0, selection=Selection(source.blocks))
        pieces = (piece for cut in islice(cut_shards(recipe), source.shards) for piece in cut.pieces)
        yield from (each for each in sections_of(pieces) if isinstance(each, Section))


def _scored_documents(corpus: Corpus, selection: Selection, holdout: Holdout) -> Iterator[Section]:
    """The held-out ones that a validation or the test may come to score."""
    yield from _sections_in(selection.held_out_sources)
    if not selection.shares.total:
        return
    is_read_whole = not (corpus.hub or selection.blocks)
    shards = HUB_VALIDATION_SHARDS if corpus.hub else FILE_VALIDATION_SHARDS
    room = sum(map(shard_length, range(shards + 1)))
    for section in sections_of(all_pieces(corpus, selection.blocks)):
        assert isinstance(section, Section)
        if any(span.end - span.start >= len(section.content) for span in holdout.spans(section)):
            yield section
        room -= len(section.content)
        if room < 0 and not is_read_whole:
            return
