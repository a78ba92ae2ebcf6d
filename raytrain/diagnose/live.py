"""A command's curve, from its output as it comes. Unlike a trail, it has every record."""

import time
from collections import deque

from raytrain.diagnose.attempts import LoggedAttempts
from raytrain.diagnose.logs import LogReader
from raytrain.diagnose.readers import huggingface
from raytrain.metrics import BEGINS_STAGE, METRICS, Record

MAX_OWN_METRICS = 32
MAX_NAME = 100
MAX_STEP = 2**53 - 1
MAX_RECORDS = 10**6
MAX_WAITING = 10**5
SETTLE_SECONDS = 0.5  # in which the lines that follow a record may add to it


class _Tap(LoggedAttempts):
    def __init__(self) -> None:
        super().__init__()
        self.fresh: list[tuple[int, Record]] = []

    def on_record(self, stage: int, record: Record) -> None:
        self.fresh.append((stage, record))


class LiveCurve:
    def __init__(self) -> None:
        self._tap = _Tap()
        self._reader = LogReader(self._tap)
        self._waiting: deque[tuple[float, int, Record]] = deque()
        self._before_bar: Record | None = None
        self._names: set[str] = set()
        self._count = self._last_step = 0
        self._stage = 1  # of the last record that was taken
        self._first: tuple[float, int] | None = None
        self._pace: float | None = None
        self.notes: dict[str, None] = {}  # what the curve lacks, in the order in which that was found

    def read(self, line: str) -> None:
        """A bar's carriage return ends a line too."""
        if not line.strip():
            return
        self._reader.read(line + "\n")
        # tqdm draws at most ten times a second, but always right after it has written a line.
        if self._before_bar is not None and "%|" in line and self._tap.current.step:
            self._before_bar["step"] = self._tap.current.step
        is_dict = self._tap.format == huggingface.FORMAT and "'step'" not in line and '"step"' not in line
        self._before_bar = self._tap.fresh[-1][1] if self._tap.fresh and is_dict else None
        if self._tap.unread_line:
            self.notes["some of its steps are in no known format, so its curve lacks them"] = None
        self._queue_fresh()

    def close(self) -> None:
        """A last stage that validated and never took a step is kept too."""
        stage = self._tap.trail().stage + 1
        records = self._tap.unplaced_records()
        self._tap.fresh += [(stage, record) for record in records]
        self._queue_fresh()

    def _queue_fresh(self) -> None:
        for stage, record in self._tap.fresh:
            self._count += 1
            if self._count > MAX_RECORDS or len(self._waiting) >= MAX_WAITING:
                self.notes["it logs more records than are kept, so its curve has gaps"] = None
            else:
                self._waiting.append((time.monotonic(), stage, record))
        self._tap.fresh.clear()

    def take(self, limit: int, *, is_over: bool = False) -> list[Record]:
        records: list[Record] = []
        while self._waiting and len(records) < limit:
            at, stage, record = self._waiting[0]
            if len(self._waiting) == 1 and not is_over and time.monotonic() < at + SETTLE_SECONDS:
                break
            self._waiting.popleft()
            mark: Record = {}
            if stage != self._stage:
                mark = {BEGINS_STAGE: 1}
                self._stage = stage
                self._last_step = 0
                self._first = None
            records.append(self._stored(record, at) | mark)
        return records

    def _stored(self, record: Record, at: float) -> Record:
        step = record.get("step")
        if step is None or not 0 <= step <= MAX_STEP:
            step = self._last_step + ("loss" in record)
            if "loss" in record:
                self.notes["its output does not number its steps, so its records are counted instead"] = None
        if "loss" in record or step > self._last_step:
            self._last_step = int(step)
            if not self._first or step <= self._first[1]:
                self._first = at, int(step)
            else:
                self._pace = (at - self._first[0]) / (step - self._first[1])
        return {name: value for name, value in record.items() if self._admits(name)} | {"step": int(step)}

    def _admits(self, name: str) -> bool:
        if name == BEGINS_STAGE:
            return False
        if name in METRICS or name in self._names:
            return True
        if len(self._names) < MAX_OWN_METRICS and 0 < len(name) <= MAX_NAME and name.isprintable():
            self._names.add(name)
            return True
        self.notes[
            f"its curve keeps {MAX_OWN_METRICS} metrics of its own, with names of {MAX_NAME} characters"
        ] = None
        return False

    @property
    def has_more(self) -> bool:
        return bool(self._waiting)

    def progress(self) -> tuple[int, int | None, float | None]:
        """Its step, the steps in all, and the seconds of one."""
        trail = self._tap.current
        step, total = (min(MAX_STEP, max(0, each or 0)) for each in (trail.step, trail.total_steps))
        milliseconds = trail.latest.get("step_ms")
        seconds = milliseconds / 1000 if milliseconds and 0 < milliseconds < 1e12 else self._pace
        return step or self._last_step, total or None, seconds

    def failure(self) -> str | None:
        failure = self._reader.trail().first_cause
        return failure.text if failure else None
