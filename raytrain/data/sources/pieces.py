"""Documents cut into pieces of bounded size.

The cuts depend on the text alone, not on the file format or on how it was read, so the same
documents always give the same tokens.
"""

import re
from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from raytrain.data.sources.notes import Note
from raytrain.data.sources.recipes import PREPARATION
from raytrain.errors import DataError

PIECE_LENGTH = 32_768
MAX_UNBROKEN = 2**20  # how long a cut is put off for lack of a space
CONTEXT_CHARS = 256
_MAX_BLANK_RUN = 2**24
_SEARCH_CHARS = 256
# Tokenizers attach a space to the word after it, so a token hardly ever lies across a cut here.
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")
_BEFORE_SPACE = re.compile(r"(?<=\S)\s")

Fragment = tuple[str, bool]  # some text, and whether a document ends after it
Content = str | np.ndarray[Any, Any]  # text, or the ids of tokenized data
Message = dict[str, Any]  # its role, its content, and any other field for the chat template


class Example(NamedTuple):
    messages: list[Message]
    first_answer: int  # the assistant's messages before this one belong to the prompt
    is_pair: bool  # it came as two texts, a prompt and a completion
    tools: list[Any] | None = None
    place: str = ""
    rejected: "Example | None" = None  # the same prompt with a worse answer, if this is a preference
    is_verbatim: bool = False  # Its two texts hold their own marks of turns, so no template applies.

    @property
    def all_messages(self) -> list[Message]:
        """For a preference, the rejected answer follows the chosen side."""
        rejected_answer = self.rejected.messages[self.first_answer :] if self.rejected else []
        return [*self.messages, *rejected_answer]

    @property
    def sides(self) -> list["Example"]:
        """Itself, or the chosen and the rejected side of a preference."""
        return [self._replace(rejected=None), self.rejected] if self.rejected else [self]

    @property
    def answers(self) -> list[int]:
        """The messages that are learnt."""
        turns = list(enumerate(self.messages))[self.first_answer :]
        return [i for i, message in turns if message["role"] == "assistant" and message.get("weight", 1)]

    @property
    def words(self) -> str:
        values = (value for message in self.all_messages for key, value in message.items() if key != "role")
        return "\n".join(map(str, [*values, *(self.tools or [])]))


class Side(IntEnum):
    """What a piece is used for. The first three are also the numbers of a shard's record batches."""

    TRAINING = 0
    VALIDATION = 1  # Preparations 1 and 2 put all that is held out here, and divide it when it is scored.
    TEST = 2
    LEFT_OUT = 3


class Piece(NamedTuple):
    content: Content
    starts_document: bool
    ends_document: bool
    side: Side = Side.TRAINING
    example: Example | None = None  # it is never cut, and `content` is only its words
    before: str = ""  # the document's text on each side, so that it can be tokenized as if it were whole
    after: str = ""

    @property
    def held_out(self) -> bool:
        return self.side is not Side.TRAINING

    def part(self, start: int, end: int) -> "Piece":
        text = self.content
        is_last = end == len(self.content)
        part = Piece(text[start:end], self.starts_document and not start, self.ends_document and is_last)
        if not isinstance(text, str):
            return part
        before = (self.before + text[max(0, start - CONTEXT_CHARS) : start])[-CONTEXT_CHARS:]
        after = (text[end : end + CONTEXT_CHARS] + self.after)[:CONTEXT_CHARS]
        return part._replace(before=before, after=after)


def record_pieces(records: Iterable[str | Example | Note], preparation: int) -> Iterator[Piece | Note]:
    for is_text, alike in groupby(records, key=lambda record: isinstance(record, str)):
        if is_text:
            yield from text_pieces(((str(text), True) for text in alike), preparation)
            continue
        for each in alike:
            assert not isinstance(each, str)
            yield each if isinstance(each, Note) else Piece(each.words, True, True, example=each)


def text_pieces(
    fragments: Iterable[Fragment], preparation: int = PREPARATION, before: str = ""
) -> Iterator[Piece]:
    """Blank lines around a document are dropped, and so is a document that has nothing else.

    `before` is the end of what precedes the fragments, if they begin inside a document.
    """
    pending = ""
    for text, ends in fragments:
        pending += text
        if not before and pending[:1].isspace():
            blank = len(pending) - len(pending.lstrip())
            pending = pending[pending.rfind("\n", 0, blank) + 1 :]
        position = 0
        length = len(pending.rstrip())
        while length - position > 2 * PIECE_LENGTH:
            cut = cut_near(pending, position + PIECE_LENGTH)
            if preparation > 1 and not _BEFORE_SPACE.match(pending, cut):
                # Inside a long word or number, each token may depend on where it began.
                space = _BEFORE_SPACE.search(pending, cut, cut + MAX_UNBROKEN)
                cut = space.start() if space else cut + MAX_UNBROKEN
            if cut + CONTEXT_CHARS > length:
                break
            after = pending[cut : cut + CONTEXT_CHARS]
            yield Piece(pending[position:cut], not before, False, before=before, after=after)
            position = cut
            before = pending[cut - CONTEXT_CHARS : cut]
        if ends:
            if length:
                yield Piece(pending[position:length], not before, True, before=before)
            pending = ""
            before = ""
        else:
            pending = pending[position:]
            if len(pending) > _MAX_BLANK_RUN:
                raise DataError(f"a document holds more than {_MAX_BLANK_RUN:,} blank characters in a row")


def cut_near(content: Content, position: int) -> int:
    """The first good place to cut at or after `position`."""
    if not isinstance(content, str) or position == 0:
        return position
    end = position + _SEARCH_CHARS
    match = _BETWEEN_WORDS.search(content, position, end) or _BEFORE_SPACE.search(content, position, end)
    return match.start() if match else position
