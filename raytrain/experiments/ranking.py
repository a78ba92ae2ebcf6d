"""Which runs can be held against each other, by which measure, and in what order they come."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

from raytrain.errors import BadInput
from raytrain.types.lifecycle import State

Measure = Literal["val_loss", "val_bpb"]
OWN_SETTING = "run"  # only a command has it, which tells neither its seed, its data nor its tokens
Scores = Mapping[tuple[int, int], float]  # by seed


class Incomparable(BadInput):
    pass


@dataclass(frozen=True, kw_only=True)
class Trial:
    """A run, as an experiment sees it."""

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

    @property
    def is_command(self) -> bool:
        return OWN_SETTING in self.settings


def measure_of(trials: Sequence[Trial]) -> Measure:
    """Bits per byte where the tokenizers differ, since a loss is for each token."""
    scored = [each for each in trials if each.val_loss is not None]
    for other in scored:
        if other.is_command != scored[0].is_command:
            raise Incomparable(
                "a command's validation data is not known, so it cannot be held against a spec's"
            )
        if other.validation != scored[0].validation:
            raise Incomparable(f"{scored[0].id} and {other.id} were scored on different validation data")
    if len({each.tokenizer for each in scored}) <= 1:
        return "val_loss"
    if any(each.val_bpb is None for each in scored):
        raise Incomparable("their tokenizers differ, and tokenized data has no bits per byte")
    return "val_bpb"


def score_of(trial: Trial, measure: Measure) -> float:
    """Lower is better. A run that diverged, or has no validation yet, is last."""
    value: float | None = getattr(trial, measure)
    return math.inf if value is None or trial.has_diverged else value


def by_settings(trials: Sequence[Trial]) -> list[list[Trial]]:
    """Runs that differ only in their seeds go together."""
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(repr(sorted(trial.settings.items())), []).append(trial)
    return list(groups.values())


def counted(group: Sequence[Trial]) -> list[Trial]:
    """Those that speak for their settings. A seed that was cancelled or cut short does not."""
    return [each for each in group if each.is_complete or each.has_diverged] or list(group)


def scores_of(group: Sequence[Trial], measure: Measure) -> Scores:
    """A seed that was run twice is one sample."""
    repeats: dict[tuple[int, int], list[float]] = {}
    for trial in counted(group):
        repeats.setdefault(trial.seed, []).append(score_of(trial, measure))
    return {seed: fmean(scores) for seed, scores in repeats.items()}


def place_of(group: Sequence[Trial], measure: Measure) -> tuple[bool, bool, float]:
    """By the mean over seeds. Settings that reached their end come before those that did not."""
    mean = fmean(scores_of(group, measure).values())
    return math.isinf(mean), not any(each.is_complete for each in group), mean


def ranked(trials: Sequence[Trial], measure: Measure) -> list[list[Trial]]:
    return sorted(by_settings(trials), key=lambda group: place_of(group, measure))
