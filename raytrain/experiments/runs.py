"""A run as an experiment sees it: its settings, the data that it had, and its scores."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from raytrain.experiments.directions import metric_of
from raytrain.types.lifecycle import State

# A logged metric or a score, such as `val_loss` or `eval/arc_easy/acc`. `max:` or `min:` may come first.
Measure = str
# Only a command has this setting: the id of its sweep, or else its own. Its data and its tokens are unknown.
OWN_SETTING = "(run)"
SEED_KEYS = ("train.seed", "data.seed", "seed")  # The last is that of a sweep of a command.
HeldOutUse = Literal["validation", "test"]
DataUse = Literal["training", "validation", "test", "task"]


class Value(NamedTuple):
    number: float | None  # None if it was not finite
    data: str  # equal for runs whose numbers can be held against each other


@dataclass(frozen=True, kw_only=True)
class PinnedData:
    """A source or a task, as it was when the run read it."""

    key: str  # such as `data.validation.0` or `eval.tasks.quiz`
    use: DataUse
    location: str  # a task's is its label
    hash: str  # a source's is the one that the run's provenance shows
    identity: str  # equal for the same content, read in the same way
    is_file: bool = False  # and not a folder, a glob or a dataset
    files: dict[str, str] = field(default_factory=dict)  # the hash of each, by its path
    preparation: int | None = None  # the version of the rules that read a source


@dataclass(frozen=True, kw_only=True)
class ScoringSettings:
    """The settings that choose which part of the held-out text is scored."""

    shares: dict[str, float] = field(default_factory=dict)  # by use; 0 where sources are listed instead
    validation_bytes: int = 0
    token_limit: int | None = None  # that `train.eval_batches` comes to
    packed_length: dict[str, int] = field(default_factory=dict)  # by use, where the text is examples


@dataclass(frozen=True, kw_only=True)
class ComparedRun:
    id: str
    name: str
    state: State
    settings: dict[str, Any]  # what can change its result, by dotted key, without the seeds
    seed: tuple[int, int]  # of the weights, and of the data's order
    overrides: dict[str, Any]  # what its sweep varied
    is_complete: bool  # it reached its own end
    has_diverged: bool
    val_loss: float | None  # at its last validation
    val_bpb: float | None
    validation: str | None  # equal for runs that are scored on the same text
    tokenizer: str | None
    parameters: int
    non_embedding_parameters: int
    tokens: int  # trained so far
    flops: float
    seconds: float  # on workers
    gpu_hours: float
    steps: int = 0  # trained so far
    time_in_steps: str | None = None  # of a timed run that has had it, with the hardware
    was_halved: bool = False  # its sweep stopped it at a rung
    is_validated: bool = False  # so a `val_loss` of None was not finite
    test: str | None = None  # equal for runs that are tested on the same text
    data: tuple[PinnedData, ...] = ()  # empty until it is pinned
    scoring: ScoringSettings = field(default_factory=ScoringSettings)
    variant: int = 0  # tells runs with equal settings and different data apart
    resolved: dict[str, Any] = field(default_factory=dict)  # the settings, as each `auto` has come out
    contents: dict[str, str] = field(default_factory=dict)  # the hash of the model and tokenizer it names
    others: dict[Measure, Value] = field(default_factory=dict)  # its other metrics, and its last scores

    @property
    def is_command(self) -> bool:
        return OWN_SETTING in self.settings

    def value_of(self, measure: Measure) -> float | None:
        measure = metric_of(measure)
        if measure == "val_loss":
            return self.val_loss
        if measure == "val_bpb":
            return self.val_bpb
        return self.others[measure].number if measure in self.others else None

    def was_measured(self, measure: Measure) -> bool:
        """Also true where the number was not finite."""
        measure = metric_of(measure)
        if measure in ("val_loss", "val_bpb"):
            return self.is_validated
        return measure in self.others
