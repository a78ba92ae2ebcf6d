"""Records that describe a sweep, and a draft of a run or a sweep."""

from dataclasses import dataclass, field
from typing import Any, Literal

from raytrain.types.lifecycle import State
from raytrain.types.runs import Run, RunDetail, RunList
from raytrain.utils import formatting as fmt
from raytrain.utils import html_tables

# A copy and a rerun differ only for a fork: its copy starts at step 0, and its rerun where it did.
StartAs = Literal["copy", "rerun", "fork"]


@dataclass(frozen=True)
class SweepCost:
    runs: int
    steps: int  # that are trained. With halving, the most
    steps_alone: int  # if every member were trained by itself, to its end
    tokens: int
    flops: float
    flops_alone: float
    seconds: float | None = None  # on workers, one run after another; less what halving should save
    max_seconds: float | None = None  # of commands, whose length is unknown: the sum of their time limits

    @property
    def saved(self) -> float:
        if self.flops_alone:
            return 1 - self.flops / self.flops_alone
        return 1 - self.steps / self.steps_alone if self.steps_alone else 0.0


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

    def _cells(self) -> dict[str, str]:
        return super()._cells() | {"score": fmt.loss(self.score)}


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

    def _repr_html_(self) -> str:
        title = (
            f"Sweep {self.id} ({self.name}): {self.state}. The score is {self.metric or 'the validation'}."
        )
        return html_tables.paragraph(title) + RunList(self.runs)._repr_html_()


@dataclass(frozen=True)
class PlacedPath:
    """Where the service has what a draft names by a path of the user's machine."""

    given: str
    path: str
    key: str | None = None


@dataclass(frozen=True)
class DraftedRun:
    overrides: dict[str, Any]  # what tells it from a sweep's other members
    spec: dict[str, Any]
    written: dict[str, Any]


@dataclass(frozen=True)
class DraftPlan:
    runs: list[DraftedRun]  # several for a sweep
    files: list[str]  # the relative paths that it names. Each needs a place on the service
    step: int | None  # that a fork goes on from


@dataclass(frozen=True)
class StageRun:
    run: RunDetail
    is_reused: bool  # An earlier submit made it, from the same inputs.


@dataclass(frozen=True)
class Submitted:
    run: RunDetail | None = None
    sweep: Sweep | None = None
