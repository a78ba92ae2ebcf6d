"""From likelihoods to a task's metrics, with their intervals, and two models item by item."""

import io
import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np

from raytrain.evaluation.encoding import Array, Encoded, first_requests
from raytrain.evaluation.tasks import LoadedTask
from raytrain.types.comparisons import CONFIDENCE
from raytrain.types.scores import (
    EXACT_MATCH,
    Difference,
    Measured,
    PinnedMean,
    PinnedTask,
    Score,
    is_higher_better,
    is_share,
)

_QUANTILE = (1 + CONFIDENCE) / 2
_MAX_LOG = 700  # whose exponential is still a float


class ItemValues(NamedTuple):
    """A metric is the weighted mean of its items' values."""

    values: Array
    weights: Array

    @property
    def mean(self) -> float:
        return float(np.average(self.values, weights=self.weights))

    @property
    def deviations(self) -> Array:
        """Each item's part in the mean's error."""
        deviations: Array = (self.values - self.mean) * self.weights / self.weights.sum()
        return deviations


def measure(
    task: LoadedTask, pinned: PinnedTask, encoded: Encoded, logs: Array, misses: Array, vocab: int
) -> Measured:
    """For each span: its log-likelihood, and how many of its tokens were not the likeliest."""
    firsts = first_requests(task)
    by_request, missed, tokens = (
        np.bincount(encoded.requests, each, firsts[-1]) for each in (logs, misses, encoded.tokens)
    )
    if task.form == "corpus":
        sizes = np.array(
            [sum(item.lengths) or len(item.requests[0][1].encode()) for item in task.items], float
        )
        bits = -by_request / math.log(2)
        samples = {
            "loss": ItemValues(-by_request / np.maximum(1, tokens), tokens),
            "bits_per_byte": ItemValues(bits / np.maximum(1, sizes), sizes),
        }
        chance = {"loss": math.log(vocab), "bits_per_byte": math.log2(vocab) * tokens.sum() / sizes.sum()}
    else:
        samples, chance = _answers(task, firsts, by_request, missed, tokens, vocab)
    means = {name: sample.mean for name, sample in samples.items()}
    found = {name: interval_of(name, sample) for name, sample in samples.items()}
    is_one_document = task.form == "corpus" and len(task.items) == 1  # its windows then stand for documents
    if is_one_document:
        windows = interval_of("loss", ItemValues(-logs / encoded.tokens, encoded.tokens))
        if windows:
            factor = tokens.sum() / sizes.sum() / math.log(2)
            found = {"loss": windows, "bits_per_byte": (windows[0] * factor, windows[1] * factor)}
    intervals = {name: _possible(name, each) for name, each in found.items() if each}
    if task.form in ("corpus", "last_word"):
        _add_perplexity(means, intervals, chance)
    is_finite = np.isfinite(logs).all()  # or the first choice would always win
    score = Score(
        task=pinned.name,
        label=pinned.label,
        count=len(task.items),
        truncated=encoded.truncated,
        joined_in_a_token=encoded.joined_in_a_token,
        metrics={name: value if is_finite else None for name, value in means.items()},
        intervals=intervals if is_finite else {},
        chance={name: float(value) for name, value in chance.items()},
    )
    return Measured(score, packed(samples if is_finite else {}))


def _possible(name: str, interval: tuple[float, float]) -> tuple[float, float]:
    """With few items, Student's interval reaches past a likelihood of 1."""
    low, high = map(float, interval)
    return (low, min(0.0, high)) if name == "log_likelihood" else (max(0.0, low), high)


def _add_perplexity(
    means: dict[str, float], intervals: dict[str, tuple[float, float]], chance: dict[str, float]
) -> None:
    logarithm = "loss" if "loss" in means else "log_likelihood"

    def perplexity(value: float) -> float:
        return math.exp(min(_MAX_LOG, value if logarithm == "loss" else -value))

    means["perplexity"] = perplexity(means[logarithm])
    chance["perplexity"] = perplexity(chance[logarithm])
    if logarithm in intervals:
        low, high = sorted(map(perplexity, intervals[logarithm]))
        intervals["perplexity"] = low, high


def mean_of(parts: Sequence[Measured], pinned: PinnedMean) -> Measured:
    """Each part counts alike, whatever its size. It has the metrics that all parts have."""
    scores = [part.score for part in parts]
    common = [name for name in scores[0].metrics if all(name in score.metrics for score in scores)]
    names = [name for name in common if name != "perplexity"]
    is_finite = all(None not in score.metrics.values() for score in scores)
    means = {name: fmean(score.metrics[name] or 0.0 for score in scores) for name in names}
    chance = {name: fmean(score.chance[name] for score in scores) for name in names}
    samples = {}
    intervals = {}
    stored = [np.load(io.BytesIO(part.items)) for part in parts]
    for name in names if is_finite else ():
        of_parts = [ItemValues(*each[name].astype(float)) for each in stored]
        values = np.concatenate([each.values for each in of_parts])
        samples[name] = ItemValues(
            values, np.concatenate([each.weights / each.weights.sum() for each in of_parts])
        )
        interval = (
            interval_of(name, samples[name])
            if is_share(name)
            else _interval_of_mean(scores, name, means[name])
        )
        if interval:
            intervals[name] = _possible(name, interval)
    if "perplexity" in common:
        _add_perplexity(means, intervals, chance)
    seen = [score.seen_in_training for score in scores if score.seen_in_training is not None]
    score = Score(
        task=pinned.name,
        label=pinned.label,
        count=sum(score.count for score in scores),
        truncated=sum(score.truncated for score in scores),
        metrics={name: value if is_finite else None for name, value in means.items()},
        intervals=intervals,
        chance=chance,
        reused=all(score.reused for score in scores),
        mean_of=[score.label for score in scores],
        seen_in_training=sum(seen) if len(seen) == len(scores) else None,
    )
    return Measured(score, packed(samples))


def _interval_of_mean(scores: Sequence[Score], name: str, mean: float) -> tuple[float, float] | None:
    """The parts' errors are independent, so their squares add up."""
    if not all(name in score.intervals for score in scores):
        return None
    margins = [(score.intervals[name][1] - score.intervals[name][0]) / 2 for score in scores]
    margin = math.hypot(*margins) / len(scores)
    return mean - margin, mean + margin


def _answers(
    task: LoadedTask, firsts: list[int], logs: Array, missed: Array, tokens: Array, vocab: int
) -> tuple[dict[str, ItemValues], dict[str, float]]:
    weights = np.array([item.weight for item in task.items])
    golds = np.array([first + item.gold for first, item in zip(firsts, task.items, strict=False)])

    def is_best(scores: Array) -> Array:
        ends = zip(firsts, firsts[1:], golds, strict=False)
        return np.array([first + scores[first:end].argmax() == gold for first, end, gold in ends], float)

    if task.form == "last_word":
        values = {"acc": (missed == 0).astype(float)}
        guess = float(vocab) ** -tokens
    else:
        values = {"acc": is_best(logs)}
        guess = 1 / np.diff(firsts)
    if task.form == "choices":
        values["acc_norm"] = is_best(logs / np.maximum(1, [n for item in task.items for n in item.lengths]))
    chance = dict.fromkeys(values, ItemValues(guess, weights).mean)
    values["log_likelihood"] = logs[golds]
    chance["log_likelihood"] = -math.log(vocab) * ItemValues(tokens[golds], weights).mean
    return {name: ItemValues(each, weights) for name, each in values.items()}, chance


def interval_of(name: str, sample: ItemValues) -> tuple[float, float] | None:
    """Wilson's for a share, which holds near 0 too, and Student's for any other mean."""
    mean = sample.mean
    if not is_share(name):
        margin = _margin(sample.deviations)
        return None if margin is None else (mean - margin, mean + margin)
    spread = NormalDist().inv_cdf(_QUANTILE) ** 2 * (sample.weights**2).sum() / sample.weights.sum() ** 2
    margin = math.sqrt(spread * max(0.0, mean * (1 - mean)) + spread**2 / 4)
    low, high = (float((mean + spread / 2 + sign * margin) / (1 + spread)) for sign in (-1, 1))
    return max(0.0, min(low, mean)), min(1.0, max(high, mean))


def _margin(deviations: Array) -> float | None:
    count = len(deviations)
    if count < 2:
        return None
    from scipy.special import stdtrit  # It would add a tenth to every worker's start.

    return float(stdtrit(count - 1, _QUANTILE)) * math.sqrt((deviations**2).sum() * count / (count - 1))


def packed(samples: Mapping[str, ItemValues], **others: Array) -> bytes:
    file = io.BytesIO()
    arrays = {name: np.array(each, np.float32) for name, each in samples.items()}
    np.savez_compressed(file, **arrays, **others)  # type: ignore[arg-type]
    return file.getvalue()


def main_metric(score: Score) -> str:
    return next((name for name in ("acc", EXACT_MATCH) if name in score.metrics), "bits_per_byte")


def difference(first: Measured, second: Measured, metric: str, names: tuple[str, str]) -> Difference | None:
    """For two scores on one task. A perplexity is compared by its logarithm."""
    ours, theirs = (np.load(io.BytesIO(each.items)) for each in (first, second))
    if metric == "perplexity":
        metric = "loss" if "loss" in ours else "log_likelihood"
    if metric not in ours or metric not in theirs:
        return None
    a, b = (ItemValues(*each[metric].astype(float)) for each in (ours, theirs))
    margin = _margin(a.deviations - b.deviations)
    if margin is None:
        return None
    if is_share(metric) and a.mean != b.mean and np.ptp(a.values - b.values) == 0:
        # One model wins every item, so they show no spread. This is the exact bound on the share it may lose.
        margin = 2 * (1 - (1 - _QUANTILE) ** (1 / len(a.values)))
    sign = 1 if is_higher_better(metric) else -1
    lead = sign * (a.mean - b.mean)
    leads = sign * (a.values - b.values)
    return Difference(
        first=names[0],
        second=names[1],
        label=first.score.label,
        metric=metric,
        value=lead,
        low=lead - margin,
        high=lead + margin,
        wins=int((leads > 0).sum()),
        losses=int((leads < 0).sum()),
    )
