"""The learning rate of each step."""

import math

from raytrain.spec import Spec


def learning_rate(spec: Spec, step: int) -> float:
    """A function of the steps done before this one, as in Trainer, GPT-NeoX and nanotron."""
    done, warmup = step - 1, spec.schedule.warmup
    peak, floor = spec.optimizer.lr, spec.schedule.min_lr
    if done < warmup:
        return peak * done / warmup
    progress = (done - warmup) / (spec.train.steps - warmup)
    return floor + (peak - floor) * (1 + math.cos(math.pi * progress)) / 2
