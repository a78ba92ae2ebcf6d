"""Chooses the held-out share of small sources, for which a draw would give far too much or nothing.

Each takes its documents in the order of their fingerprints until it has its share. The outcome is kept as
exceptions to the usual draw, and all of a run's sources follow them, so copies still fall on one side.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from raytrain.data.selection.holdout import STRIPE_LENGTH, is_held_out_whole, whole_spans
from raytrain.data.selection.overlap import MIN_CONTAINED_BYTES, HeldOutText
from raytrain.data.selection.rules import TO_THE_END, Exceptions, Shares, Span
from raytrain.data.selection.sections import Section, fingerprint, folded, overlaid, sections_of
from raytrain.data.sources.pieces import Content, Piece, Side, cut_near
from raytrain.data.sources.readers import all_pieces
from raytrain.data.sources.recipes import Corpus

# Lengths are in characters, or in ids for tokenized data.
MAX_SOURCE_LENGTH = 2**22
MAX_TOTAL_LENGTH = 2**24
MAX_FILE_BYTES = 8 * MAX_SOURCE_LENGTH  # Files may hold much besides their text.
SHORT_LENGTH = 1024  # So much may be held out even where it is more than twice the share.
MIN_STRIPE_LENGTH = 256
MAX_REPEATED_SHARE = 1 / 3  # of a stripe's text, in lines that also stand elsewhere


class _Candidate(NamedTuple):
    draw: int
    section: int  # its fingerprint
    start: int
    end: int
    length: int  # with that of its copies in the source


def exceptions_for(corpora: Sequence[Corpus], shares: Shares) -> list[Exceptions]:
    """For each corpus. A small one gets only those that concern it, so it is cached alike in any mixture."""
    sources: list[list[Section] | None] = []
    room = MAX_TOTAL_LENGTH
    for corpus in corpora:
        sections = _read_if_small(corpus, min(MAX_SOURCE_LENGTH, room))
        room -= sum(len(section.content) for section in sections or ())
        sources.append(sections)
    survey = _Survey([sections or [] for sections in sources], shares)
    exceptions = survey.exceptions()
    return [
        exceptions if sections is None else {key: exceptions[key] for key in copies if key in exceptions}
        for sections, copies in zip(sources, survey.copies, strict=True)
    ]


def _read_if_small(corpus: Corpus, room: int) -> list[Section] | None:
    if corpus.hub or corpus.preparation < 3 or sum(file.size for file in corpus.files) > MAX_FILE_BYTES:
        return None
    pieces: list[Piece] = []
    for piece in all_pieces(corpus):
        pieces.append(piece)
        room -= len(piece.content)
        if room < 0:
            return None
    return [section for section in sections_of(pieces) if isinstance(section, Section)]


class _Survey:
    def __init__(self, sources: Sequence[Sequence[Section]], shares: Shares) -> None:
        self._shares = shares
        self._sections: dict[int, Section] = {}
        self.copies: list[Counter[int]] = []  # of each section, in each source
        for sections in sources:
            keys = [section.identity for section in sections]
            self.copies.append(Counter(keys))
            self._sections |= zip(keys, sections, strict=True)
        self._spans: defaultdict[int, list[Span]] = defaultdict(list)
        self._taken: set[int] = set()  # the candidates' draws

    def exceptions(self) -> Exceptions:
        decided: set[int] = set()
        for copies in self.copies:
            # An earlier source's choice stands, so that one which a fork adds changes nothing before it.
            free = [key for key in copies if key not in decided]
            self._hold_out(copies, free, Side.VALIDATION, self._shares.validation)
            self._hold_out(copies, free, Side.TEST, self._shares.test)
            decided.update(copies)
        self._leave_out_repeats()
        exceptions = {}
        for key, section in self._sections.items():
            spans = tuple(sorted(self._spans.get(key, ())))
            if not is_held_out_whole(section) or spans != whole_spans(key, self._shares):
                exceptions[key] = spans
        return exceptions

    def _length_of(self, key: int) -> int:
        return len(self._sections[key].content)

    def _hold_out(self, copies: Counter[int], free: list[int], side: Side, share: float) -> None:
        if not share:
            return
        total = sum(self._length_of(key) * count for key, count in copies.items())
        target = share * total
        # Twice a large share would leave nothing to train on.
        most = min(2 * target, target + (1 - self._shares.total) * total / 4)
        most = max(most, min(SHORT_LENGTH, total / 5))
        held = 0
        for key in copies.keys() & self._spans.keys():
            spans = (span for span in self._spans[key] if span.side is side)
            held += copies[key] * sum(min(span.end, self._length_of(key)) - span.start for span in spans)
        long = [key for key in free if self._is_divided(key, max(most, SHORT_LENGTH))]
        candidates = [*self._documents(set(free) - set(long), copies), *self._stripes(long, copies, target)]
        held = self._take(candidates, side, held, target, most)
        if not held:
            self._take(self._lines(long, copies), side, held, target, most)

    def _is_divided(self, key: int, most: float) -> bool:
        section = self._sections[key]
        return not section.pieces[0].example and (not section.is_whole or len(section.content) > most)

    def _take(
        self, candidates: Iterable[_Candidate], side: Side, held: int, target: float, most: float
    ) -> int:
        # The usual draw gives the test what follows the validation's share, and so needs few exceptions.
        origin = int(self._shares.validation * 2**64) if side is Side.TEST else 0
        for candidate in sorted(candidates, key=lambda each: ((each.draw - origin) % 2**64, each)):
            if held >= target:
                break
            is_further_from_target = held and held + candidate.length / 2 > target
            if held + candidate.length > most or is_further_from_target or candidate.draw in self._taken:
                continue
            spans = self._spans[candidate.section]
            if not any(span.start < candidate.end and candidate.start < span.end for span in spans):
                spans.append(Span(candidate.start, candidate.end, side))
                self._taken.add(candidate.draw)
                held += candidate.length
        return held

    def _documents(self, keys: Iterable[int], copies: Counter[int]) -> Iterator[_Candidate]:
        for key in keys:
            yield _Candidate(key, key, 0, TO_THE_END, self._length_of(key) * copies[key])

    def _stripes(self, keys: Iterable[int], copies: Counter[int], target: float) -> Iterator[_Candidate]:
        length = min(STRIPE_LENGTH, max(MIN_STRIPE_LENGTH, int(target / 8)))
        for key in keys:
            content = self._sections[key].content
            start = 0
            while start < len(content):
                end = _end_of_stripe(content, start, length)
                stripe = content[start:end]
                is_a_scrap = len(stripe) < length // 4
                if not is_a_scrap and not (isinstance(stripe, str) and self._is_repeated(stripe)):
                    yield _Candidate(fingerprint(stripe), key, start, end, len(stripe) * copies[key])
                start = end

    def _is_repeated(self, stripe: str) -> bool:
        lines = folded(stripe).split(b"\n")
        repeated = sum(len(line) for line in lines if self._line_counts[line] > 1)
        return repeated >= MAX_REPEATED_SHARE * sum(map(len, lines))

    @cached_property
    def _line_counts(self) -> Counter[bytes]:
        counts: Counter[bytes] = Counter()
        for section in self._sections.values():
            if section.is_plain_text:
                counts.update(folded(str(section.content)).split(b"\n"))
        return counts

    def _lines(self, keys: Iterable[int], copies: Counter[int]) -> Iterator[_Candidate]:
        """For a text whose lines repeat so often that no stripe of it is new."""
        for key in keys:
            if not self._sections[key].is_plain_text:
                continue
            start = 0
            for line in str(self._sections[key].content).split("\n"):
                end = start + len(line) + 1
                if len(folded(line)) >= MIN_CONTAINED_BYTES:
                    length = len(line) * copies[key] * self._line_counts[folded(line)]
                    yield _Candidate(fingerprint(line), key, start, end, length)
                start = end

    def _leave_out_repeats(self) -> None:
        """What is held out may also stand inside a longer document."""
        held_out = HeldOutText(finds_passages=False)
        for key, spans in self._spans.items():
            section = self._sections[key]
            for span in spans:
                held_out.add(section.content[span.start : span.end], has_lines=section.is_plain_text)
        for key, section in self._sections.items():
            if isinstance(section.content, str) and "\n" not in section.content and key not in self._taken:
                continue  # Most are such, and this one has no line to lose.
            repeats = held_out.spans_in(section)
            if repeats:
                self._spans[key] = overlaid(sorted(self._spans[key]), _within(repeats, section))


def _within(spans: Iterable[Span], section: Section) -> Iterator[Span]:
    for span in spans:
        yield span._replace(end=min(span.end, len(section.content)))


def _end_of_stripe(content: Content, start: int, length: int) -> int:
    """After a line if one ends near enough, and else between two words."""
    end = start + length
    if isinstance(content, str):
        line_end = content.find("\n", end, end + length)
        if line_end >= 0:
            return line_end + 1
    return min(len(content), cut_near(content, end))
