"""Keeps the files that are named for validation, testing or a task out of the sources that cover them."""

import filecmp
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath

from raytrain.data.sources.access_policy import AccessPolicy
from raytrain.data.sources.listing import ListedFile, Listing, list_files
from raytrain.errors import DataError, Problem, SpecError
from raytrain.spec import Source, Spec
from raytrain.spec.sections.reading import Readable
from raytrain.utils.formatting import some_of


class HeldOutFiles:
    """A file counts by its content, so a link to it, a copy and a second upload of it count too."""

    def __init__(self, spec: Spec, access: AccessPolicy | None = None, *, local_only: bool = False) -> None:
        self._spec = spec
        self._by_size: defaultdict[int, list[tuple[ListedFile, str]]] = defaultdict(list)
        for key, named in _named_for_scoring(spec):
            if _is_listable(named, local_only=local_only):
                with suppress(DataError):  # Whatever reads those files will report it.
                    for file in list_files(named, access).files:
                        self._by_size[file.size].append((file, key))

    def without_them(self, source: Source, listing: Listing) -> tuple[list[ListedFile], list[str]]:
        """The files that are left to train on, and a note for each key that took some."""
        if source.preparation:  # The fork of an old run keeps its parent's tokens.
            return listing.files, []
        kept = []
        taken = defaultdict(list)
        for file in listing.files:
            key = self._key_naming(file)
            if key:
                taken[key].append(PurePosixPath(file.path).name)
            else:
                kept.append(file)
        if not any(file.size for file in kept):
            raise DataError(_nothing_left(source, " and ".join(taken)))
        return kept, [f"left out {some_of(names)}, which {key} names" for key, names in taken.items()]

    def check_stream(self, source: Source) -> None:
        for key, named in _named_for_scoring(self._spec):
            if (
                isinstance(named, Source)
                and _stream_of(named) == _stream_of(source)
                and not source.preparation
            ):
                raise DataError(_nothing_left(source, key))

    def _key_naming(self, file: ListedFile) -> str | None:
        for named, key in self._by_size.get(file.size, ()) if file.size else ():
            is_local = not any(each.path.startswith("s3://") for each in (file, named))
            if named.path == file.path or (is_local and filecmp.cmp(named.path, file.path, shallow=False)):
                return key
        return None


def check_something_is_left(spec: Spec, access: AccessPolicy | None = None) -> None:
    """Refuses a spec at once, where its local files show that it would fail."""
    if not any(_named_for_scoring(spec)):
        return
    held_out = HeldOutFiles(spec, access, local_only=True)
    for index, source in enumerate(spec.data.sources):
        try:
            if source.hub:
                held_out.check_stream(source)
            elif _is_listable(source, local_only=True):
                held_out.without_them(source, list_files(source, access))
        except DataError as error:
            raise SpecError([Problem(("data", "sources", index), f"data.sources.{index}: {error}")]) from None


def _named_for_scoring(spec: Spec) -> Iterator[tuple[str, Readable]]:
    for source in spec.data.validation_sources:
        yield "data.validation", source
    for source in spec.data.test_sources:
        yield "data.test", source
    for task in spec.eval.tasks if spec.eval else ():
        yield "eval.tasks", task
    for source in spec.data.sources:
        for task in source.decontamination_tasks:
            yield "decontaminate", task


def _is_listable(named: Readable, *, local_only: bool) -> bool:
    if named.path:
        return not (local_only and named.path.startswith("s3://"))
    return isinstance(named, Source) and bool(named.builtin)


def _stream_of(source: Source) -> tuple[str | None, str | None, str]:
    return source.hub, source.subset, source.split or "train"


def _nothing_left(source: Source, keys: str) -> str:
    return (
        f"{source.location}: {keys} names all of it too, so nothing is left to train on. Name other data "
        "there, or hold out a share, as `data.validation: 0.02` does"
    )
