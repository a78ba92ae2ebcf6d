"""Live progress on stderr: a bar on a terminal, and a line now and then elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from raytrain.types.lifecycle import State
from raytrain.types.runs import RunDetail
from raytrain.utils import formatting as fmt
from raytrain_cli.output import one_line, tell
from raytrain_cli.views import runs as run_views

LINE_SECONDS = 5.0
QUIET_BYTES = 10**8  # checking less takes no time


class Moment(NamedTuple):
    phase: str  # a new one always gets a line
    text: str
    done: float | None = None  # from 0 to 1


@contextmanager
def showing() -> Iterator[Callable[[Moment], None]]:
    if not sys.stderr.isatty():
        yield _Lines().show
        return
    with Live(console=Console(stderr=True), transient=True, redirect_stdout=False) as live:
        yield lambda moment: live.update(_bar(moment))


def _bar(moment: Moment) -> Table:
    row = Table.grid(padding=(0, 1))
    row.add_row(
        ProgressBar(None if moment.done is None else 1, moment.done or 0, width=20),
        Text(one_line(moment.text)),
    )
    return row


class _Lines:
    def __init__(self) -> None:
        self._last = Moment("", "")
        self._at = 0.0

    def show(self, moment: Moment) -> None:
        is_due = moment.text != self._last.text and time.monotonic() > self._at + LINE_SECONDS
        if moment.phase != self._last.phase or is_due:
            tell(one_line(moment.text))
            self._last = moment
            self._at = time.monotonic()


@contextmanager
def showing_uploads() -> Iterator[Callable[[str, int, int], None]]:
    with showing() as show:

        def progress(doing: str, done: int, total: int) -> None:
            if total > QUIET_BYTES or doing.startswith("uploading"):
                show(Moment(doing, f"{doing}: {fmt.size(done)} of {fmt.size(total)}", done / total))

        yield progress


def follow_run(updates: Iterator[RunDetail]) -> RunDetail:
    told: set[str] = set()
    with showing() as show:
        for run in updates:
            for event in run.events:
                if event.kind in ("warning", "data", "checkpoint") and event.message not in told:
                    told.add(event.message)
                    tell(f"{event.kind}: {event.message}")
            if not run.state.is_final:
                show(_moment_of(run))
    return run


def _moment_of(run: RunDetail) -> Moment:
    done = run.step / run.last_step if run.step and run.last_step else None
    if run.state is State.RUNNING and not run.reason:
        parts = [run_views.steps(run)]
        if run.loss is not None:
            parts.append(f"loss {fmt.loss(run.loss)}")
        if run.tokens_per_second:
            parts += [
                f"{fmt.count(run.tokens_per_second)} tokens/s",
                f"{fmt.duration(run.seconds_left)} left",
            ]
        return Moment("training", "  ".join(parts), done)
    text = f"{run.state}: {run.reason}"
    phase = text.split(":")[1]
    if run.place:
        text += f" (place {run.place:,}" + (
            f", starts {run_views.start_of(run)})" if run.expected_start else ")"
        )
    return Moment(phase, text, done)
