"""Whether a difference between settings is more than the luck of their seeds, and what else bears on it."""

import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple

from raytrain.experiments.lengths import are_equally_long, length_of
from raytrain.experiments.ranking import Group, Scores, counted, is_contender, score_of
from raytrain.experiments.runs import Measure
from raytrain.types.comparisons import CONFIDENCE, Gap, Row, Verdict, VerdictKind, name_of
from raytrain.types.lifecycle import FINISHED_WELL, State
from raytrain.utils import formatting as fmt

MAX_EXPLAINED = 3  # rows about which a verdict says the same kind of thing


class Entry(NamedTuple):
    row: Row
    runs: Group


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


def verdict_on(entries: Sequence[Entry], measure: Measure, winner_id: str | None = None) -> Verdict:
    """The entries come best first. `winner_id` is a run of the settings that won a halving sweep."""
    contenders = [entry for entry in entries if is_contender(entry.runs, measure)]
    left_out = entries[len(contenders) :]
    winner = next((entry.row for entry in entries if winner_id in entry.row.runs), None)
    sentences = [_on_the_winner(winner, measure)] if winner else []
    if len(contenders) > 1:
        kind, sentence = _on_a_contest([entry.row for entry in contenders], measure)
        sentences.append(sentence)
    else:
        kind = "no_contest"
        if not winner:
            sentences.append(_on_no_contest(contenders, left_out, measure))
        sentences += [_why_left_out(entry, measure) for entry in left_out[:MAX_EXPLAINED]]
        if len(left_out) > MAX_EXPLAINED:
            sentences.append(f"{fmt.plural(len(left_out) - MAX_EXPLAINED, 'more row')} cannot be ranked.")
    sentences += _on_lengths(contenders)
    best = contenders[0].row.label if contenders else None
    return Verdict(kind, " ".join(sentences), best, winner.label if winner else None)


def _on_the_winner(winner: Row, measure: Measure) -> str:
    score = "" if winner.score is None else f", and its {name_of(measure)} is {fmt.loss(winner.score)}"
    return f"{winner.label} won the halving{score}."


def _on_a_contest(rows: Sequence[Row], measure: Measure) -> tuple[VerdictKind, str]:
    best = rows[0]
    rivals = [(row, row.gap) for row in rows[1:] if row.gap]
    open_cases = [(row, gap) for row, gap in rivals if not gap.is_real]
    rival, gap = (open_cases or rivals)[0]
    if not gap.value and not gap.method:
        return "one_seed", f"{best.label} and {rival.label} have the same {name_of(measure)}."
    lead = f"{gap.value:{'.4f' if gap.value >= 5e-5 else '.1e'}} in {name_of(measure)}"
    if not open_cases:
        message = f"{best.label} is better than {rival.label} by {lead} ({_interval(gap)})."
        rest = f" It also beats the {fmt.plural(len(rivals) - 1, 'other')}." if len(rivals) > 1 else ""
        return "better", message + rest
    beaten = len(rivals) - len(open_cases)
    rest = f" It does beat {beaten} of the {len(rivals)} others." if beaten else ""
    leads = f"{best.label} leads {rival.label} by {lead}"
    if gap.method:
        return "within_noise", f"{leads}, which is within noise ({_interval(gap)}).{rest}"
    if min(best.seeds, rival.seeds) > 1:
        doubt = "every seed gave the same score, so the noise is unknown."
    else:
        doubt = "one seed cannot tell that from noise. Run 3 or more of each, as `sweep --seeds 3` does."
    return "one_seed", f"{leads}, but {doubt}{rest}"


def _on_no_contest(contenders: Sequence[Entry], left_out: Sequence[Entry], measure: Measure) -> str:
    # A run that was stopped may have met a limit of its own spec, so it is not said to have missed its end.
    have_others_ended = any(run.state in FINISHED_WELL for entry in left_out for run in entry.runs)
    if not contenders:
        return "No row can be ranked." if have_others_ended else "No run has reached its end."
    row, runs = contenders[0]
    if row.deviation is not None and not have_others_ended:
        spread = f"{fmt.loss(row.score)} with a standard deviation of {row.deviation:.4f}"
        return f"The finished runs differ only in their seeds. Their {name_of(measure)} is {spread}."
    if not left_out:
        if len(runs) == 1:
            return f"{row.label} is the only run, so there is nothing to hold it against."
        return "These runs have the same settings, so there is nothing to hold them against."
    if have_others_ended or any(run.state is not State.SUCCEEDED for run in runs):
        return f"Only {row.label} can be ranked, so there is nothing to hold it against."
    return f"Only {row.label} reached its end, so there is nothing to hold it against."


def _why_left_out(entry: Entry, measure: Measure) -> str:
    row, runs = entry

    def subject(count: int) -> str:
        return row.label if count == len(runs) else f"{count} of the {len(runs)} runs of {row.label}"

    diverged = [run for run in runs if run.has_diverged]
    if diverged:
        return f"{subject(len(diverged))} diverged."
    unscored = [run for run in runs if run.is_complete and math.isinf(score_of(run, measure))]
    if unscored:
        finite = "finite " if any(run.was_measured(measure) for run in unscored) else ""
        return f"{subject(len(unscored))} ended with no {finite}{name_of(measure)}."
    if all(run.was_halved for run in runs):
        return f"Halving stopped {row.label} after {length_of(runs)}."
    if all(run.state is State.STOPPED for run in runs):
        return f"{row.label} was stopped before its last step, after {length_of(runs)}."
    return f"{row.label} has not reached its last step ({row.state})."


def _on_lengths(contenders: Sequence[Entry]) -> list[str]:
    """A longer run is usually a better one, whatever else was changed."""
    scored = [Entry(row, counted(runs)) for row, runs in contenders]
    every_run = [run for entry in scored for run in entry.runs]
    if len(scored) > 1 and every_run[0].time_in_steps and length_of(every_run) == every_run[0].time_in_steps:
        return [f"The runs had equal time: {length_of(every_run)}."]
    if not every_run or are_equally_long(every_run):
        return []
    if len(scored) == 1:
        return [f"The runs of {scored[0].row.label} are of unequal length: {length_of(every_run)}."]
    # After the best row come those that make the lengths unequal, since not all rows are listed.
    best, *others = scored
    others.sort(key=lambda entry: are_equally_long([*best.runs, *entry.runs]))
    listed = [f"{length_of(runs)} for {row.label}" for row, runs in [best, *others][:MAX_EXPLAINED]]
    if len(scored) > MAX_EXPLAINED:
        listed.append(f"{length_of(every_run)} over all rows")
    return [f"The runs are of unequal length: {'; '.join(listed)}."]


def _interval(gap: Gap) -> str:
    method = "paired by seed" if gap.method == "paired" else "Welch"
    return f"{CONFIDENCE:.0%} interval {gap.low:.4f} to {gap.high:.4f}, {method}"
