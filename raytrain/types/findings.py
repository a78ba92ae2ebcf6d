"""What `doctor` says of a run or a log."""

from dataclasses import dataclass, field
from enum import StrEnum

from raytrain.metrics import Record
from raytrain.types.runs import RunDetail, Sample


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"
    INFO = "info"


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    message: str  # a fact, then what follows from it


@dataclass(frozen=True)
class Reading:
    metric: str
    value: float | None  # None if it was not finite
    unit: str
    origin: str
    is_main: bool  # it is in the short table


@dataclass(frozen=True)
class Diagnosis:
    headline: str
    format: str
    train_records: int
    eval_records: int
    train_loss: float | None  # the last that was logged; None if there is none, or it was not finite
    eval_loss: float | None
    step: int | None
    total_steps: int | None
    readings: list[Reading]
    findings: list[Finding]  # the gravest first
    stage: int = 1  # of a script that trains several times. The numbers above are of this one, its last.


@dataclass(frozen=True)
class Stage:
    """An earlier training of a command that trains several times."""

    number: int
    curve: list[Record]  # thinned
    train_records: int
    eval_records: int


@dataclass(frozen=True)
class Insight:
    """All that a view shows of one run, but for its log."""

    run: RunDetail
    curve: list[Record]  # thinned
    diagnosis: Diagnosis
    samples: list[Sample]  # the newest first
    earlier_stages: list[Stage] = field(default_factory=list)
