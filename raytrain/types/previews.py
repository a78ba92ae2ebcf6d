"""What a model would see of a spec's data."""

from dataclasses import dataclass, field

LOSS_BEGINS = "⟦"
LOSS_ENDS = "⟧"
MAX_DOCUMENTS = 10_000  # of a source


@dataclass(frozen=True)
class Stretch:
    text: str
    has_loss: bool


@dataclass(frozen=True)
class Document:
    text: str  # with its special tokens
    ids: list[int]
    trained: str  # the text that has a loss
    stretches: list[Stretch]
    is_partial: bool = False  # only its beginning is shown
    rejected: "Document | None" = None  # For DPO, this is the chosen side of a pair, and that is the other.

    @property
    def marked(self) -> str:
        return "".join(f"{LOSS_BEGINS}{s.text}{LOSS_ENDS}" if s.has_loss else s.text for s in self.stretches)


@dataclass(frozen=True)
class SourcePreview:
    name: str
    section: str  # `sources`, `validation` or `test`
    reading: str  # how it was read, in words
    column: str | None
    documents: list[Document]
    is_whole: bool  # all of it was read, so the warnings count everything
    counts: dict[str, int] = field(default_factory=dict)  # of the documents that were read, by their fate


@dataclass(frozen=True)
class Preview:
    sources: list[SourcePreview]
    warnings: list[str]
    notes: list[str] = field(default_factory=list)
