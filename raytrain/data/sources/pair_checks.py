"""Reads a DPO run's own files at its submit, so that a pair which prefers nothing is refused at once."""

import time

from raytrain.data.sources.access_policy import AccessPolicy
from raytrain.data.sources.listing import list_files
from raytrain.data.sources.readers import first_example, parts_of
from raytrain.data.sources.recipes import Corpus, PinnedFile, digest_of
from raytrain.errors import DataError, SpecError
from raytrain.spec import Spec

SECONDS = 5.0  # What is left after so long is checked as it is tokenized.
MAX_REMEMBERED = 1000
_checked: set[str] = set()  # A sweep's members have the same files.


def check_preferences(spec: Spec, access: AccessPolicy | None = None) -> None:
    if not spec.dpo:
        return
    deadline = time.monotonic() + SECONDS
    for section, sources in spec.data.sections.items():
        for index, source in enumerate(sources):
            if source.hub or source.location.startswith("s3://"):
                continue
            listed = list_files(source, access).files
            files = tuple(PinnedFile(file.path, file.size, file.stamp, file.format, "") for file in listed)
            try:
                _read(Corpus.of(source, files).as_preferences(skips_ties=spec.dpo.skip_ties), deadline)
            except DataError as error:
                raise SpecError.at(("data", section, index), str(error)) from None


def _read(corpus: Corpus, deadline: float) -> None:
    key = digest_of(corpus)
    if key in _checked:
        return
    first_example(corpus, required=True)  # This refuses a file that has no records.
    pieces = (piece for part in parts_of(corpus) for piece in part.pieces())
    while next(pieces, None) and time.monotonic() < deadline:
        pass
    if len(_checked) >= MAX_REMEMBERED:
        _checked.clear()
    _checked.add(key)
