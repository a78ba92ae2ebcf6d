"""Successive halving: after each quarter of their steps, the worse half of the settings stop."""

from collections.abc import Sequence

from raytrain.experiments.ranking import ComparedRun, measure_of, ranked

QUARTERS = (1, 2, 3)


def next_rung(last_step: int, done: int) -> int | None:
    return next((rung for quarter in QUARTERS if done < (rung := last_step * quarter // 4)), None)


def share_trained(settings: int) -> float:
    """Of the steps that the settings would take without halving, if all are equally long."""
    return sum(-(-settings // 2**rungs) for rungs in range(len(QUARTERS) + 1)) / (4 * settings)


def winners_of(trials: Sequence[ComparedRun], metric: str | None = None) -> list[list[ComparedRun]]:
    """The seeds of one setting go on or stop together."""
    groups = ranked(trials, measure_of(trials, metric))
    return groups[: (len(groups) + 1) // 2]
