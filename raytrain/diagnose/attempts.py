"""Cuts a log into attempts. The last that logged a step is judged; later ones are failed starts."""

import re
from dataclasses import replace

from raytrain.diagnose.trail import MAX_NAMES, Failure, Thinned, Trail
from raytrain.metrics import Record

# What a launcher or another rank says once the first has failed.
_AFTERMATH = re.compile(
    r"ChildFailed|CalledProcess|SignalException|SystemExit|NCCL|Dist\w+Error|Connection|BrokenPipe|EOFError"
)


class _Attempt:
    def __init__(self, is_sure: bool = True) -> None:
        self.is_sure = is_sure  # a mere sign of a start may also come in the middle of a training
        self.trail, self.trained, self.validated = Trail(), Thinned(), Thinned()
        self.has_true_steps = True
        self.moves_since_failure = 0

    @property
    def has_news(self) -> bool:
        trail = self.trail
        return bool(trail.failure or trail.step or self.trained.count or self.validated.count)

    @property
    def is_over(self) -> bool:
        return self.trail.end == "finished" or self.trail.failure is not None

    def add(self, records: Thinned, record: Record) -> None:
        records.add(self.trained.count + self.validated.count, record)
        self.note(record)

    def note(self, values: Record) -> None:
        latest = self.trail.latest
        if len(latest) < MAX_NAMES:
            latest.update(values)
        else:
            latest.update({name: values[name] for name in values.keys() & latest.keys()})

    def is_behind(self, record: Record) -> bool:
        last = self.trained.last
        for name in ("step", "epoch"):
            if (now := record.get(name)) is not None and (before := last.get(name)) is not None:
                return now < before
        return False

    def survive(self) -> None:
        self.trail.survived, self.trail.failure = self.trail.failure or self.trail.survived, None
        self.moves_since_failure = 0


class LoggedAttempts:
    def __init__(self) -> None:
        self._judged = _Attempt()
        self._newer: _Attempt | None = None  # it has logged no step yet
        self.format = ""
        self.packs_without_flash = False
        self.throttle_percent: int | None = None

    @property
    def _active(self) -> _Attempt:
        return self._newer or self._judged

    @property
    def last_record(self) -> Record:
        return self._active.trained.last

    @property
    def current(self) -> Trail:
        """Of the attempt that goes on now, without its records."""
        return self._active.trail

    def start(self, is_sure: bool = False) -> None:
        """A line that a trainer prints as it starts."""
        if self._active.has_news:
            self._retire_newer()
            self._newer = _Attempt(is_sure)
        self._active.is_sure |= is_sure

    def _retire_newer(self) -> None:
        newer, self._newer = self._newer, None
        if newer and not self._judged.trained.count and newer.has_news:
            self._judge(newer)
        elif newer and newer.trail.failure:
            self._judged.trail.failed_starts += 1
            self._judged.trail.last_failed_start = newer.trail.failure

    def _judge(self, attempt: _Attempt) -> None:
        old = self._judged.trail
        attempt.trail.failed_before = old.failed_before + old.failed_starts + (old.failure is not None)
        self._judged, self._newer = attempt, None

    def _rejoin(self) -> None:
        """The start was a false alarm."""
        if self._newer:
            judged, newer, self._newer = self._judged, self._newer.trail, None
            judged.trail.step = newer.step or judged.trail.step
            judged.trail.total_steps = newer.total_steps or judged.trail.total_steps
            judged.note(newer.latest)

    @property
    def _may_rejoin(self) -> bool:
        newer = self._newer
        return not (newer is None or newer.is_sure or newer.trail.failure or self._judged.trail.failure)

    def progress(self, step: int, total: int | None, values: Record | None = None) -> None:
        known = self._judged if self._may_rejoin else self._active
        is_other = total is not None and known.trail.total_steps not in (None, total) and known.is_over
        if step < (known.trail.step or 0) or is_other:
            self.start(is_sure=True)
        elif self._may_rejoin and step:
            self._rejoin()
        active = self._active
        active.moves_since_failure += bool(active.trail.failure) and step > (active.trail.step or 0)
        if active.moves_since_failure > 1:  # a dying process draws its bar once more, and flushes its dicts
            active.survive()
        active.trail.step, active.trail.total_steps = step, total or active.trail.total_steps
        active.note(values or {})

    def announce(self, format: str, total: int) -> None:
        """A start that tells how many steps are to come."""
        self.start()
        self.format = format
        self._active.trail.total_steps = total

    def train(self, format: str, record: Record) -> None:
        self.format = format
        if self._may_rejoin and not self._judged.is_over and not self._judged.is_behind(record):
            self._rejoin()
        if self._newer:
            self._judge(self._newer)
        elif self._judged.is_behind(record) or self._judged.trail.end == "finished":
            self._judge(_Attempt())
        judged, loss = self._judged, record["loss"]
        judged.add(judged.trained, record)
        best = judged.trail.latest.get("best_loss")
        if loss is not None and (best is None or loss < best):
            judged.trail.latest["best_loss"] = loss

    def amend(self, values: Record) -> None:
        """More about the last step, from a line of its own."""
        self._judged.trained.last.update(values)
        self._judged.note(values)

    def note(self, values: Record) -> None:
        self._active.note(values)

    def distrust_steps(self) -> None:
        self._judged.has_true_steps = False

    def validate(self, format: str, record: Record) -> None:
        self.format = format
        if self._may_rejoin and self._judged.trained.count and not self._judged.is_behind(record):
            self._rejoin()
        self._active.add(self._active.validated, record)

    def finish(self, format: str, closing: Record) -> None:
        self.format = format
        if self._may_rejoin and not self._judged.is_over:
            self._rejoin()
        self._active.survive()
        self._active.trail.end = "finished"
        self._active.note(closing)

    def fail(self, failure: Failure, is_chained: bool = False) -> None:
        trail = self._active.trail
        if first := trail.failure:
            is_same = first.text.partition(":")[0] == failure.text.partition(":")[0]
            if failure.kind == "killed" or _AFTERMATH.search(failure.text) or is_same:
                return
            if is_chained or first.kind == "killed" or _AFTERMATH.search(first.text):
                trail.failure = first if first.kind == "out_of_memory" else failure
                return
        if self._active.is_over and (
            failure.kind != "killed" or trail.failure
        ):  # a signal needs no new start
            self._retire_newer()
            self._newer = _Attempt()
        self._active.trail.failure = failure

    def trail(self) -> Trail:
        """As it stands now. More lines may follow."""
        judged, newer = self._judged, self._newer
        trail = replace(judged.trail)
        if newer and not judged.trained.count and newer.has_news:
            before = trail.failed_before + (trail.failure is not None)
            judged, trail = newer, replace(newer.trail, failed_before=before)
        elif newer and newer.trail.failure:
            trail.failed_starts, trail.last_failed_start = trail.failed_starts + 1, newer.trail.failure
        placed = judged.trained.by_place() | judged.validated.by_place()
        trail.records = [dict(placed[place]) for place in sorted(placed)]
        for record in () if judged.has_true_steps else trail.records:
            record.pop("step", None)
        trail.latest = trail.latest | ({} if trail.step is None else {"step": trail.step})
        trail.train_records, trail.eval_records = judged.trained.count, judged.validated.count
        trail.format, trail.throttle_percent = self.format, self.throttle_percent
        trail.packs_without_flash = self.packs_without_flash
        if trail.total_steps and (trail.step or 0) >= trail.total_steps:
            trail.end = "finished"
        return trail
