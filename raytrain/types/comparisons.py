"""What a comparison of runs, and a scaling fit, say."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from raytrain.types.scores import CURVE_PREFIX, Difference
from raytrain.utils import formatting as fmt
from raytrain.utils import html_tables

MAX_RUNS = 1000
MAX_METRICS = 20
CONFIDENCE = 0.95
CODE_KEYS = ("code", "code.content")  # The settings that hold a hash of own code, and of a command's script.
Axis = Literal["tokens", "step", "flops", "seconds"]
_MEASURE_NAMES = {
    "loss": "training loss",
    "val_loss": "validation loss",
    "val_bpb": "bits per byte",
    "test_loss": "test loss",
    "test_bpb": "test bits per byte",
}

VerdictKind = Literal["better", "within_noise", "one_seed", "no_contest", "refused"]


def name_of(measure: str) -> str:
    measure = re.sub("^(max|min):", "", measure)
    return _MEASURE_NAMES.get(measure) or measure.removeprefix(CURVE_PREFIX)


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class Gap:
    """How much worse a row's score is than the best row's."""

    value: float
    low: float | None = None  # None where the noise is unknown
    high: float | None = None
    method: Literal["paired", "welch"] | None = None

    @property
    def is_real(self) -> bool:
        return self.low is not None and self.low > 0

    def __str__(self) -> str:
        return f"{self.value:.4f}" + ("" if self.high is None else f" ±{self.high - self.value:.4f}")


@dataclass(frozen=True, kw_only=True)
class Mean:
    """One metric over a row's seeds."""

    score: float | None  # None unless each seed has a finite one
    deviation: float | None


@dataclass(frozen=True, kw_only=True)
class Row:
    """Runs that differ only in their seeds."""

    label: str
    runs: list[str]
    settings: dict[str, Any]  # only those in which the rows differ
    state: str  # `diverged`, or that of its runs
    seeds: int
    score: float | None  # the mean over seeds
    gap: Gap | None
    tokens: int  # of its longest run
    seconds: float  # of all its runs, as are the GPU-hours
    gpu_hours: float
    deviation: float | None = None  # of the score over seeds
    parameters: int = 0
    run_seeds: list[int] = field(default_factory=list)  # of each of its runs
    scores: dict[str, Mean] = field(default_factory=dict)  # for each of the comparison's measures
    min_tokens: int | None = None  # of its shortest run that counts


@dataclass(frozen=True)
class Verdict:
    kind: VerdictKind
    message: str
    best: str | None = None  # the label of the row with the best score, even if that may be luck
    winner: str | None = None  # the label of the row that won a halving sweep


@dataclass(frozen=True)
class Line:
    label: str
    points: list[tuple[float, float]]
    band: list[tuple[float, float]] = field(default_factory=list)  # the lowest and highest seed at each point
    factors: dict[str, float] = field(default_factory=dict)  # from the overlay's axis to each other one


@dataclass(frozen=True)
class Overlay:
    """One metric. Its lines are those of the first rows, in their order."""

    metric: str
    title: str
    lines: list[Line]
    ceiling: float  # where to cut the axis, so that a curve that blew up does not flatten the others
    axis: Literal["tokens", "step"] = "tokens"  # steps, if a command is among them


@dataclass(frozen=True)
class ComparedSweep:
    id: str
    name: str
    owner: str
    state: str


@dataclass(frozen=True, kw_only=True)
class Comparison:
    measure: str  # that ranks the rows
    measures: list[str] = field(default_factory=list)  # that one, and each other that was asked for
    keys: list[str]  # of the settings that differ
    rows: list[Row]  # best first, unless the verdict is `refused`
    verdict: Verdict
    notes: list[str]
    overlays: list[Overlay] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)  # item by item, for a score on a task
    metrics: list[str] = field(default_factory=list)  # the others by which these runs could be ranked
    sweep: ComparedSweep | None = None  # if they are the members of one
    is_by_name: bool = False  # The labels are names, since no setting tells the rows apart, or a hash would.

    def _repr_html_(self) -> str:
        headers = ["", "state", "seeds", *map(name_of, self.measures), "behind by"]
        rows = [
            [
                row.label,
                row.state,
                row.seeds,
                *(fmt.loss(row.scores[measure].score) for measure in self.measures),
                row.gap or "",
            ]
            for row in self.rows
        ]
        sentences = [self.verdict.message, *self.notes]
        return html_tables.table(headers, rows) + "".join(map(html_tables.paragraph, sentences))


@dataclass(frozen=True, kw_only=True)
class Point:
    runs: list[str]
    parameters: int
    tokens: int
    loss: float  # the mean over seeds
    fitted: float | None = None


@dataclass(frozen=True, kw_only=True)
class Law:
    """L = E + A / N^alpha + B / D^beta, for N parameters and D tokens."""

    E: Estimate
    A: Estimate
    alpha: Estimate
    B: Estimate
    beta: Estimate
    scatter: float  # of the points around it, as a share of the loss

    def loss(self, parameters: float, tokens: float) -> float:
        by_size = parameters**-self.alpha.value
        by_tokens = tokens**-self.beta.value
        return float(self.E.value + self.A.value * by_size + self.B.value * by_tokens)

    def __str__(self) -> str:
        by_size = f"N^{self.alpha.value:.3f}"
        by_tokens = f"D^{self.beta.value:.3f}"
        return f"L = {self.E.value:.4g} + {self.A.value:.4g} / {by_size} + {self.B.value:.4g} / {by_tokens}"


@dataclass(frozen=True)
class Prediction:
    parameters: int
    tokens: int
    loss: Estimate  # of one new run, so its interval includes that run's own noise


@dataclass(frozen=True)
class Optimum:
    compute: float  # FLOPs, counted as 6 N D
    parameters: Estimate
    tokens: Estimate
    loss: Estimate


@dataclass(frozen=True, kw_only=True)
class Fit:
    measure: str
    points: list[Point]
    law: Law | None = None
    refusal: str | None = None  # why there is no law
    prediction: Prediction | None = None
    optimum: Optimum | None = None
    notes: list[str] = field(default_factory=list)
