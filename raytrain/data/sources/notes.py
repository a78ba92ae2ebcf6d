"""What reading and tokenizing have to tell of a source. Each note is counted, and kept with its shard."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from raytrain.utils.formatting import plural

MAX_NOTES = 30  # different ones in a shard: their words come partly from the data
COLUMN = "column"


class Note(NamedTuple):
    """A warning, counted in `unit`. With the unit `COLUMN`, it is only the name of what was read."""

    text: str
    unit: str


Tally = tuple[tuple[Note, int], ...]


def tally_of(notes: Counter[Note]) -> Tally:
    ranked = sorted((+notes).items(), key=lambda each: (each[0].unit != COLUMN, -each[1], each[0]))
    rest = sum(count for _, count in ranked[MAX_NOTES:])
    return (*ranked[:MAX_NOTES], *([(Note("there are more warnings", "case"), rest)] if rest else []))


def summed(tallies: Iterable[Tally]) -> Tally:
    notes: Counter[Note] = Counter()
    for tally in tallies:
        notes.update(dict(tally))
    return tally_of(notes)


def columns_in(tally: Tally) -> list[str]:
    return [note.text for note, _ in tally if note.unit == COLUMN]


def warnings_of(source: str, tally: Tally) -> list[str]:
    warnings = [f"{source}: {note.text} ({plural(n, note.unit)})" for note, n in tally if note.unit != COLUMN]
    columns = columns_in(tally)
    if len(columns) > 1:
        warnings.append(f"{source}: its files are read from different columns: {'; '.join(columns)}")
    return warnings


def quoted(text: str, length: int = 60) -> str:
    """A name or a value from the data, fit for one line of a message."""
    shown = text[:length].encode(errors="replace").decode()
    return '"' + "".join(each if each.isprintable() else repr(each)[1:-1] for each in shown) + '"'
