"""Findings about the numbers: the loss, validation, accuracy and gradients."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median

from raytrain.diagnose.trail import Trail, where
from raytrain.types.findings import Finding, Severity

ERROR, WARNING, INFO = Severity
MIN_RECORDS = 5  # fewer show no trend
WORSE_THAN_CHANCE = 12.0  # as a loss, with any usual vocabulary
GAP_FACTOR = 1.25
GAP_NATS = 0.5
NEAR_CHANCE = 0.55  # as a reward accuracy
SATURATED_MARGIN = 5.0  # DPO's loss is below 0.01 from here on.
MIN_STEPS_TO_LEARN = 100  # a flat loss means little before, in the warm-up


def _ends(values: Sequence[float]) -> tuple[float, float, int]:
    """The medians of the first and the last tenth, and how many values each has."""
    width = max(len(values) // 10, min(3, len(values) // 3), 1)
    return median(values[:width]), median(values[-width:]), width


def _noise(values: Sequence[float]) -> float:
    """The standard deviation of a value's logarithm around its trend. A few outliers do not move it."""
    changes = [math.log(b) - math.log(a) for a, b in pairwise(values) if a > 0 and b > 0]
    centre = median(changes) if changes else 0
    return 1.05 * median(abs(change - centre) for change in changes) if changes else 0


def not_finite(trail: Trail) -> Iterator[Finding]:
    if trail.failure and trail.failure.kind == "loss_nan":
        return  # the failure says it all
    for name, what in (("loss", "The loss"), ("grad_norm", "The gradient")):
        records = trail.having(name)
        bad = [record for record in records if record[name] is None]
        if not bad:
            continue
        code = f"{name}_nan"
        fact = f"{what} was NaN or infinite at {where(bad[0])}"
        # Trainer logs a NaN loss as 0. One overflow of a gradient is routine in fp16.
        ending = [record[name] for record in records[-1 if name == "loss" else -2 :]]
        is_lasting = not any(ending) and (name == "loss" or len(bad) > 1 or trail.latest.get("loss") == 0)
        if is_lasting or (name == "loss" and trail.latest.get("mean_loss", 0) is None):
            advice = "go back to a checkpoint from before, with a lower learning rate, or bf16 for fp16"
            yield Finding(code, ERROR, f"{fact}, and did not recover. Nothing is learnt any more: {advice}.")
        elif name == "loss" or len(bad) > max(2, len(records) / 10):
            yield Finding(code, WARNING, f"{fact}, and recovered. The run is near diverging: lower the rate.")
        else:
            yield Finding(code, INFO, f"{fact}. Such an update is skipped, which is harmless if it is rare.")
    bad = [record for record in trail.having("val_loss") if record["val_loss"] is None]
    if bad:
        consequence = "The weights of that step may be spoilt, or a validation batch has no targets."
        yield Finding("val_loss_nan", WARNING, f"Validation loss was NaN at {where(bad[0])}. {consequence}")


def _explosion(trail: Trail) -> Finding | None:
    """It goes by size alone: a loss that explodes makes so much noise that it hides from a trend."""
    points = trail.finite("loss")
    if len(points) < 2:
        return None
    start = points[0][1]
    last = median(value for _, value in points[1:][-3:])
    record, peak = max(points[1:], key=lambda point: point[1])
    if peak < max(1.5 * start, WORSE_THAN_CHANCE):
        return None
    fact = f"The loss exploded from {start:.4g} to {peak:.4g} at {where(record)}"
    if min(last, points[-1][1]) > max(1.3 * start, start + 0.3):
        message = f"{fact}, and ends at {points[-1][1]:.4g}. The run has diverged: lower the learning rate."
        return Finding("loss_rising", ERROR, message)
    advice = "Such a run seldom makes up for it: lower the learning rate, or lengthen the warm-up."
    return Finding("loss_spike", WARNING, f"{fact}, and came back to {points[-1][1]:.4g}. {advice}")


def loss_trend(trail: Trail) -> Iterator[Finding]:
    records = trail.having("loss")
    if trail.objective == "reinforcement" or not records or trail.latest.get("loss") is None:
        return
    if len(records) >= 2 and not any(record["loss"] for record in records[-2:]):
        since = next((b for a, b in reversed(list(pairwise(records))) if a["loss"] != 0), records[0])
        causes = "That is how Trainer logs NaN; otherwise every label is masked, or the data is memorised."
        yield Finding("loss_zero", WARNING, f"The loss has been exactly 0 since {where(since)}. {causes}")
        return
    losses = [value for _, value in trail.finite("loss")]
    explosion = _explosion(trail)
    if explosion:
        yield explosion
        return
    if len(losses) < MIN_RECORDS:
        fact = f"Only {len(losses)} of the steps logged a loss"
        yield Finding("too_short", INFO, f"{fact}. That is too few to tell a trend.")
        return
    (first, last, width) = _ends(losses)
    noise = _noise(losses)
    lowest = min(median(losses[start : start + width]) for start in range(len(losses) - width + 1))
    margin = 4 * noise / math.sqrt(width)
    if last > losses[0] + 0.3 and last > losses[0] * max(1.3, math.exp(min(1, 4 * noise))):
        fact = f"The loss rose from {losses[0]:.4g} at the start to {last:.4g}."
        yield Finding("loss_rising", ERROR, f"{fact} The run has diverged: lower the learning rate.")
    elif last > lowest + 0.05 and last > lowest * max(1.08, math.exp(min(5, margin + noise))):
        fact = f"The loss rose from {lowest:.4g} to {last:.4g}."
        advice = "Unless its data changed, the run is getting worse: lower the learning rate."
        yield Finding("loss_rising", WARNING, f"{fact} {advice}")
    elif last < first * math.exp(-max(0.01, margin / 2)) or last < losses[0] * math.exp(-max(0.1, 4 * noise)):
        fact = f"The loss fell from {max(first, losses[0]):.4g} to {last:.4g}."
        yield Finding("loss_falling", INFO, f"{fact} The model is learning.")
    elif trail.objective_of_its_spec != "preference":  # Its rewards tell whether that learns.
        span = (records[-1].get("step") or 0) - (records[0].get("step") or 0)
        is_early = 0 < span < MIN_STEPS_TO_LEARN and trail.train_records < 30
        advice = "The model is not learning: check the learning rate, the labels and which weights train."
        consequence = "It is too early to say that it will not fall." if is_early else advice
        yield Finding(
            "loss_flat", INFO if is_early else WARNING, f"The loss stays near {last:.4g}. {consequence}"
        )


def loss_spikes(trail: Trail) -> Iterator[Finding]:
    points = trail.finite("loss")
    losses = [value for _, value in points]
    if trail.objective == "reinforcement" or len(losses) <= MIN_RECORDS or _explosion(trail):
        return
    factor = max(1.25, math.exp(min(5, 6 * _noise(losses))))
    spikes = []
    for index in range(3, len(losses)):
        if losses[index] > losses[index - 1] + 0.3:
            usual = median(losses[max(0, index - 9) : index])
            if losses[index] > max(usual * factor, usual + 0.3):
                spikes.append((losses[index] - usual, usual, index))
    if spikes:
        _, usual, index = max(spikes)
        others = f", the highest of {len(spikes)} spikes" if len(spikes) > 1 else ""
        fact = (
            f"The loss jumped from {usual:.4g} to {losses[index]:.4g} at {where(points[index][0])}{others}."
        )
        advice = "Spikes cost progress and may end in NaN: lower the learning rate, or look at that batch."
        yield Finding("loss_spike", WARNING, f"{fact} {advice}")


def overfitting(trail: Trail) -> Iterator[Finding]:
    points = trail.finite("val_loss")
    if len(points) < 2 or trail.objective == "reinforcement":
        return
    (best_record, best) = min(points, key=lambda point: point[1])
    last = points[-1][1]
    place = next(index for index, record in enumerate(trail.records) if record is best_record)
    before, since = (
        [loss for record in part if (loss := record.get("loss")) is not None]
        for part in (trail.records[: place + 1], trail.records[place + 1 :])
    )
    is_lasting = len(points) > 2 and points[-2][1] > best
    if last > best * (1.02 if is_lasting else 1.05) + 0.005 and since:
        width = max(1, min(10, len(since) // 2))
        if median(since[-width:]) < median(before[-width:] or since[:width]):
            at = where(best_record)
            fact = f"Validation loss rose from {best:.3g} to {last:.3g} since {at} while training loss fell."
            yield Finding("overfitting", WARNING, f"{fact} The run is memorising: add data, or stop at {at}.")


def validation_gap(trail: Trail) -> Iterator[Finding]:
    """Beside the training loss around the same step, since that falls while the validation stands."""
    if (
        trail.objective != "cross-entropy"
        or any(overfitting(trail))
        or not (points := trail.finite("val_loss"))
    ):
        return
    record, validation = points[-1]
    place = next(index for index, each in enumerate(trail.records) if each is record)
    losses = [loss for each in trail.records[: place + 1] if (loss := each.get("loss")) is not None][-5:]
    if len(losses) >= 3 and validation > GAP_FACTOR * (training := median(losses)) + GAP_NATS:
        fact = f"Validation loss is {validation:.3g} at {where(record)}, far above training's {training:.3g}."
        yield Finding(
            "validation_gap", WARNING, f"{fact} The model memorises its data, or the two texts are unlike."
        )


def flat_accuracy(trail: Trail) -> Iterator[Finding]:
    values = [value for _, value in trail.finite("accuracy")]
    if len(values) >= MIN_RECORDS and trail.objective in ("cross-entropy", "distillation"):
        first, last, _ = _ends(values)
        if last < 0.95 and last - min(first, values[0]) < 0.005:
            fact = f"Token accuracy stays near {last:.1%}."
            advice = (
                "The model's best guesses are no better than at the start: check the rate and the labels."
            )
            yield Finding("accuracy_flat", WARNING, f"{fact} {advice}")


def gradients(trail: Trail) -> Iterator[Finding]:
    points = trail.finite("grad_norm")
    norms = [value for _, value in points]
    if len(norms) < MIN_RECORDS:
        return
    first, last, _ = _ends(norms)
    usual = min(median(norms[: len(norms) // 2]), max(norms[0], 1.0))
    # The first steps often have large gradients, which the warm-up is there for.
    record, peak = max(points[max(1, len(points) // 10) :], key=lambda point: point[1])
    if last > 10 * max(usual, 0.3) or peak > 100 * max(median(norms), 0.3):
        fact = f"The gradient's norm grew from {usual:.3g} to {peak:.3g} at {where(record)}."
        advice = "Updates are unstable: lower the learning rate, and keep clipping on."
        yield Finding("gradients_exploding", WARNING, f"{fact} {advice}")
    elif last < max(1e-6, 1e-5 * first):
        fact = f"The gradient's norm is down to {last:.2g}."
        advice = "The weights hardly move: the loss is saturated, or no longer depends on them."
        yield Finding("gradients_vanishing", WARNING, f"{fact} {advice}")


def other_objectives(trail: Trail) -> Iterator[Finding]:
    if trail.objective == "cross-entropy" or trail.objective_of_its_spec == "preference":
        return
    if trail.objective == "distillation":
        fact = "Its training loss includes the distance from its teacher, so it is no cross-entropy."
        yield Finding(
            "not_cross_entropy", INFO, f"{fact} Judge the run by its validation loss, which is one."
        )
        return
    if trail.objective == "preference":
        name = "rewards/accuracies"
        fact = "This is a preference loss, such as DPO's, which starts near 0.693"
    else:
        name = "reward"
        fact = "This is a policy loss, such as GRPO's, which stays near 0 or rises"
    values = [value for _, value in trail.finite(name)]
    went = ", which went from {:.3g} to {:.3g}".format(*_ends(values)) if values else ""
    message = f"{fact}. It is no cross-entropy, and has no perplexity: judge the run by {name}{went}."
    yield Finding("not_cross_entropy", INFO, message)


def preferences(trail: Trail) -> Iterator[Finding]:
    """Of raytrain's own DPO runs. Held-out pairs decide, and without any, the last steps' pairs do."""
    prefix = "val_" if trail.finite("val_reward_accuracy") else ""
    accuracies = [value for _, value in trail.finite(f"{prefix}reward_accuracy")]
    margins = [value for _, value in trail.finite(f"{prefix}reward_margin")]
    if trail.objective_of_its_spec != "preference" or not (accuracies and margins):
        return
    accuracy = accuracies[-1] if prefix else _ends(accuracies)[1]
    margin = margins[-1] if prefix else _ends(margins)[1]
    pairs = "held-out pairs" if prefix else "pairs in its last steps"
    fact = f"The chosen answer wins in {accuracy:.1%} of the {pairs}, with a reward margin of {margin:.3g}."
    chosen = [value for _, value in trail.finite("reward_chosen")]
    if margin > SATURATED_MARGIN and chosen and _ends(chosen)[1] < 0:
        cause = "The chosen answers have become less likely too, so the model may no longer write well"
        yield Finding(
            "preferences_overdone", WARNING, f"{fact} {cause}: lower optimizer.lr, or raise dpo.beta."
        )
    elif accuracy > NEAR_CHANCE and margin > 0:
        yield Finding("preferences_learnt", INFO, f"{fact} The model is learning the preferences.")
    elif trail.end == "finished" or (trail.step or 0) >= MIN_STEPS_TO_LEARN:
        advice = "That is little better than chance: check the pairs, train for longer or raise optimizer.lr."
        yield Finding("preferences_not_learnt", WARNING, f"{fact} {advice}")


RULES = (
    not_finite,
    loss_trend,
    loss_spikes,
    overfitting,
    validation_gap,
    flat_accuracy,
    gradients,
    other_objectives,
    preferences,
)
