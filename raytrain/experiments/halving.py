"""Successive halving: after each quarter of their steps, the worse half of the settings stop."""

from collections.abc import Sequence

from raytrain.experiments.ranking import Incomparable, is_contender, measure_of, ranked
from raytrain.experiments.runs import ComparedRun

QUARTERS = (1, 2, 3)
HALVED = "it was in the worse half of its sweep"  # The reason of a member that a rung stopped begins so.


def next_rung(last_step: int, done: int) -> int | None:
    return next((rung for quarter in QUARTERS if done < (rung := last_step * quarter // 4)), None)


def share_trained(settings: int) -> float:
    """Of the steps that the settings would take without halving, if all are equally long."""
    return sum(-(-settings // 2**rungs) for rungs in range(len(QUARTERS) + 1)) / (4 * settings)


def winners_of(trials: Sequence[ComparedRun], metric: str | None = None) -> list[list[ComparedRun]]:
    """The seeds of one setting go on or stop together."""
    groups = ranked(trials, measure_of(trials, metric))
    return groups[: (len(groups) + 1) // 2]


def final_winner(trials: Sequence[ComparedRun], metric: str | None) -> str | None:
    """Returns a run of the best settings that reached their end, once all members are over."""
    if not all(trial.state.is_final for trial in trials):
        return None
    try:
        measure = measure_of(trials, metric)
    except Incomparable:
        return None
    best = ranked(trials, measure)[0]
    return best[0].id if is_contender(best, measure) else None
