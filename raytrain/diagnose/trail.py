"""What one attempt at a training left behind, in bounded memory. The rules read nothing else."""

import heapq
from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from raytrain.metrics import MAX_OUTLIERS, STANDS_OUT, Record

MAX_EVEN, TAIL = 2000, 5
MAX_NAMES = 200


@dataclass(frozen=True)
class Failure:
    kind: Literal[
        "out_of_memory", "killed", "traceback", "loss_nan", "failed", "command_failed", "evaluation_failed"
    ]
    text: str


class Thinned:
    """Evenly spaced records, and those that the spacing would hide: spikes, NaN and the last few."""

    def __init__(self) -> None:
        self.count, self._stride = 0, 1
        self._even: list[tuple[int, Record]] = []
        self._tail: deque[tuple[int, Record]] = deque(maxlen=TAIL)
        self._outliers: list[tuple[float, int, Record]] = []
        self._first_nan: dict[str, tuple[int, Record]] = {}
        self._usual: dict[str, float] = {}

    def add(self, place: int, record: Record) -> None:
        if self.count % self._stride == 0:
            self._even.append((place, record))
            if len(self._even) > MAX_EVEN:
                self._even, self._stride = self._even[::2], 2 * self._stride
        self.count += 1
        self._tail.append((place, record))
        height = 0.0
        for name in STANDS_OUT.keys() & record.keys():
            if (value := record[name]) is None:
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
    failed_starts: int = 0  # after this attempt
    last_failed_start: Failure | None = None
    service_warnings: list[str] = field(default_factory=list)
    packs_without_flash: bool = False
    throttle_percent: int | None = None

    @property
    def objective(self) -> Literal["cross-entropy", "preference", "reinforcement"]:
        if self.format == "raytrain":  # whatever its own code calls its metrics
            return "cross-entropy"
        if any(
            name.startswith(("rewards/chosen", "rewards/margins", "logps/chosen")) for name in self.latest
        ):
            return "preference"
        is_rewarded = self.latest.keys() & {"reward", "reward_std", "objective/rlhf_reward"}
        return "reinforcement" if is_rewarded else "cross-entropy"

    def having(self, name: str) -> list[Record]:
        return [record for record in self.records if name in record]

    def finite(self, name: str) -> list[tuple[Record, float]]:
        return [(record, value) for record in self.records if (value := record.get(name)) is not None]


def where(record: Record) -> str:
    if (step := record.get("step")) is not None:
        return f"step {int(step):,}"
    return "an unnumbered step" if (epoch := record.get("epoch")) is None else f"epoch {epoch:.3g}"
