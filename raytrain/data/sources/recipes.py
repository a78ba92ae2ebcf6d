"""A source at one moment. Its key covers content, never names or dates."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import msgspec

from raytrain.data.sources.files import TOKENIZED, compression_of
from raytrain.data.sources.listing import find
from raytrain.errors import DataError
from raytrain.spec.sections.reading import Format, Readable
from raytrain.utils.formatting import plural

# Covers how records are read, and how text is cut, held out, tokenized and masked. A change must keep
# the old behaviour for corpora that carry the old number.
PREPARATION = 3


@dataclass(frozen=True)
class PinnedFile:
    path: str
    size: int
    stamp: str
    format: Format
    digest: str
    dtype: str | None = None  # of the ids in tokenized data
    index_digest: str | None = None  # of the file that says where its documents begin


@dataclass(frozen=True)
class PinnedHub:
    repo: str
    revision: str  # a commit
    subset: str | None
    split: str


@dataclass(frozen=True)
class Corpus:
    """A source at one moment, and how its documents are read."""

    location: str
    files: tuple[PinnedFile, ...] = ()
    hub: PinnedHub | None = None
    column: str | None = None
    documents: str | None = None
    separator: str | None = None
    examples: bool = False
    template: str | None = None
    prompt: str | None = None
    completion: str | None = None
    encoding: str | None = None
    header: bool | None = None
    quoting: bool | None = None
    records: str | None = None
    roles: dict[str, str] | None = None
    preparation: int = PREPARATION
    preferences: bool = False  # Each of its examples has a chosen and a rejected answer.
    skips_ties: bool = False

    @classmethod
    def of(cls, source: Readable, files: tuple[PinnedFile, ...] = (), hub: PinnedHub | None = None) -> Self:
        """As text, until its records have been looked at."""
        keys = {"column", "documents", "separator", "template", "prompt", "completion"}
        keys |= {"encoding", "header", "quoting", "records", "roles", "preparation"}
        return cls(source.location, files, hub, **source.model_dump(include=keys, exclude_none=True))

    def as_preferences(self, *, skips_ties: bool) -> Self:
        if self.column or self.template or self.prompt:
            raise DataError(f"{self.location}: dpo reads `chosen` and `rejected`, so name no other column")
        return replace(self, examples=True, preferences=True, skips_ties=skips_ties)

    @property
    def tokenized(self) -> bool:
        return bool(self.files) and self.files[0].format in TOKENIZED

    @property
    def plain_bytes(self) -> int | None:
        """About how much text there is, where the sizes of the files tell."""
        packed = (*TOKENIZED, "parquet")
        if (
            self.hub
            or self.examples
            or any(file.format in packed or compression_of(file.path) for file in self.files)
        ):
            return None
        return sum(file.size for file in self.files)

    @property
    def reading(self) -> str:
        formats = " and ".join(dict.fromkeys(file.format for file in self.files))
        origin = "a Hub stream" if self.hub else f"{plural(len(self.files), 'file')} of {formats}"
        if self.preferences:
            return f"{origin}, as chosen and rejected answers"
        if self.tokenized or self.examples:
            return f"{origin}, as {'ids' if self.tokenized else 'examples'}"
        if self.hub or any(file.format != "text" for file in self.files):
            return f"{origin}, as documents"
        units = {"line": "line", "blank_line": "paragraph"}
        unit = "part between separators" if self.separator else units.get(self.documents or "", "file")
        return f"{origin}, with each {unit} a document"

    @property
    def key(self) -> str:
        content = [(file.digest, file.format, file.dtype) for file in self.files]
        division = self.separator, self.documents or "file"
        first = content, self.hub, self.column, division, self.examples
        if self.preparation == 1:
            return digest_of(*first)
        templates = self.template, self.prompt, self.completion
        second = *first, templates, self.encoding, self.header, self.quoting, self.preparation
        if self.preparation == 2:
            return digest_of(*second)
        indexes = [file.index_digest for file in self.files]
        third = digest_of(*second, self.records, sorted((self.roles or {}).items()), indexes)
        return digest_of(third, "preferences", self.skips_ties) if self.preferences else third

    @property
    def content_key(self) -> str:
        """The same for the same text, whichever preparation reads it. Scores are comparable by it."""
        if self._reads_as_in_version_1:
            return replace(self, preparation=1).key
        return replace(self, preparation=2).key if self._reads_as_in_version_2 else self.key

    @property
    def _reads_as_in_version_2(self) -> bool:
        """Version 3 reads examples, JSON files and the numbers in a template otherwise."""
        has_json = any(file.format == "json" for file in self.files)
        return self.preparation == 3 and not (self.examples or self.template or self.records or has_json)

    @property
    def _reads_as_in_version_1(self) -> bool:
        options = self.template, self.prompt, self.encoding, self.header, self.quoting
        is_plain = not self.hub and all(file.format in ("text", *TOKENIZED) for file in self.files)
        return is_plain and all(option is None for option in options)


def digest_of(*values: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(values)).hexdigest()[:24]


def digest_file(path: str) -> str:
    if path.startswith("s3://"):
        from raytrain.data.sources import s3

        return f"etag:{s3.etag(path)}"
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class ChangeGuard:
    """Notices when a pinned file no longer has its pinned content."""

    def __init__(self, file: PinnedFile) -> None:
        self._file = file
        self._stamp = file.stamp

    def check(self) -> None:
        path = self._file.path
        found = find(path)
        if found and found.stamp == self._stamp and not path.startswith("s3://"):
            return
        if found is None or digest_file(path) != self._file.digest:
            raise DataError(
                f"{path} {'changed' if found else 'was removed'} before all its tokens were cached. "
                "Put the old content back and retry, or submit again to train on the new"
            )
        self._stamp = found.stamp
