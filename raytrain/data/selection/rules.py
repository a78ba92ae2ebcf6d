"""What decides the fate of a source's documents. It is stored with a run, and is part of the cache's key."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from raytrain.data.sources.pieces import Side
from raytrain.data.sources.recipes import Corpus, digest_of

TO_THE_END = 2**31  # Copies may differ in their spaces, and so in their length.


class Span(NamedTuple):
    """A stretch of a section that is not trained on."""

    start: int
    end: int
    side: Side


Exceptions = dict[int, tuple[Span, ...]]  # by a section's fingerprint


@dataclass(frozen=True)
class Shares:
    validation: float = 0.0
    test: float = 0.0

    @property
    def total(self) -> float:
        return self.validation + self.test


@dataclass(frozen=True)
class HeldOutSource:
    """One of `data.validation` or `data.test`, as far as it is read for scoring."""

    corpus: Corpus
    blocks: tuple[int, ...]
    shards: int

    @property
    def key(self) -> str:
        return digest_of(self.corpus.key, self.blocks, self.shards)


@dataclass(frozen=True)
class TaskReference:
    task: dict[str, Any]  # as in the spec
    digest: str  # of its items' texts


@dataclass(frozen=True)
class Cleaning:
    deduplicate: str | None = None  # `exact` or `near`
    min_chars: int | None = None
    max_chars: int | None = None
    tasks: tuple[TaskReference, ...] = ()

    @property
    def key(self) -> str:
        digests = sorted(task.digest for task in self.tasks)
        return digest_of(self.deduplicate, self.min_chars, self.max_chars, digests)


@dataclass(frozen=True)
class Selection:
    blocks: tuple[int, ...] = ()  # of each file, if they are read in a spread order
    shares: Shares = Shares()
    exceptions: tuple[tuple[int, tuple[Span, ...]], ...] = ()  # to what the shares hold out
    held_out_sources: tuple[HeldOutSource, ...] = ()
    cleaning: Cleaning = Cleaning()

    @property
    def key(self) -> str:
        held_out_sources = [source.key for source in self.held_out_sources]
        return digest_of(self.blocks, self.shares, self.exceptions, held_out_sources, self.cleaning.key)
