"""A run's attempts. Only the open attempt of a running run may change anything."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from raytrain.metrics import Record, latest
from raytrain.store.columns import DUE_AT, from_json, to_json
from raytrain.store.counters import Counters
from raytrain.store.results.curves import Curves
from raytrain.store.results.history import History
from raytrain.store.runs import Runs
from raytrain.types.commands import Holding
from raytrain.types.lifecycle import Phase, Request, State, Trigger
from raytrain.types.provenance import Environment, SizeSpan
from raytrain.types.runs import KEPT, Outcome, Sample, Slot, Worker, YieldCause
from raytrain.utils.formatting import plural
from raytrain.utils.sqlite import Database


class AttemptId(NamedTuple):
    run: str
    number: int


class StaleAttempt(Exception):
    """The attempt has been ended or its run cancelled, so what it sends is refused."""


@dataclass(frozen=True)
class Report:
    number: int  # a report that is sent twice is stored once
    step: int | None
    advances: int  # grows with any sign of progress; the watchdog reads it
    records: Sequence[Record] = ()
    lines: Sequence[tuple[float, str]] = ()
    samples: Sequence[Sample] = ()
    # Seconds by activity, since the worker began.
    timesheet: Mapping[str, float] = field(default_factory=dict)


class WorkerOrders(NamedTuple):
    yields: bool = False  # write a checkpoint and give up the worker
    stop_at: int | None = None  # score, save and end the run, at this step or the first one after it
    sample: bool = False


@dataclass(frozen=True)
class OpenAttempt:
    id: AttemptId
    owner: str
    phase: Phase
    failures: int
    actor: str
    slots: tuple[Slot, ...]
    workers: list[Worker]
    borrowed_from: str | None
    was_overdue: bool
    started_at: float
    seen_at: float
    last_report: int
    advances: int
    yield_reason: str | None
    has_begun: bool
    holding: Holding | None = None  # if a keeper has it, and no worker
    next_slots: tuple[Slot, ...] | None = None  # that the resize which is under way gives its run
    resized_from: int | None = None  # the workers of the attempt that it took over from
    held_since: float | None = None  # when its run last left the queue, if it took over
    borrowed_gpus: int = 0  # Its last slots are those.
    workers_reason: str | None = None
    helpers: Sequence[Worker] = ()  # its gang's leader, and the ranks that its run grows into

    @property
    def is_current(self) -> bool:
        return self.phase.state is State.RUNNING

    @property
    def is_yielding(self) -> bool:
        return self.yield_reason is not None or self.phase is Phase.PAUSING

    @property
    def is_leaving(self) -> bool:
        """It gives up all of its slots. One that yields to be resized keeps some."""
        yields_for_good = self.yield_reason is not None and self.next_slots is None
        return yields_for_good or self.phase is Phase.PAUSING or not self.is_current


class Attempts:
    def __init__(
        self, db: Database, runs: Runs, history: History, curves: Curves, counters: Counters
    ) -> None:
        self._db = db
        self._runs = runs
        self._history = history
        self._curves = curves
        self._counters = counters

    def start(
        self,
        run_id: str,
        actor: str,
        slots: Sequence[Slot],
        where: str,
        borrowed_from: str | None = None,
        was_overdue: bool = False,
    ) -> AttemptId | None:
        """None if the run left the queue after the plan was made."""
        now = time.time()
        with self._db.transaction():
            if self._runs.state(run_id) is not State.QUEUED:
                return None
            self._db.write(
                "UPDATE runs SET attempts = attempts + 1, started_at = coalesce(started_at, ?) WHERE id = ?",
                now,
                run_id,
            )
            self._scale_speed(run_id, len(slots))
            number = self._db.value("SELECT attempts FROM runs WHERE id = ?", run_id)
            self._db.write(
                "INSERT INTO attempts (run_id, number, actor, slots, borrowed_from, was_overdue, "
                "started_at, seen_at) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                run_id,
                number,
                actor,
                to_json(slots),
                borrowed_from,
                was_overdue,
                now,
                now,
            )
            if number == 1:
                self._counters.add("starts")
                queued_at = self._db.value(f"SELECT {DUE_AT} FROM runs WHERE id = ?", run_id)
                self._counters.add("waited_seconds", max(0, now - queued_at))
            self._runs.transition(
                run_id, Trigger.START, "starting its worker", f"attempt {number} on {where}"
            )
            return AttemptId(run_id, number)

    def _scale_speed(self, run_id: str, workers: int) -> None:
        """The speed on another number of workers stands in for the new one, until a record tells."""
        self._db.write(
            "UPDATE runs SET tokens_per_second = tokens_per_second * ?1 / coalesce(speed_workers, ?1), "
            "speed_workers = ?1 WHERE id = ?2",
            workers,
            run_id,
        )

    def start_resized(self, ended: OpenAttempt, actor: str) -> AttemptId | None:
        """The run goes straight on, with the slots of its resize. None if that was called off meanwhile."""
        run_id = ended.id.run
        with self._db.transaction():
            stored = self._get(ended.id, "next_slots")
            if not isinstance(stored, str):
                return None
            slots = from_json(stored, type=list[Slot])
            where = plural(len(slots), "worker")
            attempt = self.start(run_id, actor, slots, where, ended.borrowed_from, ended.was_overdue)
            if attempt:
                self._set(
                    attempt,
                    "resized_from = ?, held_since = ?, borrowed_gpus = ?",
                    len(ended.slots),
                    ended.held_since or ended.started_at,
                    len(slots) - len(ended.slots) + ended.borrowed_gpus,
                )
            return attempt

    def open(self, run_id: str | None = None) -> list[OpenAttempt]:
        rows = self._db.rows(
            "SELECT attempts.*, owner, state, request, failures FROM attempts INDEXED BY one_open_attempt "
            "JOIN runs ON runs.id = run_id WHERE ended_at IS NULL AND run_id = coalesce(?, run_id)",
            run_id,
        )
        return [
            OpenAttempt(
                id=AttemptId(row["run_id"], row["number"]),
                owner=row["owner"],
                phase=Phase.of(row["state"], row["request"]),
                failures=row["failures"],
                actor=row["actor"],
                slots=from_json(row["slots"], type=tuple[Slot, ...]),
                workers=from_json(row["workers"], type=list[Worker]),
                borrowed_from=row["borrowed_from"],
                was_overdue=bool(row["was_overdue"]),
                started_at=row["started_at"],
                seen_at=row["seen_at"],
                last_report=row["last_report"],
                advances=row["advances"] + row["other_advances"],
                yield_reason=row["stop_reason"],
                has_begun=row["first_step"] is not None,
                holding=from_json(row["holding"], type=Holding) if row["holding"] else None,
                next_slots=from_json(row["next_slots"] or "null", type=tuple[Slot, ...] | None),
                resized_from=row["resized_from"],
                held_since=row["held_since"],
                borrowed_gpus=row["borrowed_gpus"],
                workers_reason=row["workers_reason"],
                helpers=from_json(row["helpers"] or "[]", type=list[Worker]),
            )
            for row in rows
        ]

    @contextmanager
    def fenced(self, attempt: AttemptId, *, durable: bool = True) -> Iterator[None]:
        """A transaction in which the attempt is known to be the current one."""
        with self._db.transaction(durable=durable):
            is_current = self._db.value(
                "SELECT 1 FROM attempts JOIN runs ON runs.id = run_id "
                "WHERE run_id = ? AND attempts.number = ? AND ended_at IS NULL AND state = 'running'",
                *attempt,
            )
            if not is_current:
                raise StaleAttempt(f"attempt {attempt.number} of run {attempt.run} is over")
            yield

    def _set(self, attempt: AttemptId, assignments: str, *values: object) -> None:
        self._db.write(
            f"UPDATE attempts SET {assignments} WHERE run_id = ? AND number = ?", *values, *attempt
        )

    def _get(self, attempt: AttemptId, column: str) -> object:
        return self._db.value(f"SELECT {column} FROM attempts WHERE run_id = ? AND number = ?", *attempt)

    def set_workers(
        self, attempt: AttemptId, workers: Sequence[Worker], environments: Sequence[Environment] = ()
    ) -> None:
        with self.fenced(attempt, durable=False):
            self._set(attempt, "workers = ?, environments = ?", to_json(workers), to_json(environments))

    def set_helpers(self, attempt: AttemptId, helpers: Sequence[Worker]) -> None:
        with self.fenced(attempt, durable=False):
            self._set(attempt, "helpers = ?", to_json(helpers))

    def set_workers_reason(self, attempt: OpenAttempt, reason: str) -> None:
        if reason != attempt.workers_reason:
            with self._db.transaction(durable=False):
                self._set(attempt.id, "workers_reason = ?", reason)

    def newest_step_seconds(self, attempt: AttemptId, count: int) -> list[tuple[int, float]]:
        """The step of each of its newest records, newest first, and how long its steps took there."""
        rows = self._db.rows(
            "SELECT metrics.step, tokens_per_step / json_extract(record, '$.tokens_per_second') AS seconds "
            "FROM attempts JOIN runs ON runs.id = attempts.run_id CROSS JOIN metrics "
            "WHERE attempts.run_id = ?1 AND attempts.number = ?2 AND metrics.run_id = ?1 "
            "AND metrics.step > first_step AND seconds > 0 ORDER BY metrics.step DESC LIMIT ?3",
            *attempt,
            count,
        )
        return [(row[0], row[1]) for row in rows]

    def sizes(self, run_id: str) -> list[SizeSpan]:
        """On how many workers it took the steps that stand. Those that a fault lost were taken again."""
        spans: list[SizeSpan] = []
        last_step = self._db.value("SELECT step FROM runs WHERE id = ?", run_id)
        for first_step, workers in self._db.rows(
            "SELECT first_step, json_array_length(slots) FROM attempts "
            "WHERE run_id = ? AND first_step IS NOT NULL ORDER BY number DESC",
            run_id,
        ):
            if first_step < last_step:
                if spans and spans[-1].workers == workers:
                    last_step = spans.pop().last_step
                spans.append(SizeSpan(workers, first_step + 1, last_step))
                last_step = first_step
        return spans[::-1]

    def environments(self, run_id: str) -> list[Environment]:
        rows = self._db.rows("SELECT environments FROM attempts WHERE run_id = ? ORDER BY number", run_id)
        return [each for row in rows for each in from_json(row[0] or "[]", type=list[Environment])]

    def set_doing(self, attempt: AttemptId, doing: str | None) -> None:
        with self.fenced(attempt, durable=False):
            if not self._get(attempt, "stop"):
                self._db.write("UPDATE runs SET reason = ? WHERE id = ?", doing, attempt.run)

    def set_warning(self, attempt: AttemptId, warning: str | None) -> None:
        if warning != self._get(attempt, "warning"):
            with self._db.transaction():
                self._set(attempt, "warning = ?", warning)
                if warning:
                    self._history.add_event(attempt.run, "warning", warning)

    def begin(self, attempt: AttemptId, step: int, peak_flops: float | None = None) -> None:
        """The attempt goes on from `step`. Later records will be made again, so each step stands once."""
        with self.fenced(attempt):
            self._curves.drop_after(attempt.run, step)
            self._history.drop_samples_after(attempt.run, step)
            last = self._curves.last(attempt.run)
            validated = self._curves.last(attempt.run, validated=True)
            self._db.write(
                "UPDATE runs SET step = ?, loss = ?, val_loss = ?, test_loss = ? WHERE id = ?",
                step,
                last.get("loss"),
                validated.get("val_loss"),
                last.get("test_loss"),
                attempt.run,
            )
            self._set(attempt, "peak_flops = ?", peak_flops)
            self.note_start(attempt, step)

    def note_start(self, attempt: AttemptId, step: int) -> None:
        self._set(attempt, "first_step = ?", step)
        self.set_doing(attempt, None)

    def note_sign_of_life(self, attempt: AttemptId) -> None:
        """From another rank than the one that reports."""
        with self.fenced(attempt, durable=False):
            self._set(attempt, "other_advances = other_advances + 1")

    def report(self, attempt: AttemptId, report: Report) -> WorkerOrders:
        with self.fenced(attempt, durable=False):
            if report.number != self._get(attempt, "last_report"):
                now = time.time()
                self._set(
                    attempt,
                    "last_report = ?, advances = ?, seen_at = ?, "
                    "timesheet = ?, timed_since = coalesce(timed_since, ?), reached_step = ?",
                    report.number,
                    report.advances,
                    now,
                    to_json(report.timesheet),
                    now - sum(report.timesheet.values()),
                    report.step,
                )
                self._history.add_lines(attempt.run, report.lines)
                self._history.add_samples(attempt.run, report.samples)
                self._curves.add(attempt.run, report.records)
                newest = latest(report.records) | ({} if report.step is None else {"step": report.step})
                for column in newest.keys() & {"step", "loss", "val_loss", "test_loss", "tokens_per_second"}:
                    self._db.write(f"UPDATE runs SET {column} = ? WHERE id = ?", newest[column], attempt.run)
            wants_sample = bool(self._get(attempt, "wants_sample"))
            if wants_sample:
                self._set(attempt, "wants_sample = 0")
            request, step = self._db.rows("SELECT request, request_step FROM runs WHERE id = ?", attempt.run)[
                0
            ]
            return WorkerOrders(
                yields=request == Request.PAUSE or bool(self._get(attempt, "stop")),
                stop_at=step if request == Request.STOP else None,
                sample=wants_sample,
            )

    def note_readings(self, attempt: AttemptId, rank: int, readings: Record) -> None:
        with self.fenced(attempt, durable=False):
            self._set(attempt, "readings = json_set(readings, ?, json(?))", f'$."{rank}"', to_json(readings))

    def readings(self, run_id: str) -> dict[int, Record]:
        text = self._db.value("SELECT readings FROM attempts WHERE run_id = ? AND ended_at IS NULL", run_id)
        return from_json(text or "{}", type=dict[int, Record])

    def ask_for_a_sample(self, run_id: str) -> None:
        self._db.write("UPDATE attempts SET wants_sample = 1 WHERE run_id = ? AND ended_at IS NULL", run_id)

    def ask_to_yield(self, run_id: str, cause: YieldCause, reason: str) -> None:
        """The run then queues again, also if it was about to be resized."""
        with self._db.transaction():
            if self._db.write(
                "UPDATE attempts SET stop = ?, stop_reason = ?, next_slots = NULL "
                "WHERE run_id = ? AND ended_at IS NULL AND (stop IS NULL OR next_slots IS NOT NULL)",
                cause,
                reason,
                run_id,
            ):
                doing = "ending" if self._runs.kind(run_id) in KEPT else "writing a checkpoint"
                self._runs.set_reason(run_id, State.RUNNING, f"{doing}: {reason}")

    def resize(self, run_id: str, slots: Sequence[Slot], reason: str) -> None:
        """A run that needs no new slot yields at once. Any other trains on until its new ranks are ready."""
        with self._db.transaction():
            for attempt in self.open(run_id):
                if attempt.is_leaving:
                    continue
                if tuple(slots) == attempt.slots and not attempt.is_yielding:
                    self.call_off_resize(attempt.id)
                    self._history.add_event(run_id, "workers", f"it stays on {len(slots)}, because {reason}")
                    continue
                change = f"from {len(attempt.slots)} to {plural(len(slots), 'worker')}, because {reason}"
                self._set(
                    attempt.id, "next_slots = ?, resize_reason = ?", to_json(slots), f"resized {change}"
                )
                self._history.add_event(run_id, "workers", f"it goes {change}")
                if attempt.is_yielding or set(slots) <= set(attempt.slots):
                    self.yield_to_resize(attempt.id)

    def yield_to_resize(self, attempt: AttemptId) -> None:
        self._db.write(
            "UPDATE attempts SET stop = ?, stop_reason = resize_reason "
            "WHERE run_id = ? AND number = ? AND next_slots IS NOT NULL",
            YieldCause.RESIZE,
            *attempt,
        )

    def call_off_resize(self, attempt: AttemptId) -> None:
        self._set(attempt, "next_slots = NULL")

    def seconds_since_last_end(self, run_id: str, now: float) -> float:
        """On workers. A run that was stopped and retried has its time anew."""
        sql = (
            "SELECT total(coalesce(ended_at, ?) - started_at) FROM attempts WHERE run_id = ? AND number > "
            "(SELECT coalesce(max(number), 0) FROM attempts WHERE run_id = ? AND outcome = 'stopped')"
        )
        return float(self._db.value(sql, now, run_id, run_id))

    def outcomes(self, run_id: str) -> set[Outcome]:
        """Of the attempts that have ended."""
        rows = self._db.rows("SELECT outcome FROM attempts WHERE run_id = ? AND outcome IS NOT NULL", run_id)
        return {Outcome(row[0]) for row in rows}

    def own_steps(self, run_id: str) -> int:
        """Those that it took itself, rather than inherited."""
        sql = "SELECT step - min(first_step) FROM attempts JOIN runs ON id = run_id WHERE run_id = ?"
        return max(0, self._db.value(sql, run_id) or 0)

    def time_of(self, run_id: str, now: float) -> tuple[float, float]:
        """Seconds on workers, and seconds of whole GPUs."""
        sql = "SELECT coalesce(ended_at, ?) - started_at, slots FROM attempts WHERE run_id = ?"
        spans = [(row[0], from_json(row[1], type=list[Slot])) for row in self._db.rows(sql, now, run_id)]
        return sum(span for span, _ in spans), sum(
            span * slot.share for span, slots in spans for slot in slots
        )

    def close(self, attempt: AttemptId, outcome: Outcome, detail: str | None, at: float) -> None:
        self._set(attempt, "ended_at = ?, outcome = ?, detail = ?", at, outcome, detail)
        self._counters.add(f"outcome:{outcome}")
        self._counters.add(
            "preemptions", outcome is Outcome.YIELDED and self._get(attempt, "stop") == "preempt"
        )
