"""One training: its numbers, curves, findings, sample and log."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import ClassVar

from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.widgets import Footer, Log, ProgressBar, Static

from raytrain.errors import RaytrainError
from raytrain.metrics import Record
from raytrain.types.findings import Diagnosis
from raytrain.utils import formatting as fmt
from raytrain_cli.dashboard.charts import Gauge, LossChart
from raytrain_cli.dashboard.live_screen import LiveScreen, in_the_background
from raytrain_cli.dashboard.subjects import LOG_LINES, FileSubject, Picture, RunSubject
from raytrain_cli.output import harmless, one_line
from raytrain_cli.views.diagnosis import findings_table

_GAUGES: list[tuple[str, str, Callable[[float], str]]] = [
    ("speed", "tokens_per_second", lambda value: f"{fmt.count(value)} tok/s"),
    ("gradient", "grad_norm", lambda value: f"{value:.3g}"),
    ("CPU", "cpu_cores", lambda value: f"{value:.2f} cores"),
    ("memory", "memory_bytes", fmt.size),
    ("host CPU", "host_load", lambda value: f"{value:.0%}"),
    ("host mem", "host_memory", lambda value: f"{value:.0%}"),
    ("GPU", "gpu_load", lambda value: f"{value:.0%}"),
    ("GPU mem", "gpu_memory_bytes", fmt.size),
    ("power", "gpu_watts", lambda value: f"{value:.0f} W"),
]
_NUMBERS: list[tuple[str, str, Callable[[float], str]]] = [
    ("loss", "loss", fmt.loss),
    ("best loss", "best_loss", fmt.loss),
    ("val loss", "val_loss", fmt.loss),
    ("val accuracy", "val_accuracy", "{:.1%}".format),
    ("TFLOP/s", "tflops", "{:.3g}".format),
    ("TFLOP/s a GPU", "tflops_per_gpu", "{:.3g}".format),
    ("utilisation", "mfu", "{:.1%}".format),
    ("accuracy", "accuracy", "{:.1%}".format),
    ("rate", "lr", "{:.2e}".format),
    ("epoch", "epoch", "{:.2f}".format),
]


class RunScreen(LiveScreen[Picture]):
    AUTO_FOCUS = "Log"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "back", "Queue"),
        Binding("h", "hold", "Hold log"),
        Binding("s", "sample", "Sample"),
        Binding("p", "pause", "Pause/resume"),
        Binding("r", "restart", "Restart"),
    ]

    def __init__(self, subject: RunSubject | FileSubject, *, has_queue_behind: bool = False) -> None:
        super().__init__()
        self._subject = subject
        self._has_queue_behind = has_queue_behind
        self._held: deque[str] | None = None
        self._followed_to = 0.0
        self._restart_is_armed = False
        self._is_redacted = False

    def compose(self) -> ComposeResult:
        yield Static(id="trouble")
        yield Static("Loading…", id="title")
        with Horizontal(id="course"):
            yield ProgressBar(show_eta=False, show_percentage=False)
            yield Static(id="steps")
        yield Static(id="split")
        with Horizontal(id="top"):
            yield LossChart()
            yield Static(id="numbers")
        with Horizontal(id="middle"):
            with Vertical(id="gauges"):
                yield from (Gauge(*gauge) for gauge in _GAUGES)
            yield Static(id="sample")
        with VerticalScroll(id="findings"):
            yield Static()
        yield Log(max_lines=LOG_LINES)
        yield Footer()

    def on_mount(self) -> None:
        self.query_one(LossChart).border_title = "Loss, and validation as dots"
        self.query_one(Log).border_title = "Log"
        self.query_one("#sample").display = isinstance(self._subject, RunSubject)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action in ("sample", "pause", "restart"):
            return isinstance(self._subject, RunSubject) and not self._is_redacted
        if action == "hold":
            return not self._is_redacted
        return action != "back" or self._has_queue_behind

    def look(self) -> Picture:
        return self._subject.look()

    def show(self, seen: Picture) -> None:
        diagnosis = seen.diagnosis
        state = one_line(seen.trouble or seen.state)
        title = Text.assemble(
            (one_line(seen.title), "bold"), "  ", (state, "yellow" if seen.trouble else "cyan")
        )
        self.query_one("#title", Static).update(title.append(f"\n{seen.about}", "dim"))
        if seen.is_redacted and not self._is_redacted:
            self._is_redacted = True
            self.query_one(Log).display = False
            self.query_one("#sample").display = False
            self.refresh_bindings()
        self._show_numbers(diagnosis)
        self.query_one(LossChart).show(seen.curve, seen.earlier_curves)
        for gauge in self.query(Gauge):
            gauge.show(seen.curve)
        self.query_one("#gauges").display = any(gauge.display for gauge in self.query(Gauge))
        self.query_one("#findings Static", Static).update(findings_table(diagnosis.findings))
        sample = self.query_one("#sample", Static)
        sample.border_title = f"Sample, step {seen.sample.step:,}" if seen.sample else "Sample"
        sample.update(Text(harmless(seen.sample.text)) if seen.sample else Text("None yet. Press s.", "dim"))
        lines = [one_line(line) for line in seen.new_lines]
        if self._held is None:
            self._write(lines)
        else:
            self._held.extend(lines)

    def _write(self, lines: Iterable[str]) -> None:
        """The log follows its end unless somebody scrolled up. A pane that shrinks scrolls nothing."""
        log = self.query_one(Log)
        is_following = log.scroll_y >= min(self._followed_to, log.max_scroll_y)
        log.write_lines(lines, scroll_end=False)
        if is_following:
            log.scroll_to(y=log.max_scroll_y, animate=False, immediate=True)
        self._followed_to = log.scroll_y if is_following else log.max_scroll_y

    def _show_numbers(self, diagnosis: Diagnosis) -> None:
        values = {reading.metric: reading.value for reading in diagnosis.readings}
        table = Table.grid(padding=(0, 1), expand=True)
        table.add_column(style="dim", no_wrap=True)
        table.add_column(justify="right", no_wrap=True)
        own = [
            (each.metric.removeprefix("eval/"), each.metric, "{:.4g}".format)
            for each in diagnosis.readings
            if each.origin in ("code", "eval")
        ]
        for label, name, say in (*_NUMBERS[:3], *own, *_NUMBERS[3:]):
            if name in values:
                table.add_row(label, "NaN" if (value := values[name]) is None else say(value))
        self.query_one("#numbers", Static).update(table)
        self.query_one("#split", Static).update(_split(values))
        step = diagnosis.step or 0
        total = diagnosis.total_steps
        left = values.get("seconds_left")
        self.query_one(ProgressBar).update(total=total or 1, progress=step if total else 0)
        steps = f"step {step:,}" + (f"/{total:,}" if total else "")
        if diagnosis.stage > 1:
            steps = f"stage {diagnosis.stage}, {steps}"
        self.query_one("#steps", Static).update(f"{steps}, {fmt.duration(left)} left" if left else steps)

    def action_back(self) -> None:
        self.app.pop_screen()

    def action_hold(self) -> None:
        log = self.query_one(Log)
        held = self._held
        self._held = deque(maxlen=LOG_LINES) if held is None else None
        log.border_title = "Log, held" if held is None else "Log"
        if held is not None:
            self._followed_to = 0
            self._write(held)

    def action_sample(self) -> None:
        self._do(RunSubject.sample)

    def action_pause(self) -> None:
        self._do(RunSubject.pause_or_resume)

    def action_restart(self) -> None:
        if self._restart_is_armed:
            self._do(RunSubject.restart)
        else:
            self.notify("Press r again to restart. The steps since the last checkpoint are taken again.")
            self.set_timer(5, lambda: setattr(self, "_restart_is_armed", False))
        self._restart_is_armed = not self._restart_is_armed

    def _do(self, action: Callable[[RunSubject], str]) -> None:
        async def act(subject: RunSubject) -> None:
            try:
                self.notify(await in_the_background(lambda: action(subject)))
            except RaytrainError as error:
                self.notify(one_line(str(error)), severity="error", markup=False)

        if isinstance(self._subject, RunSubject):
            self.run_worker(act(self._subject))


def _split(values: Record) -> str:
    times = {
        part: values.get(f"{part}_ms") for part in ("step", "data", "compute", "optimizer", "checkpoint")
    }
    whole, *parts = [f"{part} {ms:,.1f}" for part, ms in times.items() if ms is not None] or [""]
    return whole and f"{whole} ms{': ' if parts else ''}{', '.join(parts)}"
