"""Finds held-out text in what would be trained on: as a document, or as lines inside a longer one."""

from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from raytrain.data.selection.rules import TO_THE_END, Span
from raytrain.data.selection.sections import Section, fingerprint, folded
from raytrain.data.sources.pieces import Content, Side

# Both are in bytes without spaces.
MIN_CONTAINED_BYTES = 16  # A shorter document, such as "Yes.", stands inside others by chance.
MIN_PASSAGE_BYTES = 160  # It is about 50 tokens.


class _Line(NamedTuple):
    number: int
    text: bytes  # folded
    fingerprint: int


class HeldOutText:
    def __init__(self, *, finds_passages: bool) -> None:
        """With `finds_passages`, a long enough part of a document counts too."""
        self._finds_passages = finds_passages
        self._documents: set[int] = set()
        # The length of each line, or 0 for one that several documents have, such as a template's.
        self._lines: dict[int, int] = {}
        self._line_counts: dict[int, set[int]] = {}  # of the documents that begin with a line

    def add(self, content: Content, *, has_lines: bool, identity: int | None = None) -> None:
        """`identity` is that of a whole section."""
        identity = fingerprint(content) if identity is None else identity
        if identity in self._documents:
            return
        self._documents.add(identity)
        if not has_lines:
            return
        lines = _lines_of(str(content))
        for key, length in {line.fingerprint: len(line.text) for line in lines}.items():
            self._lines[key] = 0 if key in self._lines else length
        if sum(len(line.text) for line in lines) >= MIN_CONTAINED_BYTES:
            self._line_counts.setdefault(lines[0].fingerprint, set()).add(len(lines))

    def spans_in(self, section: Section) -> list[Span]:
        if section.identity in self._documents:
            return [Span(0, TO_THE_END, Side.LEFT_OUT)]
        return self.spans_inside(section)

    def spans_inside(self, section: Section) -> list[Span]:
        if not section.is_plain_text:
            return []
        text = str(section.content)
        if self._lines.keys().isdisjoint(map(xxh3_64_intdigest, folded(text).split(b"\n"))):
            return []
        found: set[int] = set()
        for is_known, run in groupby(_lines_of(text), key=lambda line: line.fingerprint in self._lines):
            if is_known:
                for first, last in self._matches(list(run)):
                    found.update(range(first.number, last.number + 1))
        return _spans_of_lines(text, found) if found else []

    def _matches(self, run: list[_Line]) -> Iterator[tuple[_Line, _Line]]:
        """The first and the last line of each. Every line of the run is in the held-out text."""
        for start, line in enumerate(run):
            for count in self._line_counts.get(line.fingerprint, ()):
                lines = run[start : start + count] if start + count <= len(run) else []
                if lines and xxh3_64_intdigest(b"".join(each.text for each in lines)) in self._documents:
                    yield lines[0], lines[-1]
        if self._finds_passages:
            telling = [line for line in run if self._lines[line.fingerprint]]
            if sum(len(text) for text in {line.text for line in telling}) >= MIN_PASSAGE_BYTES:
                yield telling[0], telling[-1]


def _lines_of(text: str) -> list[_Line]:
    """Blank ones are passed over."""
    numbered = enumerate(folded(text).split(b"\n"))
    return [_Line(number, line, xxh3_64_intdigest(line)) for number, line in numbered if line]


def _spans_of_lines(text: str, numbers: set[int]) -> list[Span]:
    """The blank lines after a line go with it."""
    lines = text.split("\n")
    starts = list(accumulate((len(line) + 1 for line in lines), initial=0))
    spans: list[Span] = []
    for number, line in enumerate(lines):
        follows_one = bool(spans) and spans[-1].end == starts[number]
        if number in numbers or (follows_one and not line.strip()):
            start = spans.pop().start if follows_one else starts[number]
            spans.append(Span(start, starts[number + 1], Side.LEFT_OUT))
    return spans
