"""Which field of a record is its text."""

from collections.abc import Mapping, Sequence
from typing import Any

from raytrain.errors import DataError

_OBVIOUS = ("text", "content")


def text_column(names: Sequence[str], strings: Sequence[str], wanted: str | None, place: str) -> str:
    """`strings` are those of `names` that hold text."""
    if wanted and wanted in names:
        return wanted
    for candidate in [wanted] if wanted else _OBVIOUS:
        matches = [name for name in names if name.strip().lower() == candidate.lower()]
        if matches:
            return candidate if candidate in matches else matches[0]
    if not wanted and len(strings) == 1:
        return strings[0]
    cause = f'no column "{wanted}"' if wanted else "cannot tell which column holds the text"
    listed = ", ".join(name[:60] for name in names[:50]) or "none"
    raise DataError(f"{place}: {cause}. The columns are: {listed}. Set `column` on the source")


class RecordText:
    """Takes the text out of each record, from the column that the first one settles."""

    def __init__(self, wanted: str | None) -> None:
        self._wanted = wanted
        self._column: str | None = None

    def __call__(self, record: Any, place: str) -> str:
        if isinstance(record, Mapping):
            if self._column is None:
                strings = [name for name, value in record.items() if isinstance(value, str)]
                self._column = text_column(list(record), strings, self._wanted, place)
            if self._column not in record:
                raise DataError(f'{place}: the record has no "{self._column}"')
            record = record[self._column]
        return require_text(record, place)


def require_text(value: Any, place: str) -> str:
    if not isinstance(value, str):
        raise DataError(f"{place}: expected text, not {'null' if value is None else type(value).__name__}")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise DataError(f"{place}: the text holds half of a surrogate pair") from None
    return value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value
