"""Plain text, in fragments, so that a file of any size needs little memory."""

import re
from collections.abc import Iterator

from raytrain.data.pieces import Fragment
from raytrain.data.readers.streams import open_text, require_unicode

READ_CHARS = 2**20
_LONGEST_DIVIDER = 4096
_DIVIDERS = {"line": r"\n", "blank_line": r"\n[ \t]*\n"}


def read_text(path: str, documents: str | None, separator: str | None) -> Iterator[Fragment]:
    divider = re.escape(separator) if separator else _DIVIDERS.get(documents or "file")
    line, tail = 1, ""
    with open_text(path) as file:
        while chunk := file.read(READ_CHARS):
            require_unicode(chunk, path, line)
            line += chunk.count("\n")
            *finished, rest = re.split(divider, tail + chunk) if divider else [tail + chunk]
            yield from ((document, True) for document in finished)
            # The next chunk may complete a divider that begins in this one.
            yield rest[:-_LONGEST_DIVIDER], False
            tail = rest[-_LONGEST_DIVIDER:]
    yield tail, True
