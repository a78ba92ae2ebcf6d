"""Tells the entries that this home wrote from those that another home has written since."""

import gzip
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from raytrain.archive.entries import Entry, generations, read_entry
from raytrain.archive.object_store import ObjectStore
from raytrain.errors import Damage
from raytrain.store import Store
from raytrain.store.archiving import ACCOUNTS

THREADS = 16
NAMED_RUNS = 10  # in one message


class Standing(Enum):
    OURS = auto()  # The home has all that the entry has.
    NEWER = auto()  # The entry has all that the home has, and more.
    DIVERGED = auto()  # Each has changes that the other lacks.
    DAMAGED = auto()


@dataclass(frozen=True)
class EntryFinding:
    standing: Standing
    generation: int = 0
    entry: Entry | None = None  # None where it did not have to be read, or could not be
    rows: Path | None = None  # its extract of the store, packed
    cause: str = ""  # of the damage


def survey(
    store: Store, objects: ObjectStore, sizes: Mapping[str, int], scratch: Path
) -> dict[str, EntryFinding]:
    """Of every entry in a listing of the archive."""
    found = generations(sizes)
    with ThreadPoolExecutor(THREADS) as threads:
        findings = threads.map(lambda name: examine(store, objects, name, found[name], scratch), found)
        return dict(zip(found, findings, strict=True))


def examine(
    store: Store, objects: ObjectStore, name: str, entries: Sequence[tuple[int, str]], scratch: Path
) -> EntryFinding:
    """Judges the newest of a name's entries that is whole. One that broke off leaves the one before it."""
    known = store.archiving.known_entry(name)
    cause = ""
    for generation, path in entries:
        if known and generation <= known.generation:
            return EntryFinding(Standing.OURS, generation)
        rows = scratch / f"{name}.gz"
        try:
            entry = read_entry(objects, path)
            objects.get(entry.rows, entry.files[entry.rows], rows)
        except Damage as damage:
            if path in store.archiving.own_paths(name):
                return EntryFinding(Standing.OURS, generation)
            cause = str(damage)
        else:
            return EntryFinding(_standing(store, name, path, entry, rows), generation, entry, rows)
    return EntryFinding(Standing.DAMAGED, cause=cause) if entries else EntryFinding(Standing.OURS)


def unpacked(rows: Path) -> Path:
    with gzip.open(rows) as packed, rows.with_suffix(".db").open("wb") as plain:
        shutil.copyfileobj(packed, plain)
    return rows.with_suffix(".db")


def _standing(store: Store, name: str, path: str, entry: Entry, rows: Path) -> Standing:
    archiving = store.archiving
    # A home of a release before 0.3.0 did not note its entries, and a crash may come before the note.
    is_unnoted = archiving.known_entry(name) is None or path in archiving.own_paths(name)
    if name == ACCOUNTS:
        return Standing.OURS if is_unnoted and archiving.state().url else Standing.NEWER
    has_other_files = any(
        file.startswith("runs/") and file != entry.rows and not archiving.file(file) for file in entry.files
    )
    if not store.runs.exists(name):
        was_removed_here = archiving.is_pending(name) and is_unnoted and not has_other_files
        return Standing.OURS if was_removed_here else Standing.NEWER
    ours, theirs = store.extracts.stories(name, unpacked(rows))
    rows.with_suffix(".db").unlink()
    if theirs.events <= ours.events and is_unnoted and (theirs.events < ours.events or not has_other_files):
        return Standing.OURS
    has_other_labels = archiving.is_pending(name) and ours.labels != theirs.labels
    return Standing.NEWER if ours.events <= theirs.events and not has_other_labels else Standing.DIVERGED


def resend_what_is_missing(store: Store, home_root: Path, sizes: Mapping[str, int]) -> None:
    """`sizes` is a listing of the whole archive. Another home may have removed what this one counts on."""
    for path, size in store.archiving.sizes().items():
        if sizes.get(path) != size and (home_root / path).exists():
            store.archiving.distrust(path)


def listed(names: Sequence[str]) -> str:
    shown = ["the accounts" if name == ACCOUNTS else name for name in names[:NAMED_RUNS]]
    more = f" and {len(names) - NAMED_RUNS:,} more" if len(names) > NAMED_RUNS else ""
    return ", ".join(shown) + more
