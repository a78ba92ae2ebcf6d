"""Records, whatever file they came from, and the protocol by which text or examples are taken out of them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, Protocol

from raytrain.data.sources.notes import Note
from raytrain.data.sources.pieces import Example
from raytrain.data.sources.readers.streams import require_small_record
from raytrain.errors import DataError
from raytrain.spec.sections.reading import TEMPLATE_PART

Rows = Iterator[tuple[Any, str]]  # each record with its place, for errors
Records = Iterator[str | Example | Note]
SAMPLE_RECORDS, SAMPLE_CHARS = 1000, 2**20  # that a choice of columns goes by
HEAD_RECORDS, HEAD_CHARS = 20, 2**15  # the same, for each of the many blocks of a large file
MAX_DEPTH = 4  # of the nested fields that are offered as columns


class Picker(Protocol):
    """Takes what is trained on out of one file's records."""

    wanted: str | None  # the source's `column`
    chosen: str | None  # once it is the only column that is still needed

    def columns(self, names: Sequence[str], strings: Sequence[str], place: str) -> list[str]:
        """Those of a table that it needs. `strings` are those of `names` that hold text."""

    def records(self, rows: Rows, head: Sequence[Any] = ()) -> Records:
        """`head` has the file's first records, if the rows come from a later part of it."""


class NotExamples(DataError):
    pass


def sampled(rows: Rows, head: Sequence[Any] = ()) -> tuple[list[Any], str, Rows]:
    """The first records, the place of the very first, and all the rows again."""
    taken = first_of(rows, HEAD_RECORDS if head else SAMPLE_RECORDS, SAMPLE_CHARS)
    if not taken:
        return [], "", rows
    return [*head, *(record for record, _ in taken)], taken[0][1], chain(taken, rows)


def first_of(rows: Rows, most_records: int, most_chars: int) -> list[tuple[Any, str]]:
    taken = []
    chars = 0
    for row in rows:
        taken.append(row)
        chars += size_of(row[0])
        if len(taken) == most_records or chars > most_chars:
            break
    return taken


def size_of(value: Any) -> int:
    """About how many characters it holds."""
    size = 0
    waiting = [value]
    while waiting:
        match waiting.pop():
            case str() | bytes() as text:
                size += len(text)
            case dict() as inner:
                waiting += inner.values()
            case list() as inner:
                waiting += inner
            case None:
                pass
            case _:
                size += 1
    return size


def named(wanted: str, names: Sequence[str]) -> str | None:
    """In any letter case."""
    alike = (name for name in names if name.strip().lower() == wanted.lower())
    return wanted if wanted in names else next(alike, None)


def field(record: Any, path: str) -> Any:
    """The value of a column, dotted or not. None if it is not there."""
    if isinstance(record, list):
        head, dot, rest = path.partition(".")
        value = record[int(head)] if head.isdecimal() and int(head) < len(record) else None
        return field(value, rest) if dot else value
    if not isinstance(record, dict):
        return None
    if path in record:
        return record[path]
    name = named(path, list(record))
    if name:
        return record[name]
    name = next((name for name in record if path.lower().startswith(f"{name.strip().lower()}.")), None)
    return None if name is None else field(record[name], path[len(name.strip()) + 1 :])


def leaves(sample: Sequence[Any]) -> dict[str, list[Any]]:
    """The values of each column that are not null, with nested columns under dotted names."""
    found: dict[str, list[Any]] = {}

    def walk(record: Mapping[str, Any], prefix: str, depth: int) -> None:
        for name, value in record.items():
            name.encode()  # half of a surrogate pair could stand in no message
            if isinstance(value, dict) and value and depth < MAX_DEPTH:
                walk(value, f"{prefix}{name}.", depth + 1)
            else:
                found.setdefault(f"{prefix}{name}", []).extend([] if value is None else [value])

    for record in sample:
        if isinstance(record, dict):
            walk(record, "", 1)
    return found


def listed(names: Sequence[str]) -> str:
    return ", ".join(name[:60] for name in names[:50]) or "none"


def columns_of(template: str) -> list[str]:
    return [match[1] for match in TEMPLATE_PART.finditer(template) if match[1]]


def require_columns(paths: Sequence[str], sample: Sequence[Any], place: str) -> None:
    known = list(leaves(sample))
    for path in paths:
        if not named(path, known) and all(field(record, path) is None for record in sample):
            raise DataError(f'{place}: no column "{path}". The columns are: {listed(known)}')


def filled(template: str, record: Any, place: str) -> str:
    """A null column gives no text."""

    def text_of(path: str) -> str:
        value = field(record, path)
        if isinstance(value, list | dict):
            raise DataError(f'{place}: "{path}" holds several values; name one of them, as in "{path}.0"')
        return "" if value is None else str(value)

    return require_text(TEMPLATE_PART.sub(lambda m: text_of(m[1]) if m[1] else m[0][0], template), place)


def unpadded(record: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives every nested record the fields of all the others, as nulls."""
    return {name: _without_nulls(value) for name, value in record.items()}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(inner) for name, inner in value.items() if inner is not None}
    is_nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
    return list(map(_without_nulls, value)) if is_nested else value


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
