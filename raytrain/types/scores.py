"""A model's scores on a task, and what a run has pinned in order to make them."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec import Struct

EXACT_MATCH = "exact_match"  # A task of lm-eval with further filters also has `exact_match_FILTER`.
CURVE_PREFIX = "eval/"


def is_share(metric: str) -> bool:
    """Whether it is the share of a task's items that are right."""
    return metric in ("acc", "acc_norm", EXACT_MATCH) or metric.startswith(f"{EXACT_MATCH}_")


def is_score_metric(metric: str) -> bool:
    return is_share(metric) or metric in ("log_likelihood", "perplexity", "loss", "bits_per_byte")


def is_higher_better(metric: str) -> bool:
    return is_share(metric) or metric == "log_likelihood"


@dataclass(frozen=True, kw_only=True)
class Score:
    """A metric is None if the model's numbers were not finite."""

    model: str = ""  # a run's id, a folder or a Hub id
    name: str | None = None  # of a run
    step: int | None = None  # of a run
    task: str
    label: str  # the task, with each setting that is not the default
    count: int  # of items
    truncated: int  # items that were too long for the model, and lost their start
    metrics: dict[str, float | None]
    intervals: dict[str, tuple[float, float]]  # at 95%
    chance: dict[str, float]  # what guessing would score
    reused: bool = False  # it was known already
    mean_of: list[str] = field(default_factory=list)  # the labels of a folder's files, if it is their mean
    seen_in_training: int | None = None  # items that occur in a run's training text; None if not searched
    joined_in_a_token: int = 0  # items in which a token holds both the context's end and the answer's start
    asked_as: Literal["chat", "text"] | None = None  # if the model wrote its answers
    cut_off: int = 0  # written answers that reached the limit on their tokens
    notes: list[str] = field(default_factory=list)  # such as where it departs from lm-eval

    @property
    def as_record(self) -> dict[str, float | None]:
        return {f"{CURVE_PREFIX}{self.label}/{name}": value for name, value in self.metrics.items()}


@dataclass(frozen=True, kw_only=True)
class Difference:
    """How much better `first` does than `second` on the same items. It says nothing of other seeds."""

    first: str
    second: str
    label: str
    metric: str
    value: float
    low: float
    high: float
    wins: int  # items on which `first` does better
    losses: int

    def __str__(self) -> str:
        verdict = "ahead of" if self.low > 0 else "behind" if self.high < 0 else "within noise of"
        return (
            f"{self.first} is {verdict} {self.second} in {self.label}/{self.metric}: {self.value:+.4f} "
            f"({self.low:+.4f} to {self.high:+.4f}), "
            f"better on {self.wins:,} items and worse on {self.losses:,}"
        )


@dataclass(frozen=True)
class Scores:
    results: list[Score]
    differences: list[Difference] = field(default_factory=list)  # between an evaluation's models


@dataclass(frozen=True)
class WrittenAnswer:
    item: int  # from 1
    prompt: str  # without shots
    expected: list[str]  # Any of them is right.
    written: str
    taken: str | None  # the part of it that was compared; None if the pattern or a number was not found
    is_right: bool
    is_cut_off: bool


@dataclass(frozen=True)
class WrittenAnswers:
    score: Score
    total: int  # of the answers that were asked for, of which these may be a part
    answers: list[WrittenAnswer]


class Measured(NamedTuple):
    score: Score
    items: bytes  # each item's own values, for holding two models against each other


class PinnedTask(Struct, frozen=True):
    name: str
    label: str
    digest: str  # of its items and settings, and the name of its folder
    chars: int
    departures: tuple[str, ...] = ()  # from lm-eval's rules, in words
    is_written: bool = False


class PinnedMean(Struct, frozen=True):
    """The mean over a folder's files. No worker scores it."""

    name: str
    label: str
    digest: str  # of its parts' digests
    parts: tuple[str, ...]  # their labels


class TrainingOverlap(Struct, frozen=True):
    items: dict[str, int]  # how many of each task's occur in a run's training text, by the task's digest
    note: str = ""  # why not all of that text was searched


class PinnedModel(Struct, frozen=True):
    name: str
    step: int | None  # None unless it is a run's
    digest: str  # of its weights, its config and its tokenizer
    parameters: int
    code: str | None = None  # the hash of its own


class Scoring(Struct, frozen=True):
    tasks: list[PinnedTask]
    models: list[PinnedModel] = []  # none for a run that scores itself
    means: list[PinnedMean] = []
    overlaps: dict[str, TrainingOverlap] = {}  # by the id of each run among the models
    text_only: list[str] = []  # those of the runs that have not learnt their chat template
