"""A source's `min_chars`, `max_chars`, `decontaminate` and `deduplicate`, applied in that order."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from raytrain.data.selection.contamination import ItemIndex, ItemText, TaskReader
from raytrain.data.selection.duplicates import DuplicateFinder
from raytrain.data.selection.rules import Cleaning, TaskReference
from raytrain.data.selection.sections import Section
from raytrain.data.sources.access_policy import AccessPolicy
from raytrain.data.sources.recipes import Corpus, digest_of
from raytrain.errors import DataError
from raytrain.spec import Source
from raytrain.spec.sections.evaluation import Task
from raytrain.types.counts import Fate


def cleaning_of(
    source: Source, corpus: Corpus, read_task: TaskReader, access: AccessPolicy | None
) -> Cleaning:
    tasks = source.decontamination_tasks
    if corpus.tokenized and (tasks or source.min_chars or source.max_chars or source.deduplicate == "near"):
        raise DataError(f"{corpus.location} is tokenized, so its only cleaning is `deduplicate: exact`")
    references = [
        TaskReference(task.model_dump(mode="json", exclude_none=True), digest_of(read_task(task, access)))
        for task in tasks
    ]
    return Cleaning(
        deduplicate=None if source.deduplicate == "none" else source.deduplicate,
        min_chars=source.min_chars or None,
        max_chars=source.max_chars,
        tasks=tuple(references),
    )


class Cleaner:
    def __init__(self, cleaning: Cleaning, read_task: TaskReader) -> None:
        self._cleaning = cleaning
        items = [item for task in cleaning.tasks for item in _items_of(task, read_task)]
        self._items = ItemIndex(items) if items else None
        self._duplicates = None
        if cleaning.deduplicate:
            self._duplicates = DuplicateFinder(near=cleaning.deduplicate == "near")

    def close(self) -> None:
        if self._duplicates:
            self._duplicates.close()

    def note_held_out(self, sections: Sequence[Section]) -> None:
        """Their near copies then count as duplicates, even those that are read before them."""
        assert self._duplicates
        self._duplicates.are_repeats(sections)

    def faults_of(self, sections: Sequence[Section]) -> list[Fate | None]:
        """Why each is left out, or None. Call it with all of a source's sections, in order."""
        faults = [self._fault_of_length(section) for section in sections]
        if self._items:
            numbers = _without_a_fault(faults)
            texts = [str(sections[number].content) for number in numbers]
            _mark(faults, numbers, self._items.quote_an_item(texts), "contaminated")
        if self._duplicates:
            numbers = _without_a_fault(faults)
            repeats = self._duplicates.are_repeats([sections[number] for number in numbers])
            _mark(faults, numbers, repeats, "duplicates")
        return faults

    def _fault_of_length(self, section: Section) -> Fate | None:
        """A document that has several sections is longer than any bound can be."""
        least = self._cleaning.min_chars
        most = self._cleaning.max_chars
        if most and (not section.is_whole or len(section.content) > most):
            return "too_long"
        if least and section.is_whole and len(section.content) < least:
            return "too_short"
        return None


def _without_a_fault(faults: Sequence[Fate | None]) -> list[int]:
    return [number for number, fault in enumerate(faults) if not fault]


def _mark(faults: list[Fate | None], numbers: Iterable[int], found: Iterable[bool], fault: Fate) -> None:
    for number, is_found in zip(numbers, found, strict=True):
        if is_found:
            faults[number] = fault


def _items_of(reference: TaskReference, read_task: TaskReader) -> list[ItemText]:
    """The path was checked against its owner's rights only when it was pinned, so no error may quote it."""
    task = Task.model_validate(reference.task)
    with suppress(DataError):
        items = read_task(task, None)
        if digest_of(items) == reference.digest:
            return items
    raise DataError(
        f"the task {task.name} changed, or cannot be read, before all tokens were cleaned of it. "
        "Put the old content back and retry, or submit again to take the new"
    )
