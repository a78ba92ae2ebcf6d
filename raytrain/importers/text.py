"""Values as text that every YAML reader and terminal takes the same way."""

import re
from decimal import Decimal
from typing import Any

from raytrain.utils.formatting import as_written, shortened

_PLAIN = re.compile(r"(?:[A-Za-z/]|\.\.?/|1-sqrt$)(?:[\w./+@-]|:(?=/))*", re.ASCII)
_KEYWORDS = {"y", "n", "yes", "no", "on", "off", "true", "false", "null"}


def printable(text: str) -> str:
    """On one line, and without anything that a terminal acts on."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def scalar(value: bool | float | str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        # YAML 1.1 reads 3e-05 as text.
        digits = f"{Decimal(repr(value)):f}"
        return digits if "." in digits else f"{digits}.0"
    if isinstance(value, int) or (_PLAIN.fullmatch(value) and value.lower() not in _KEYWORDS):
        return str(value)
    return '"' + printable(re.sub(r'["\\]', r"\\\g<0>", value)) + '"'


def brief(value: Any) -> str:
    """A value of the input, short enough for a message."""
    return printable(shortened(as_written(value), 80))
