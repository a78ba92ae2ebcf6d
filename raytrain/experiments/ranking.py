"""Which runs can be held against each other, by which measure, and in what order they come."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from raytrain.errors import BadInput
from raytrain.experiments.data_differences import why_held_out_differs, why_tasks_differ
from raytrain.experiments.directions import MAX, directed, direction_of, metric_of, why_undirected
from raytrain.experiments.runs import ComparedRun, Measure
from raytrain.metrics import ALIASES, METRICS, is_score
from raytrain.types.scores import CURVE_PREFIX

Scores = Mapping[tuple[int, int], float]  # by seed
Group = Sequence[ComparedRun]  # runs that differ only in their seeds
_VALIDATION_MEASURES = ("val_loss", "val_bpb")
PREFERENCE_MEASURE = "val_reward_accuracy"


class Incomparable(BadInput):
    pass


def measure_of(trials: Sequence[ComparedRun], wanted: str | None = None) -> Measure:
    """Returns the measure that ranks these runs, or raises `Incomparable`."""
    measure = named_measure(trials, wanted)
    require_direction(measure)
    require_comparable(trials, measure)
    return measure


def require_direction(measure: Measure) -> None:
    if not direction_of(measure):
        raise Incomparable(why_undirected(measure))


def named_measure(trials: Sequence[ComparedRun], wanted: str | None) -> Measure:
    """By default, bits per byte where the tokenizers differ, since a loss is for each token.

    Runs of DPO go by their reward accuracy, since their loss depends on their beta.
    """
    if wanted is None:
        scored = _validated(trials)
        if scored and all(PREFERENCE_MEASURE in each.others for each in scored):
            return PREFERENCE_MEASURE
        tokenizers_differ = len({each.tokenizer for each in scored}) > 1
        have_bits = all(each.val_bpb is not None for each in scored)
        return "val_bpb" if tokenizers_differ and have_bits else "val_loss"
    name = metric_of(wanted)
    return directed(_metric_named(trials, ALIASES.get(name, name)), wanted)


def _metric_named(trials: Sequence[ComparedRun], wanted: str) -> str:
    """A score's short name comes before a logged metric, so `loss` is a task's loss where there is one."""
    if wanted in _VALIDATION_MEASURES:
        return wanted
    known = list(dict.fromkeys(name for each in trials for name in each.others))
    scores = list(filter(is_score, known))
    named = [name for name in scores if name in (wanted, CURVE_PREFIX + wanted)]
    named = named or [name for name in scores if is_named(wanted, name)]
    if not named and wanted in known:
        return wanted
    if len(named) != 1:
        known.sort(key=lambda name: name in METRICS)  # A run's own come first, since the list is cut.
        listed = ", ".join(name.removeprefix(CURVE_PREFIX) for name in (named or ["val_loss", *known])[:30])
        what = "names several scores" if named else "is not known of any of these runs, which have"
        raise Incomparable(f'"{wanted}" {what}: {listed}')
    return named[0]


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


def require_comparable(trials: Sequence[ComparedRun], measure: Measure) -> None:
    measure = metric_of(measure)
    _require_one_objective(trials, measure)
    if measure in _VALIDATION_MEASURES:
        _require_one_validation(_validated(trials), measure)
        return
    first, *rest = (each for each in trials if measure in each.others)
    for other in rest:
        if other.others[measure].data != first.others[measure].data:
            raise Incomparable(_why_values_differ(first, other, measure))


def _require_one_objective(trials: Sequence[ComparedRun], measure: Measure) -> None:
    name = measure.partition("/")[0]
    measured = [each for each in trials if each.was_measured(measure) and not each.is_command]
    betas = {each.settings.get("dpo.beta") for each in measured}
    if len(betas) > 1 and name in METRICS and name.endswith(("loss", "margin", "chosen", "rejected")):
        if None in betas:
            raise Incomparable(
                "only some are runs of DPO, whose loss is no cross-entropy: take a task's score"
            )
        raise Incomparable(f"their dpo.beta differs, and {name} goes by that: take {PREFERENCE_MEASURE}")
    of_distillation = ("distill.teacher", "distill.weight", "distill.temperature")
    teachings = {repr([each.settings.get(key) for key in of_distillation]) for each in measured}
    if len(teachings) > 1 and name in ("loss", "best_loss"):
        raise Incomparable("a distilled run's training loss includes its teacher's part: take val_loss")


def _validated(trials: Sequence[ComparedRun]) -> list[ComparedRun]:
    return [each for each in trials if each.val_loss is not None]


def _require_one_validation(scored: Sequence[ComparedRun], measure: Measure) -> None:
    for other in scored:
        if other.is_command != scored[0].is_command:
            raise Incomparable(
                "a command's validation data is not known, so it cannot be held against a spec's"
            )
        if other.validation != scored[0].validation:
            raise Incomparable(why_held_out_differs(scored[0], other, "validation"))
    tokenizers_differ = len({each.tokenizer for each in scored}) > 1
    lack_bits = any(each.val_bpb is None and not each.is_command for each in scored)
    if (measure == "val_bpb" or tokenizers_differ) and lack_bits:
        cause = "their tokenizers differ, and " if tokenizers_differ else ""
        raise Incomparable(f"{cause}tokenized data has no bits per byte")
    if measure == "val_loss" and tokenizers_differ:
        raise Incomparable("their tokenizers differ, and a loss is for each token: take val_bpb")


def _why_values_differ(first: ComparedRun, other: ComparedRun, measure: Measure) -> str:
    if first.is_command != other.is_command:
        return f"the data behind a command's {measure} is not known, so it cannot be held against a spec's"
    if is_score(measure):
        cause = why_tasks_differ(first, other, label=measure.split("/")[1])
        if cause:
            return f"{first.id} and {other.id} were scored on different items: {cause}"
    elif measure.startswith("test_") and first.test != other.test:
        return why_held_out_differs(first, other, "test")
    elif measure.startswith("val_") and first.validation != other.validation:
        return why_held_out_differs(first, other, "validation")
    instead = "test_bpb" if measure.startswith("test_") else "val_bpb"
    if is_score(measure):
        instead = "bits_per_byte"
    return f"the tokenizers of {first.id} and {other.id} differ, and a loss is for each token: take {instead}"


def sign_of(measure: Measure) -> int:
    return -1 if direction_of(measure) == MAX else 1


def score_of(trial: ComparedRun, measure: Measure) -> float:
    """Lower is better, so an accuracy is negated. A run that diverged, or lacks the number, is last."""
    value = trial.value_of(measure)
    if value is None or trial.has_diverged or not math.isfinite(value):
        return math.inf
    return sign_of(measure) * float(value)


def by_settings(trials: Sequence[ComparedRun]) -> list[list[ComparedRun]]:
    """Runs that differ only in their seeds go together."""
    groups: dict[tuple[str, int], list[ComparedRun]] = {}
    for trial in trials:
        groups.setdefault((repr(sorted(trial.settings.items())), trial.variant), []).append(trial)
    return list(groups.values())


def counted(group: Group) -> list[ComparedRun]:
    """Those that speak for their settings. A seed that was cancelled or cut short does not."""
    return [each for each in group if each.is_complete or each.has_diverged] or list(group)


def scores_of(group: Group, measure: Measure) -> Scores:
    """A seed that was run twice is one sample."""
    repeats: dict[tuple[int, int], list[float]] = {}
    for trial in counted(group):
        repeats.setdefault(trial.seed, []).append(score_of(trial, measure))
    return {seed: fmean(scores) for seed, scores in repeats.items()}


def place_of(group: Group, measure: Measure) -> tuple[bool, bool, float]:
    """By the mean over seeds. Settings that reached their end come before those that did not."""
    mean = fmean(scores_of(group, measure).values())
    return math.isinf(mean), not any(each.is_complete for each in group), mean


def is_contender(group: Group, measure: Measure) -> bool:
    """Whether it takes part in the verdict: it reached its end, and has a finite score there."""
    lacks_score, is_unfinished, _ = place_of(group, measure)
    return not (lacks_score or is_unfinished)


def ranked(trials: Sequence[ComparedRun], measure: Measure) -> list[list[ComparedRun]]:
    return sorted(by_settings(trials), key=lambda group: place_of(group, measure))
