"""A worker's reports. The training loop only fills a buffer; a thread sends it."""

import threading
import time
from pathlib import Path
from types import TracebackType
from typing import Self

from raytrain.metrics import Record, is_custom
from raytrain.runtime.recorder import CHUNK_BYTES, Recorder
from raytrain.runtime.worker.wandb_relay import WandbRelay
from raytrain.spec import Spec
from raytrain.spec.sections.train import Pace
from raytrain.spec.step_plans import with_plan
from raytrain.store.attempts import AttemptId, Report, WorkerOrders
from raytrain.types.fast_paths import FAST_PATHS, FastPath, PathChoice, StepPlan
from raytrain.types.provenance import Environment
from raytrain.types.runs import Sample, Worker
from raytrain.utils.backoff import pauses
from raytrain.utils.timesheet import TimeSheet

SEND_SECONDS = 0.25
SIGN_OF_LIFE_SECONDS = 2.0
_LOGGED_METRICS = ("loss", "val_loss", "test_loss", "lr", "grad_norm")


class NeedsOwnProcess(Exception):
    """The run shares a process, and has turned out to have no CUDA graph."""


class RankReporter:
    """What any rank can be told. Only the first passes it on, so here it all does nothing."""

    def __init__(self) -> None:
        self.timesheet = TimeSheet()

    def should_yield(self) -> bool:
        return False

    def should_stop(self, step: int) -> bool:
        return False

    def keep_file(self, path: Path) -> None: ...

    def introduce(self, workers: list[tuple[Worker, Environment]]) -> None: ...

    def doing(self, activity: str | None) -> None: ...

    def chose(self, plan: StepPlan, choice: PathChoice) -> None: ...

    def begin(
        self, step: int, spec: Spec, plan: StepPlan, parameters: int, peak_flops: float | None
    ) -> None: ...

    def expect(self, last_step: int) -> None: ...

    def keep_pace(self, pace: Pace) -> None: ...

    def heartbeat(self, step: int | None = None) -> None: ...

    def record(self, record: Record) -> None: ...

    def log(self, text: str) -> None: ...

    def note_readings(self, readings: Record) -> None: ...

    def tokenizer_definition(self) -> str | None:
        return None

    def wants_a_sample(self) -> bool:
        return False

    def sample(self, step: int, text: str) -> None: ...

    def flush(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None: ...


class FollowerReporter(RankReporter):
    """For every rank but the first, which waits in silence while this one copies a checkpoint or a shard.

    So this one gives the signs of life then, or the watchdog would take the wait for a hang.
    """

    def __init__(self, recorder: Recorder, attempt: AttemptId) -> None:
        super().__init__()
        self._recorder = recorder
        self._attempt = attempt
        self._seen_at = time.monotonic()

    def heartbeat(self, step: int | None = None) -> None:
        if step:  # The first rank reports the same step.
            self._seen_at = time.monotonic()
        elif time.monotonic() > self._seen_at + SIGN_OF_LIFE_SECONDS:
            self._recorder.note_sign_of_life(self._attempt)
            self._seen_at = time.monotonic()


class LeaderReporter(RankReporter):
    def __init__(self, recorder: Recorder, attempt: AttemptId, needs_a_graph: bool = False) -> None:
        super().__init__()
        self._recorder = recorder
        self._attempt = attempt
        self._needs_a_graph = needs_a_graph
        self._paths: list[FastPath] = []
        self._buffering = threading.Lock()
        self._sending = threading.Lock()
        self._records: list[Record] = []
        self._lines: list[tuple[float, str]] = []
        self._step: int | None = None
        self._advances = 0  # The watchdog sees a hang when this count stands still.
        self._sent = 0
        self._of_total = ""
        self._wandb: WandbRelay | None = None
        self._unconfirmed: Report | None = None
        self._samples: list[Sample] = []
        self._readings: Record = {}
        self._orders = WorkerOrders()
        self._wants_a_sample = False
        self._failure: Exception | None = None
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        self.flush()
        threading.Thread(target=self._send_regularly, daemon=True).start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._wandb:
            self._wandb.finish(has_failed=kind is not None)
        self._closed.set()
        if not self._failure:
            self.flush()

    def should_yield(self) -> bool:
        return self._orders.yields

    def should_stop(self, step: int) -> bool:
        stop_at = self._orders.stop_at
        return stop_at is not None and step >= stop_at

    def keep_file(self, path: Path) -> None:
        with path.open("rb") as file:
            for offset in range(0, path.stat().st_size, CHUNK_BYTES):
                self._recorder.write_output(self._attempt, path.name, offset, file.read(CHUNK_BYTES))
                self.heartbeat()
        self.log(f"wrote {path.name}: `raytrain files {self._attempt.run} DIR` fetches it")

    def introduce(self, workers: list[tuple[Worker, Environment]]) -> None:
        places, environments = zip(*workers, strict=True)
        distinct = list({repr(each): each for each in environments}.values())
        self._recorder.set_workers(self._attempt, list(places), distinct)

    def doing(self, activity: str | None) -> None:
        self.heartbeat()
        self._recorder.set_doing(self._attempt, activity)

    def chose(self, plan: StepPlan, choice: PathChoice) -> None:
        self._paths = self._recorder.note_plan(self._attempt, plan, choice)
        if self._needs_a_graph and not plan.uses("cuda_graph"):
            raise NeedsOwnProcess

    def begin(self, step: int, spec: Spec, plan: StepPlan, parameters: int, peak_flops: float | None) -> None:
        self._of_total = f"/{spec.last_step:,}" if spec.has_a_last_step else ""
        if spec.logging.wandb:
            self._wandb = WandbRelay(self._attempt.run, with_plan(spec, plan), self.log)
        self._recorder.begin(self._attempt, step, parameters if spec.model.is_own else None, peak_flops)
        activity = f"resuming after step {step:,}" if step else "training"
        self.log(f"{activity}: {_described(plan)}")
        self.log("\n".join(f"  {path}" for path in self._paths))
        self.heartbeat()

    def expect(self, last_step: int) -> None:
        self._of_total = f"/{last_step:,}"
        self._recorder.expect_last_step(self._attempt, last_step)

    def keep_pace(self, pace: Pace) -> None:
        self._recorder.keep_pace(self._attempt, pace)

    def heartbeat(self, step: int | None = None) -> None:
        if self._failure:
            raise self._failure
        self._advances += 1
        self._step = step or self._step

    def record(self, record: Record) -> None:
        shown = [name for name in (*_LOGGED_METRICS, *filter(is_custom, record)) if name in record]
        if shown:
            parts = [f"step {record['step']:,}{self._of_total}"]
            parts += [f"{name} {record[name]:.5g}" for name in shown]
            if "tokens_per_second" in record:
                parts.append(f"{record['tokens_per_second']:,.0f} tokens/s")
            self.log("  ".join(parts))
        record = record | self._readings
        with self._buffering:
            self._records.append(record)
        if self._wandb:
            self._wandb.add(record)

    def note_readings(self, readings: Record) -> None:
        self._readings = readings

    def tokenizer_definition(self) -> str | None:
        return self._recorder.tokenizer_definition(self._attempt)

    def wants_a_sample(self) -> bool:
        with self._buffering:
            wants = self._wants_a_sample
            self._wants_a_sample = False
        return wants

    def sample(self, step: int, text: str) -> None:
        with self._buffering:
            self._samples.append(Sample(step, text))

    def log(self, text: str) -> None:
        with self._buffering:
            self._lines += [(time.time(), line) for line in text.splitlines()]

    def flush(self) -> None:
        """Returns once all that was reported is in the store."""
        with self._sending:
            if self._unconfirmed:
                self._send(self._unconfirmed)
            with self._buffering:
                self._sent += 1
                report = Report(
                    number=self._sent,
                    step=self._step,
                    advances=self._advances,
                    records=self._records,
                    lines=self._lines,
                    samples=self._samples,
                    timesheet=self.timesheet.totals(),
                )
                self._records = []
                self._lines = []
                self._samples = []
            self._send(report)

    def _send(self, report: Report) -> None:
        self._unconfirmed = report
        self._orders = self._recorder.report(self._attempt, report)
        with self._buffering:
            self._wants_a_sample |= self._orders.sample
        self._unconfirmed = None

    def _send_regularly(self) -> None:
        try:
            for pause in pauses(SEND_SECONDS):
                if self._closed.wait(pause):
                    return
                self.flush()
        except Exception as error:
            self._failure = error  # The training loop raises it at its next heartbeat.


def _described(plan: StepPlan) -> str:
    parts = [plan.precision, f"micro-batch {plan.micro_batch_size}"]
    parts.append("compiled" if plan.uses("compile") else "uncompiled")
    parts += [FAST_PATHS[name] for name in plan.without("compile").fast_paths]
    if plan.activation_checkpointing:
        parts.append("recomputed activations")
    return ", ".join(parts)
