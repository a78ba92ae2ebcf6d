"""The learning rate of each step."""

import math
from collections.abc import Callable

from raytrain.spec import Spec

# The share of the decay that is still to come, after a share of its steps.
_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "1-sqrt": lambda progress: 1 - math.sqrt(progress),
}


def learning_rate(spec: Spec, step: int) -> float:
    """A function of the steps done before this one, as in Trainer, GPT-NeoX and nanotron."""
    done = step - 1
    schedule = spec.schedule
    peak = spec.optimizer.lr
    if schedule.warmup and done <= schedule.warmup:
        return peak * done / schedule.warmup
    start, length = schedule.decay_window(spec.train.steps or 0)
    if schedule.kind == "constant" or done < start:
        return peak
    if done >= start + length:
        return schedule.min_lr
    form = (schedule.decay or "linear") if schedule.kind == "wsd" else schedule.kind
    left = _DECAYS[form]((done - start) / length)
    if schedule.decay_to is None:
        return schedule.min_lr + (peak - schedule.min_lr) * left
    return max(schedule.min_lr, schedule.decay_to + (peak - schedule.decay_to) * left)
