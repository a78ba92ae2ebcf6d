"""A run that starts from another's weights, or learns from them, has seen what that one was trained on."""

from collections.abc import Iterable

from raytrain.control.models.provenance import entries_of
from raytrain.data.cache.entries import CacheEntrySpec
from raytrain.data.cache.pinning import Pinned
from raytrain.errors import DataError
from raytrain.spec.sections.references import run_and_step
from raytrain.store import Store


def check_held_out_data(store: Store, pinned: Pinned) -> list[str]:
    """Refuses a fork that turns a file of its parent's training into held-out data. Returns warnings."""
    spec = pinned.spec
    start = run_and_step(spec.checkpoint.start or spec.model.base)
    teacher = run_and_step(spec.distill.teacher) if spec.distill else None
    warnings = []
    if start and store.runs.exists(start[0]):
        warnings += _seen_by(store, start[0], pinned, is_forked=bool(spec.checkpoint.start))
    if teacher and store.runs.exists(teacher[0]):
        warnings += _seen_by(store, teacher[0], pinned, is_forked=False)
    return list(dict.fromkeys(warnings))


def _seen_by(store: Store, parent: str, pinned: Pinned, *, is_forked: bool) -> list[str]:
    entries = [(use, entry) for use, _, _, entry in entries_of(store, parent)]
    trained = [entry for use, entry in entries if use == "training"]
    trained_files = _digests_of(trained)
    scored_files = _digests_of(entry for use, entry in entries if use != "training")

    warnings = []
    count = len(pinned.plan.sources)
    for entry in pinned.recipes[count:]:
        seen = [file for file in entry.corpus.files if file.size and file.digest in trained_files]
        # A fine-tune may mean to measure what it forgets, and the fork of an old run has to go on as it was.
        if is_forked and any(file.digest not in scored_files for file in seen):
            raise DataError(
                f"{seen[0].path} cannot be held out, since the parent run {parent} was trained on it"
            )
        if seen:
            warnings.append(
                f"{parent} was trained on {seen[0].path}, so the loss on it is not of unseen text"
            )
    for entry in pinned.recipes[:count]:
        if any(_holds_out_more(entry, earlier) for earlier in trained):
            warnings.append(
                f"{parent} held out another part of {entry.corpus.location}, and was trained on some of what "
                "is held out now, so the loss on that is not of unseen text"
            )
    return warnings


def _digests_of(entries: Iterable[CacheEntrySpec]) -> set[str]:
    return {file.digest for entry in entries for file in entry.corpus.files}


def _holds_out_more(entry: CacheEntrySpec, earlier: CacheEntrySpec) -> bool:
    if not entry.held_out or _digests_of([entry]).isdisjoint(_digests_of([earlier])):
        return False
    if entry.selection is None or earlier.selection is None:
        return (entry.held_out, entry.corpus.key) != (earlier.held_out, earlier.corpus.key)
    if entry.selection.shares != earlier.selection.shares:
        return True
    # A small source that has changed may reach its share with other documents.
    has_changed = entry.corpus.key != earlier.corpus.key
    return has_changed and entry.selection.exceptions != earlier.selection.exceptions
