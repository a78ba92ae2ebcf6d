"""Documents cut into pieces of bounded size.

The cuts depend on the text alone, not on the file format or on how it was read, so the same
documents always give the same tokens.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from raytrain.errors import DataError

PIECE_LENGTH = 32_768
_MAX_BLANK_RUN = 2**24
_SEARCH_CHARS = 256
# Tokenizers attach a space to the word after it, so a cut here changes no token.
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")
_BEFORE_SPACE = re.compile(r"(?<=\S)\s")

Fragment = tuple[str, bool]  # some text, and whether a document ends after it
Content = str | np.ndarray[Any, Any]  # text, or the ids of tokenized data


Message = dict[str, str]  # its role and its content


class Example(NamedTuple):
    messages: list[Message]
    first_answer: int  # the assistant's messages before this one belong to the prompt
    is_pair: bool  # it came as two texts, a prompt and a completion


class Piece(NamedTuple):
    content: Content
    starts_document: bool
    ends_document: bool
    held_out: bool = False
    example: Example | None = None  # it is never cut, and `content` is only its words


def record_pieces(records: Iterable[str | Example]) -> Iterator[Piece]:
    for is_text, alike in groupby(records, key=lambda record: isinstance(record, str)):
        if is_text:
            yield from text_pieces((str(text), True) for text in alike)
            continue
        for example in alike:
            assert isinstance(example, Example)
            yield Piece(
                "\n".join(message["content"] for message in example.messages), True, True, False, example
            )


def text_pieces(fragments: Iterable[Fragment]) -> Iterator[Piece]:
    """Blank lines around a document are dropped, and so is a document that has nothing else."""
    pending, at_start = "", True
    for text, ends in fragments:
        pending += text
        if at_start and pending[:1].isspace():
            blank = len(pending) - len(pending.lstrip())
            pending = pending[pending.rfind("\n", 0, blank) + 1 :]
        position, length = 0, len(pending.rstrip())
        while length - position > 2 * PIECE_LENGTH:
            cut = cut_near(pending, position + PIECE_LENGTH)
            yield Piece(pending[position:cut], at_start, False)
            position, at_start = cut, False
        if ends:
            if length:
                yield Piece(pending[position:length], at_start, True)
            pending, at_start = "", True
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
