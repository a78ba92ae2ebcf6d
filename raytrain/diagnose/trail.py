"""What one attempt at a training left behind, in bounded memory. The rules read nothing else."""

import heapq
from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from raytrain.metrics import MAX_OUTLIERS, STANDS_OUT, Record

MAX_EVEN = 2000
TAIL = 5
MAX_NAMES = 200
MAX_STAGES = 20  # So many earlier stages are judged and drawn.
NEAR_ZERO = 0.01
Objective = Literal["cross-entropy", "distillation", "preference", "reinforcement"]
_POLICY_METRICS = {
    "reward_std",
    "frac_reward_zero_std",
    "completion_length",
    "completions/mean_length",
    "objective/rlhf_reward",
    "objective/kl",
}


@dataclass(frozen=True)
class Failure:
    kind: Literal[
        "out_of_memory",
        "killed",
        "traceback",
        "loss_nan",
        "leak",
        "failed",
        "command_failed",
        "evaluation_failed",
    ]
    text: str


class Thinned:
    """Evenly spaced records, and those that the spacing would hide: spikes, NaN and the last few."""

    def __init__(self) -> None:
        self.count = 0
        self._stride = 1
        self._even: list[tuple[int, Record]] = []
        self._tail: deque[tuple[int, Record]] = deque(maxlen=TAIL)
        self._outliers: list[tuple[float, int, Record]] = []
        self._first_nan: dict[str, tuple[int, Record]] = {}
        self._usual: dict[str, float] = {}

    def add(self, place: int, record: Record) -> None:
        if self.count % self._stride == 0:
            self._even.append((place, record))
            if len(self._even) > MAX_EVEN:
                self._even = self._even[::2]
                self._stride = 2 * self._stride
        self.count += 1
        self._tail.append((place, record))
        height = 0.0
        for name in STANDS_OUT.keys() & record.keys():
            value = record[name]
            if value is None:
                self._first_nan.setdefault(name, (place, record))
                continue
            usual = self._usual.get(name, value)
            height = max(height, value / usual / STANDS_OUT[name] if usual > 0 else 0)
            self._usual[name] = 0.9 * usual + 0.1 * value
        if height > 1:
            push = heapq.heappushpop if len(self._outliers) == MAX_OUTLIERS else heapq.heappush
            push(self._outliers, (height, -place, record))

    @property
    def last(self) -> Record:
        return self._tail[-1][1] if self._tail else {}

    @property
    def interval(self) -> float:
        """The steps between the last two records, or 0 if that is not known."""
        steps = [step for _, record in self._tail if (step := record.get("step")) is not None]
        return steps[-1] - steps[-2] if len(steps) > 1 else 0

    def by_place(self) -> dict[int, Record]:
        outliers = [(-place, record) for _, place, record in self._outliers]
        return dict([*self._even, *self._tail, *outliers, *self._first_nan.values()])


@dataclass
class Trail:
    format: str = ""
    records: list[Record] = field(default_factory=list)  # thinned, in order; training and validation
    train_records: int = 0
    eval_records: int = 0
    latest: Record = field(default_factory=dict)
    step: int | None = None
    total_steps: int | None = None
    end: Literal["finished", "open", "cut"] = "cut"  # open: it is known to go on, or was ended on purpose
    failure: Failure | None = None
    survived: Failure | None = None  # the training went on after it
    failed_before: int = 0
    first_failure: Failure | None = None  # of those
    failed_starts: int = 0  # after this attempt
    first_failed_start: Failure | None = None
    last_failed_start: Failure | None = None
    ignored_failure: Failure | None = None  # A command printed it, and exited with 0 all the same.
    stage: int = 1
    earlier_stages: list["Trail"] = field(default_factory=list)
    # A next stage that prints the same lines may be this one again, with another length.
    is_retried: Literal["no", "maybe", "likely"] = "no"
    unread_line: str | None = None  # the first of some steps in no known format
    unread_nan: str | None = None  # the line among those from which on the loss is NaN
    service_warnings: list[str] = field(default_factory=list)
    packs_without_flash: bool = False
    throttle_percent: int | None = None
    objective_of_its_spec: Objective = "cross-entropy"

    @property
    def objective(self) -> Objective:
        if self.format == "raytrain":  # whatever its own code calls its metrics
            return self.objective_of_its_spec
        if any(
            name.startswith(("rewards/chosen", "rewards/margins", "logps/chosen")) for name in self.latest
        ):
            return "preference"
        if self.latest.keys() & _POLICY_METRICS:
            return "reinforcement"
        # Any script may log a reward beside its cross-entropy, but that neither starts at 0 nor goes below.
        losses = [loss for _, loss in self.finite("loss")] if "reward" in self.latest else []
        is_policy_loss = bool(losses) and (losses[0] < NEAR_ZERO or min(losses) < 0)
        return "reinforcement" if is_policy_loss else "cross-entropy"

    @property
    def first_cause(self) -> Failure | None:
        """The earliest failure that no later attempt of its stage has made up for."""
        for stage in (*self.earlier_stages, self):
            failure = stage.failure or stage.first_failed_start
            if failure:
                return failure
        return None

    def having(self, name: str) -> list[Record]:
        return [record for record in self.records if name in record]

    def finite(self, name: str) -> list[tuple[Record, float]]:
        return [(record, value) for record in self.records if (value := record.get(name)) is not None]


def where(record: Record) -> str:
    step = record.get("step")
    if step is not None:
        return f"step {int(step):,}"
    epoch = record.get("epoch")
    return "an unnumbered step" if epoch is None else f"epoch {epoch:.3g}"
