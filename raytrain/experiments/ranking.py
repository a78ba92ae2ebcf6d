"""Which runs can be held against each other, by which measure, and in what order they come."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from raytrain.errors import BadInput
from raytrain.metrics import is_score
from raytrain.types.lifecycle import State
from raytrain.types.scores import CURVE_PREFIX, HIGHER_IS_BETTER

Measure = str  # `val_loss`, `val_bpb`, `test_loss`, `test_bpb`, or a score such as `eval/arc_easy/acc`
OWN_SETTING = "run"  # only a command has it, which tells neither its seed, its data nor its tokens
Scores = Mapping[tuple[int, int], float]  # by seed


class Incomparable(BadInput):
    pass


class Value(NamedTuple):
    number: float | None
    data: str  # equal for runs whose numbers can be held against each other


@dataclass(frozen=True, kw_only=True)
class ComparedRun:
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
    resolved: dict[str, Any] = field(default_factory=dict)  # the settings, as each `auto` has come out
    contents: dict[str, str] = field(default_factory=dict)  # the hash of what a key names, once it is pinned
    others: dict[Measure, Value] = field(default_factory=dict)  # its test's, and the scores of its last step

    @property
    def is_command(self) -> bool:
        return OWN_SETTING in self.settings


def measure_of(trials: Sequence[ComparedRun], wanted: str | None = None) -> Measure:
    """By default, bits per byte where the tokenizers differ, since a loss is for each token."""
    if wanted not in (None, "val_loss", "val_bpb"):
        return _other_measure(trials, str(wanted))
    scored = [each for each in trials if each.val_loss is not None]
    for other in scored:
        if other.is_command != scored[0].is_command:
            raise Incomparable(
                "a command's validation data is not known, so it cannot be held against a spec's"
            )
        if other.validation != scored[0].validation:
            raise Incomparable(f"{scored[0].id} and {other.id} were scored on different validation data")
    if wanted != "val_bpb" and len({each.tokenizer for each in scored}) <= 1:
        return "val_loss"
    if wanted == "val_loss":
        raise Incomparable("their tokenizers differ, and a loss is for each token: take val_bpb")
    if any(each.val_bpb is None for each in scored):
        raise Incomparable(
            f"{'their tokenizers differ, and ' * (not wanted)}tokenized data has no bits per byte"
        )
    return "val_bpb"


def is_named(wanted: str, measure: Measure) -> bool:
    """A score may be named without its prefix, without its task's settings, or by its metric alone."""
    if not is_score(measure):
        return wanted == measure
    _, label, metric = measure.split("/")
    return wanted.removeprefix(CURVE_PREFIX) in (
        metric,
        f"{label}/{metric}",
        f"{label.partition(',')[0]}/{metric}",
    )


def _other_measure(trials: Sequence[ComparedRun], wanted: str) -> Measure:
    known = list(dict.fromkeys(name for each in trials for name in each.others))
    named = [name for name in known if name in (wanted, CURVE_PREFIX + wanted)]
    named = named or [name for name in known if is_named(wanted, name)]
    if len(named) != 1:
        listed = ", ".join(name.removeprefix(CURVE_PREFIX) for name in (named or ["val_loss", *known])[:30])
        what = "names several scores" if named else "is not known of any run's last step, which has"
        raise Incomparable(f'"{wanted}" {what}: {listed}')
    first, *rest = (each for each in trials if named[0] in each.others)
    for other in rest:
        if other.others[named[0]].data != first.others[named[0]].data:
            raise Incomparable(f"{first.id} and {other.id} have {named[0]} from different data or tokenizers")
    return named[0]


def sign_of(measure: Measure) -> int:
    return -1 if measure.rpartition("/")[2] in HIGHER_IS_BETTER else 1


def score_of(trial: ComparedRun, measure: Measure) -> float:
    """Lower is better, so an accuracy is negated. A run that diverged, or lacks the number, is last."""
    is_validation = measure in ("val_loss", "val_bpb")
    value = getattr(trial, measure) if is_validation else trial.others.get(measure, [None])[0]
    return math.inf if value is None or trial.has_diverged else sign_of(measure) * float(value)


def by_settings(trials: Sequence[ComparedRun]) -> list[list[ComparedRun]]:
    """Runs that differ only in their seeds go together."""
    groups: dict[str, list[ComparedRun]] = {}
    for trial in trials:
        groups.setdefault(repr(sorted(trial.settings.items())), []).append(trial)
    return list(groups.values())


def counted(group: Sequence[ComparedRun]) -> list[ComparedRun]:
    """Those that speak for their settings. A seed that was cancelled or cut short does not."""
    return [each for each in group if each.is_complete or each.has_diverged] or list(group)


def scores_of(group: Sequence[ComparedRun], measure: Measure) -> Scores:
    """A seed that was run twice is one sample."""
    repeats: dict[tuple[int, int], list[float]] = {}
    for trial in counted(group):
        repeats.setdefault(trial.seed, []).append(score_of(trial, measure))
    return {seed: fmean(scores) for seed, scores in repeats.items()}


def place_of(group: Sequence[ComparedRun], measure: Measure) -> tuple[bool, bool, float]:
    """By the mean over seeds. Settings that reached their end come before those that did not."""
    mean = fmean(scores_of(group, measure).values())
    return math.isinf(mean), not any(each.is_complete for each in group), mean


def ranked(trials: Sequence[ComparedRun], measure: Measure) -> list[list[ComparedRun]]:
    return sorted(by_settings(trials), key=lambda group: place_of(group, measure))
