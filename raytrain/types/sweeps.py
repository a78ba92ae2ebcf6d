"""Records that describe a sweep."""

from dataclasses import dataclass, field
from typing import Any

from raytrain.types.lifecycle import State
from raytrain.types.runs import Run


@dataclass(frozen=True)
class SweepCost:
    runs: int
    steps: int  # that are trained. With halving, the most
    steps_alone: int  # if every member were trained by itself, to its end
    tokens: int
    flops: float
    flops_alone: float
    seconds: float | None = None  # on workers, one run after another; less what halving should save

    @property
    def saved(self) -> float:
        return 1 - self.flops / self.flops_alone if self.flops_alone else 1 - self.steps / self.steps_alone


@dataclass(frozen=True, kw_only=True)
class SweepSummary:
    id: str
    name: str
    owner: str
    state: State  # `succeeded` once all members are over and one of them has a model
    created_at: float
    halving: bool
    counts: dict[str, int]  # of its members, by state
    metric: str | None = None  # that ranks its members, if the validation does not


@dataclass(frozen=True, kw_only=True)
class Member(Run):
    overrides: dict[str, Any] = field(default_factory=dict)
    score: float | None = None  # in the sweep's metric


@dataclass(frozen=True)
class Best:
    id: str  # the best run of the best settings
    name: str
    overrides: dict[str, Any]
    val_loss: float | None  # the mean over its seeds
    runs: list[str]
    score: float | None = None  # the mean of the sweep's metric
    caution: str | None = None  # that the members are of unequal length, or that this one was cut short


@dataclass(frozen=True, kw_only=True)
class Sweep(SweepSummary):
    runs: list[Member]  # the best first
    best: Best | None
    note: str | None  # why there is no best
    cost: SweepCost  # so far, by counted steps
