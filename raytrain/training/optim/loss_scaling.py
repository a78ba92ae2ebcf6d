"""fp16's dynamic loss scale. It lives on the device, so that no step waits to learn of an overflow."""

from dataclasses import dataclass

import torch
from torch import Tensor

MAX_SCALE = 2.0**64


@dataclass(frozen=True)
class LossScaleConfig:
    initial: int
    window: int
    hysteresis: int
    minimum: int


class LossScaler:
    def __init__(self, settings: LossScaleConfig, device: torch.device) -> None:
        self._settings = settings
        self.state = torch.tensor([max(settings.initial, settings.minimum), 0.0, 0.0], device=device)
        # These are views, so that one tensor is the whole state for a checkpoint.
        self.factor, self._good_steps, self._overflows = self.state.unbind()

    def update(self, overflowed: Tensor) -> Tensor:
        """Returns whether the scale was above its minimum, so that a lower one may yet cure the overflow."""
        settings = self._settings
        can_scale_down = self.factor > settings.minimum
        # Multiplying by a flag resets a counter with no branch, which a CUDA graph could not replay.
        self._good_steps.add_(1).mul_(~overflowed)
        grows = self._good_steps >= settings.window
        self._good_steps.mul_(~grows)
        self._overflows.add_(overflowed).mul_(~grows)
        shrinks = overflowed & (self._overflows >= settings.hysteresis)
        self.factor.mul_(2.0 ** (grows.float() - shrinks.float())).clamp_(settings.minimum, MAX_SCALE)
        return can_scale_down
