"""Cuts a log into stages and attempts.

A stage is one training of a script, such as its pretraining or its fine-tune. An attempt is one start of
a stage. Of each stage, the last attempt that logged a step is judged; later ones are failed starts.
"""

import re
from dataclasses import replace

from raytrain.diagnose.trail import MAX_NAMES, MAX_STAGES, Failure, Thinned, Trail
from raytrain.metrics import Record

# What a launcher or another rank says once the first has failed.
_AFTERMATH = re.compile(
    r"ChildFailed|CalledProcess|SignalException|SystemExit|NCCL|Dist\w+Error|Connection|BrokenPipe|EOFError"
)
# What a later part of a script says when an earlier one has left it nothing.
_MISSING_INPUT = re.compile(
    r"(?i)NotFound|not found|no such file|not exist|no checkpoint|can(?:not|'t) (?:find|load|open)"
    r"|OSError|HFValidationError|AssertionError|empty sequence|index out of range"
)
RESUMED_LOSS_MARGIN = 0.1  # A resumed run repeats about the loss that it had at that step.


class _Attempt:
    def __init__(self, is_sure: bool = True) -> None:
        self.is_sure = is_sure  # a mere sign of a start may also come in the middle of a training
        self.trail = Trail()
        self.trained = Thinned()
        self.validated = Thinned()
        self.form = ""  # of its step lines, which often differs between the stages of one script
        self.beginning: Record = {}  # its stage's first record
        self.has_steps = False
        self.has_true_steps = True
        self.has_start_line = False
        self.moves_since_failure = 0

    @property
    def has_news(self) -> bool:
        trail = self.trail
        return bool(trail.failure or trail.step or self.trained.count or self.validated.count)

    @property
    def is_over(self) -> bool:
        return self.trail.end == "finished" or self.trail.failure is not None

    @property
    def is_complete(self) -> bool:
        """It has said so, or no further line was due."""
        trail = self.trail
        next_step = (trail.step or 0) + max(1, self.trained.interval)
        return trail.end == "finished" or (trail.total_steps is not None and next_step > trail.total_steps)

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
        return _distance(self.trained.last or self.validated.last, record) < 0

    def begins_again_with(self, record: Record) -> bool:
        return self.is_behind(record) and _distance(self.beginning, record) <= 0

    def is_continued_by(self, record: Record) -> bool:
        return 0 < _distance(self.trained.last, record) <= self.trained.interval

    def had_a_loss_like(self, record: Record) -> bool:
        records = sorted(self.trained.by_place().values(), key=lambda each: abs(_distance(each, record)))
        losses = [loss for each in records[:3] if (loss := each.get("loss")) is not None]
        loss = record.get("loss")
        if loss is None or not losses:
            return False
        margin = RESUMED_LOSS_MARGIN * abs(loss)
        return min(losses) - margin <= loss <= max(losses) + margin

    def survive(self) -> None:
        self.trail.survived = self.trail.failure or self.trail.survived
        self.trail.failure = None
        self.moves_since_failure = 0

    def whole_trail(self) -> Trail:
        trail = replace(self.trail)
        placed = self.trained.by_place() | self.validated.by_place()
        trail.records = [dict(placed[place]) for place in sorted(placed)]
        if not self.has_true_steps:
            for record in trail.records:
                record.pop("step", None)
        if trail.step is not None:
            trail.latest = trail.latest | {"step": trail.step}
        trail.train_records = self.trained.count
        trail.eval_records = self.validated.count
        if trail.total_steps and (trail.step or 0) >= trail.total_steps:
            trail.end = "finished"
        return trail


def _distance(start: Record, end: Record) -> float:
    """In steps, or else in epochs. It is 0 if the two cannot be compared."""
    for name in ("step", "epoch"):
        before = start.get(name)
        now = end.get(name)
        if before is not None and now is not None:
            return now - before
    return 0


def _is_new_stage(old: _Attempt, new: _Attempt, record: Record, is_resuming: bool) -> bool:
    """`record` is the new attempt's first. In doubt it is a new stage, which joins and loses nothing."""
    if not old.has_steps:
        return False
    if new.form != old.form:
        return True
    has_same_length = new.trail.total_steps == old.trail.total_steps
    if _distance(old.beginning, record) <= 0:
        is_retry = has_same_length and old.trail.failure is not None and not old.is_complete
        return not is_retry
    if is_resuming or old.is_continued_by(record):
        return False
    if not has_same_length or old.is_complete:
        return True
    is_resumed = old.trail.total_steps or old.trail.failure or old.had_a_loss_like(record)
    return not is_resumed


def _follows_from(failure: Failure, has_start_line: bool) -> bool:
    """Whether a failure may follow from one before it, rather than be that of a new try."""
    return not has_start_line or (failure.kind == "traceback" and bool(_MISSING_INPUT.search(failure.text)))


def _add_failed_start(trail: Trail, failure: Failure) -> None:
    trail.failed_starts += 1
    trail.first_failed_start = trail.first_failed_start or failure
    trail.last_failed_start = failure


def _inherit_failures(old: Trail, new: Trail) -> None:
    new.failed_before = old.failed_before + old.failed_starts + (old.failure is not None)
    new.first_failure = old.first_failure or old.failure or old.first_failed_start


class LoggedAttempts:
    def __init__(self) -> None:
        self._judged = _Attempt()
        self._newer: _Attempt | None = None  # it has logged no step yet
        self._earlier_stages: list[Trail] = []
        self._is_resuming = False
        self.format = ""
        self.packs_without_flash = False
        self.throttle_percent: int | None = None
        self.unread_line: str | None = None
        self.unread_nan: str | None = None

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

    def on_record(self, stage: int, record: Record) -> None:
        """A subclass gets each record here, as soon as its stage is known."""

    def start(self, is_sure: bool = False) -> None:
        if self._active.has_news:
            self._retire_newer()
            self._newer = _Attempt(is_sure)
        self._active.is_sure |= is_sure

    def note_start_line(self) -> None:
        """A line that a trainer prints as it starts."""
        self.start()
        self._active.has_start_line = True

    def note_resuming(self) -> None:
        self._is_resuming = True

    def _replaces_judged(self, newer: _Attempt) -> bool:
        """Where neither has logged a step, the first cause stays the one that is judged."""
        if self._judged.has_steps or not newer.has_news:
            return False
        failure = newer.trail.failure
        return not (self._judged.trail.failure and failure and _follows_from(failure, newer.has_start_line))

    def _retire_newer(self) -> None:
        newer = self._newer
        self._newer = None
        if newer and self._replaces_judged(newer):
            self._judge(newer, {})
        elif newer and newer.trail.failure:
            _add_failed_start(self._judged.trail, newer.trail.failure)

    def _judge(self, attempt: _Attempt, first_record: Record) -> None:
        old = self._judged
        attempt.trail.stage = old.trail.stage
        if _is_new_stage(old, attempt, first_record, self._is_resuming):
            attempt.trail.stage += 1
            ended = old.whole_trail()
            if attempt.form == old.form:
                ended.is_retried = "likely" if attempt.has_start_line else "maybe"
            self._earlier_stages.append(ended)
            if len(self._earlier_stages) > MAX_STAGES:
                del self._earlier_stages[1]  # The first stays, since it may hold the first cause.
        else:
            attempt.beginning = old.beginning
            _inherit_failures(old.trail, attempt.trail)
        self._judged = attempt
        self._newer = None
        for _, record in sorted(attempt.validated.by_place().items()):
            self.on_record(attempt.trail.stage, record)

    def _rejoin(self) -> None:
        """The start was a false alarm."""
        if not self._newer:
            return
        judged = self._judged
        newer = self._newer
        self._newer = None
        judged.trail.step = newer.trail.step or judged.trail.step
        judged.trail.total_steps = newer.trail.total_steps or judged.trail.total_steps
        judged.note(newer.trail.latest)
        for _, record in sorted(newer.validated.by_place().items()):
            judged.add(judged.validated, record)
            self.on_record(judged.trail.stage, record)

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
        active.trail.step = step
        active.trail.total_steps = total or active.trail.total_steps
        active.note(values or {})

    def announce(self, format: str, total: int) -> None:
        """A start that tells how many steps are to come."""
        self.note_start_line()
        self.format = format
        self._active.trail.total_steps = total

    def step(self, format: str, record: Record, total: int | None, form: str = "") -> None:
        """A line that has a step's number and its loss."""
        judged = self._judged
        has_other_length = total is not None and judged.trail.total_steps not in (None, total)
        is_other = (form or format) != judged.form or judged.trail.end == "finished"
        if judged.trained.count and (is_other or (has_other_length and not judged.is_continued_by(record))):
            self._begin_attempt()
        self.progress(int(record["step"] or 0), total)
        self.train(format, record, form)

    def _begin_attempt(self) -> None:
        """Unless one has begun already, and may still log its first step."""
        if self._newer and not self._newer.trail.failure:
            self._newer.is_sure = True
        else:
            self.start(is_sure=True)

    def train(self, format: str, record: Record, form: str = "") -> None:
        self.format = format
        form = form or format
        judged = self._judged
        is_behind = judged.trained.count > 0 and judged.is_behind(record)
        is_other = is_behind or judged.trail.end == "finished" or judged.form not in ("", form)
        if self._may_rejoin and not is_other:
            self._rejoin()
        if self._newer or is_other:
            attempt = self._newer or _Attempt()
            attempt.form = form
            self._judge(attempt, record)
        judged = self._judged
        judged.form = form
        judged.trail.format = format
        judged.has_steps = True
        if not judged.beginning or _distance(judged.beginning, record) < 0:
            judged.beginning = record
        judged.add(judged.trained, record)
        self._is_resuming = False
        loss = record.get("loss")
        best = judged.trail.latest.get("best_loss")
        if loss is not None and (best is None or loss < best):
            judged.trail.latest["best_loss"] = loss
        self.on_record(judged.trail.stage, record)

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
        judged = self._judged
        if judged.has_steps and judged.begins_again_with(record):
            self._begin_attempt()  # Many trainers validate before their first step.
        elif self._may_rejoin and judged.has_steps and not judged.is_behind(record):
            self._rejoin()
        active = self._active
        # Some trainers print no training loss, so a second validation shows that steps were taken.
        if not active.trained.count and _distance(active.validated.last, record) > 0:
            first = active.validated.last
            if self._newer:
                active.form = judged.form if judged.trail.format == format else ""
                self._judge(active, first)
            active.has_steps = True
            active.trail.format = format
            active.beginning = active.beginning or first
        active.add(active.validated, record)
        if not self._newer:
            self.on_record(active.trail.stage, record)

    def finish(self, format: str, closing: Record) -> None:
        self.format = format
        if self._may_rejoin and not self._judged.is_over:
            self._rejoin()
        self._active.survive()
        self._active.trail.end = "finished"
        self._active.note(closing)

    def fail(self, failure: Failure, is_chained: bool = False) -> None:
        trail = self._active.trail
        first = trail.failure
        if first:
            is_same = first.text.partition(":")[0] == failure.text.partition(":")[0]
            if failure.kind == "killed" or _AFTERMATH.search(failure.text) or is_same:
                return
            # A killed process prints nothing more, so a missing file after it is a later command's.
            is_later = first.kind == "killed" and _MISSING_INPUT.search(failure.text)
            if not is_later and (is_chained or first.kind == "killed" or _AFTERMATH.search(first.text)):
                trail.failure = first if first.kind == "out_of_memory" else failure
                return
        needs_no_new_start = failure.kind == "killed" and not trail.failure
        if self._active.is_over and not needs_no_new_start:
            self._retire_newer()
            self._newer = _Attempt()
        self._active.trail.failure = failure

    def unplaced_records(self) -> list[Record]:
        """The validations of a start that has logged no step, and so belongs to no stage yet."""
        records = self._newer.validated.by_place() if self._newer else {}
        return [records[place] for place in sorted(records)]

    def trail(self) -> Trail:
        """As it stands now. More lines may follow."""
        newer = self._newer
        if newer and self._replaces_judged(newer):
            trail = newer.whole_trail()
            _inherit_failures(self._judged.trail, trail)
        else:
            trail = self._judged.whole_trail()
            if newer and newer.trail.failure:
                _add_failed_start(trail, newer.trail.failure)
        trail.format = self.format
        trail.earlier_stages = list(self._earlier_stages)
        trail.throttle_percent = self.throttle_percent
        trail.packs_without_flash = self.packs_without_flash
        trail.unread_line = self.unread_line
        trail.unread_nan = self.unread_nan
        return trail
