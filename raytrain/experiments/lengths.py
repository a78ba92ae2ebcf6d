"""How long runs trained, and whether that is the same for all of them."""

from collections.abc import Sequence

from raytrain.experiments.runs import ComparedRun
from raytrain.utils import formatting as fmt

ROUNDING = 0.01  # the largest share of a token budget that is put down to rounding it up to whole steps


def _length(trial: ComparedRun) -> int:
    return trial.steps if trial.is_command else trial.tokens


def are_equally_long(trials: Sequence[ComparedRun]) -> bool:
    """One token budget comes out a little differently in two batch sizes, which is no difference."""
    if all(trial.time_in_steps for trial in trials):
        return len({trial.time_in_steps for trial in trials}) == 1
    lengths = [_length(trial) for trial in trials]
    spread = max(lengths) - min(lengths)
    largest_step = max(_length(trial) / max(1, trial.steps) for trial in trials)
    return spread == 0 or (spread < largest_step and spread <= ROUNDING * max(lengths))


def length_of(trials: Sequence[ComparedRun]) -> str:
    """Such as `2,560 tokens` or `2,560 to 5,120 tokens`. A command tells only its steps."""
    if all(trial.time_in_steps for trial in trials):
        return " and ".join(sorted({str(trial.time_in_steps) for trial in trials}))
    lengths = [_length(trial) for trial in trials]
    longest = fmt.plural(max(lengths), "step" if trials[0].is_command else "token")
    return longest if min(lengths) == max(lengths) else f"{min(lengths):,} to {longest}"
