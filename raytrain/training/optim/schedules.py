"""The learning rate of each step."""

import math
from collections.abc import Callable

from raytrain.spec import Spec
from raytrain.spec.sections.train import Pace

TIMED_STEPS = 10**9
# The share of the decay that is still to come, after a share of its steps.
_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "1-sqrt": lambda progress: 1 - math.sqrt(progress),
}


def learning_rate(spec: Spec, step: int, pace: Pace | None = None) -> float:
    """A function of the steps done before this one, as in Trainer, GPT-NeoX and nanotron.

    A timed run gives its pace so far. Later entries change no earlier step's rate.
    """
    done = step - 1
    schedule = spec.schedule
    peak = spec.optimizer.lr
    total = spec.planned_steps or 0
    if spec.train.time:
        if isinstance(schedule.warmup, int) and 0 < schedule.warmup >= done:
            return peak * done / schedule.warmup
        # The rest goes by shares of the run, as a schedule with a great many steps would.
        pace = pace or spec.train.pace or []
        is_in_steps = isinstance(schedule.warmup, int)
        warmup_share = share_done(pace, int(schedule.warmup)) if is_in_steps else schedule.warmup
        total = TIMED_STEPS
        done = round(share_done(pace, done) * total)
        schedule = schedule.model_copy(update={"warmup": round(warmup_share * total)})
    if schedule.warmup and done <= schedule.warmup:
        return peak * done / schedule.warmup
    start, length = schedule.decay_window(total)
    if schedule.kind == "constant" or done < start:
        return peak
    if done >= start + length:
        return schedule.min_lr
    form = (schedule.decay or "linear") if schedule.kind == "wsd" else schedule.kind
    left = _DECAYS[form]((done - start) / length)
    if schedule.decay_to is None:
        return schedule.min_lr + (peak - schedule.min_lr) * left
    return max(schedule.min_lr, schedule.decay_to + (peak - schedule.decay_to) * left)


def share_done(pace: Pace, done: int) -> float:
    """Of a timed run's schedule, after that many steps."""
    for step, share, last_step in reversed(pace):
        if step <= done:
            return share + (1 - share) * (done - step) / (last_step - step)
    return 0.0
