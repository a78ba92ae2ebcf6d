"""Which field of a record is its text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from raytrain.data.sources.pieces import Example
from raytrain.data.sources.readers.streams import require_small_record
from raytrain.errors import DataError

Records = Iterator[str | Example]
_OBVIOUS = ("text", "content")


class Picker(Protocol):
    """Takes what is trained on out of a source's records."""

    wanted: str | None  # the source's `column`

    def columns(self, names: Sequence[str], strings: Sequence[str], place: str) -> list[str]:
        """Those that it needs. `strings` are those of `names` that hold text."""

    def __call__(self, record: Any, place: str) -> str | Example: ...


def named(wanted: str, names: Sequence[str]) -> str | None:
    """In any letter case."""
    alike = (name for name in names if name.strip().lower() == wanted.lower())
    return wanted if wanted in names else next(alike, None)


def _text_column(names: Sequence[str], strings: Sequence[str], wanted: str | None, place: str) -> str:
    for candidate in [wanted] if wanted else _OBVIOUS:
        if found := named(candidate, names):
            return found
    if not wanted and len(strings) == 1:
        return strings[0]
    cause = f'no column "{wanted}"' if wanted else "cannot tell which column holds the text"
    listed = ", ".join(name[:60] for name in names[:50]) or "none"
    raise DataError(
        f"{place}: {cause}. The columns are: {listed}. Set `column` on the source, or `examples: true`"
    )


class RecordText:
    """Takes the text out of each record, from the column that the first one decides on."""

    def __init__(self, wanted: str | None) -> None:
        self.wanted = wanted
        self._column: str | None = None

    def columns(self, names: Sequence[str], strings: Sequence[str], place: str) -> list[str]:
        self._column = _text_column(names, strings, self.wanted, place)
        return [self._column]

    def __call__(self, record: Any, place: str) -> str:
        if isinstance(record, Mapping):
            if self._column is None:
                strings = [name for name, value in record.items() if isinstance(value, str)]
                self.columns(list(record), strings, place)
            if self._column not in record:
                raise DataError(f'{place}: the record has no "{self._column}"')
            record = record[self._column]
        return require_text(record, place)


def require_text(value: Any, place: str) -> str:
    if not isinstance(value, str):
        raise DataError(f"{place}: expected text, not {'null' if value is None else type(value).__name__}")
    require_small_record(place, len(value))
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise DataError(f"{place}: the text holds half of a surrogate pair") from None
    return value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value
