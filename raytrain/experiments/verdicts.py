"""Whether a difference between settings is more than the luck of their seeds."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

from raytrain.experiments.ranking import Measure, Scores
from raytrain.types.comparisons import CONFIDENCE, Gap, Row, Verdict, name_of
from raytrain.utils import formatting as fmt


def gaps_to_first(contenders: Sequence[Scores]) -> list[Gap]:
    """The intervals hold all at once.

    The first was picked for its score, so any pair could have been the one that is tested:
    the error rate is shared among all pairs (Bonferroni).
    """
    pairs = math.comb(len(contenders), 2)
    return [_gap(contenders[0], other, (1 - CONFIDENCE) / pairs) for other in contenders[1:]]


def _gap(best: Scores, other: Scores, error_rate: float) -> Gap:
    sides = list(best.values()), list(other.values())
    difference = fmean(sides[1]) - fmean(sides[0])
    # Seeds that all give the same score say no more about the noise than one does.
    if min(map(len, sides)) < 2 or all(len(set(side)) == 1 for side in sides):
        return Gap(value=difference)
    paired = [other[seed] - best[seed] for seed in best if seed in other]
    # The shared seeds speak for all only if they are most of them, and agree on the order.
    if 2 * len(paired) > max(map(len, sides)) and (mean := fmean(paired)) >= 0:
        margin = _margin(variance(paired) / len(paired), len(paired) - 1, error_rate)
        return Gap(value=mean, low=mean - margin, high=mean + margin, method="paired")
    parts = [variance(side) / len(side) for side in sides]
    freedom = 1 / sum((part / sum(parts)) ** 2 / (len(s) - 1) for part, s in zip(parts, sides, strict=True))
    margin = _margin(sum(parts), freedom, error_rate)
    return Gap(value=difference, low=difference - margin, high=difference + margin, method="welch")


def _margin(variance_of_mean: float, freedom: float, error_rate: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - error_rate / 2)) * math.sqrt(variance_of_mean)


def verdict_on(contenders: Sequence[Row], measure: Measure, *, is_alone: bool = False) -> Verdict:
    """They are the rows that reached their end, best first."""
    if not contenders:
        return Verdict("no_contest", "No run has reached its end with a validation score.")
    best, rivals = contenders[0], [(row, row.gap) for row in contenders[1:] if row.gap]
    if not rivals:
        message = f"Only {best.label} reached its end, so there is nothing to hold it against."
        if best.deviation is not None:
            spread = f"{fmt.loss(best.score)} with a standard deviation of {best.deviation:.4f}"
            message = f"The finished runs differ only in their seeds. Their {name_of(measure)} is {spread}."
        elif is_alone and len(best.runs) > 1:
            message = "These runs have the same settings, so there is nothing to hold them against."
        return Verdict("no_contest", message, best.label)
    open_cases = [(row, gap) for row, gap in rivals if not gap.is_real]
    rival, gap = (open_cases or rivals)[0]
    if not gap.value and not gap.method:
        return Verdict(
            "one_seed", f"{best.label} and {rival.label} have the same {name_of(measure)}.", best.label
        )
    lead = f"{gap.value:{'.4f' if gap.value >= 5e-5 else '.1e'}} in {name_of(measure)}"
    if not open_cases:
        message = f"{best.label} is better than {rival.label} by {lead} ({_interval(gap)})."
        rest = f" It also beats the {fmt.plural(len(rivals) - 1, 'other')}." if len(rivals) > 1 else ""
        return Verdict("better", message + rest, best.label)
    beaten = len(rivals) - len(open_cases)
    rest = f" It does beat {beaten} of the {len(rivals)} others." if beaten else ""
    leads = f"{best.label} leads {rival.label} by {lead}"
    if gap.method:
        return Verdict(
            "within_noise", f"{leads}, which is within noise ({_interval(gap)}).{rest}", best.label
        )
    if min(best.seeds, rival.seeds) > 1:
        doubt = "every seed gave the same score, so the noise is unknown."
    else:
        doubt = "one seed cannot tell that from noise. Run 3 or more of each, as `sweep --seeds 3` does."
    return Verdict("one_seed", f"{leads}, but {doubt}{rest}", best.label)


def _interval(gap: Gap) -> str:
    method = "paired by seed" if gap.method == "paired" else "Welch"
    return f"{CONFIDENCE:.0%} interval {gap.low:.4f} to {gap.high:.4f}, {method}"
