"""A recipe says exactly how a cache entry is made. Its key covers content, never names or dates."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from raytrain.data.sources.listing import TOKENIZED, compression_of, find
from raytrain.errors import DataError
from raytrain.spec.sources import Format

# Covers how text is normalised, cut, held out and laid out in shards. A change must keep the
# old behaviour for recipes that carry the old number.
CACHE_VERSION = 1


@dataclass(frozen=True)
class PinnedFile:
    path: str
    size: int
    stamp: str
    format: Format
    digest: str
    dtype: str | None = None  # of the ids in tokenized data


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
    def key(self) -> str:
        content = [(file.digest, file.format, file.dtype) for file in self.files]
        division = self.separator, self.documents or "file"
        return digest_of(content, self.hub, self.column, division, self.examples)


@dataclass(frozen=True)
class Recipe:
    corpus: Corpus
    tokenizer: str | None  # an id in the tokenizer store; None for tokenized data
    held_out: float
    row_length: int | None = None  # that examples are packed to
    version: int = CACHE_VERSION

    @property
    def key(self) -> str:
        return digest_of(self.version, self.corpus.key, self.tokenizer, self.held_out, self.row_length)

    @property
    def id(self) -> str:
        """Unlike the key, this tells two copies of the same content apart."""
        return digest_of(self)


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
