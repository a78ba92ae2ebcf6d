"""Exactly how a cache entry is made. It is stored with each run, so the entry can be made again."""

from dataclasses import dataclass
from typing import Any, Self

import msgspec

from raytrain.data.selection.rules import Selection
from raytrain.data.sources.recipes import PREPARATION, Corpus, digest_of
from raytrain.errors import NewerFormat


@dataclass(frozen=True)
class Transform:
    function: str  # as FILE.py:FUNCTION
    options: dict[str, Any]
    seed: int
    sources: dict[str, bytes]  # the modules that it imports, by their paths


@dataclass(frozen=True)
class CacheEntrySpec:
    corpus: Corpus
    tokenizer: str | None  # an id in the tokenizer store; None for tokenized data
    held_out: float  # the share, for validation and the test together
    row_length: int | None = None  # that examples are packed to
    selection: Selection | None = None  # Preparations 1 and 2 have none, and hold out by position.
    transform: Transform | None = None

    @classmethod
    def from_json(cls, text: str) -> Self:
        values = msgspec.json.decode(text)
        version = values["corpus"].setdefault("preparation", 1)
        if version > PREPARATION:
            raise NewerFormat("the run's preparation of data", version, PREPARATION)
        return msgspec.convert(values, cls)

    @property
    def key(self) -> str:
        parts = self.corpus.preparation, self.corpus.key, self.tokenizer, self.held_out, self.row_length
        key = digest_of(*parts, self.selection.key) if self.selection else digest_of(*parts)
        return digest_of(key, self.transform) if self.transform else key

    @property
    def id(self) -> str:
        """Unlike the key, this tells two copies of the same content apart."""
        return digest_of(self)

    @property
    def resumes_slowly(self) -> bool:
        """To find its place again, a stream is downloaded anew, and de-duplication reads all before it."""
        return bool(self.corpus.hub or (self.selection and self.selection.cleaning.deduplicate))
