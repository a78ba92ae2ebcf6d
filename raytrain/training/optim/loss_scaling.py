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
        self.factor, self._calm_steps, self._overflows = self.state.unbind()

    def update(self, overflowed: Tensor) -> Tensor:
        """Whether a lower scale may yet cure the overflow."""
        settings, has_room = self._settings, self.factor > self._settings.minimum
        self._calm_steps.add_(1).mul_(~overflowed)
        grows = self._calm_steps >= settings.window
        self._calm_steps.mul_(~grows)
        self._overflows.add_(overflowed).mul_(~grows)
        shrinks = overflowed & (self._overflows >= settings.hysteresis)
        self.factor.mul_(2.0 ** (grows.float() - shrinks.float())).clamp_(settings.minimum, MAX_SCALE)
        return has_room
