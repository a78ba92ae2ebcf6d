"""The workers and the queue. Enter opens a run."""

import textwrap

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import DataTable, Footer, Static

from raytrain.types.lifecycle import State
from raytrain.types.runs import Run
from raytrain.types.status import Status
from raytrain.utils import formatting as fmt
from raytrain_cli.connect import client
from raytrain_cli.dashboard.live_screen import LiveScreen
from raytrain_cli.dashboard.run_screen import RunScreen
from raytrain_cli.dashboard.subjects import RunSubject, service_trouble
from raytrain_cli.output import STATE_STYLES, one_line
from raytrain_cli.views import runs as run_views
from raytrain_cli.views import status as status_view

MAX_WAITING = 200
_COLUMNS = ("name", "user", "state", "step", "loss", "detail")


class QueueScreen(LiveScreen[Status]):
    AUTO_FOCUS = "DataTable"

    def compose(self) -> ComposeResult:
        yield Static(id="trouble")
        yield Static("Loading…", id="totals")
        with VerticalScroll(id="workers"):
            yield Static()
        yield DataTable[Text](cursor_type="row")
        yield Static("No runs yet. `raytrain submit SPEC` queues one.", id="empty")
        yield Footer()

    def on_mount(self) -> None:
        self.query_one("#workers").border_title = "Workers"
        table = self.query_one(DataTable)
        table.border_title = "Runs"
        table.border_subtitle = "Enter opens one"
        for name in _COLUMNS:
            table.add_column(name, key=name)

    def look(self) -> Status:
        return client().status(MAX_WAITING)

    def show(self, seen: Status) -> None:
        totals = Text(status_view.totals_line(seen.totals), "bold")
        for trouble in filter(None, (service_trouble(), *status_view.warnings_of(seen))):
            totals.append(f"\n{one_line(trouble)}", "yellow")
        self.query_one("#totals", Static).update(totals)
        lines = [
            Text.assemble(
                one_line(f"{fmt.shortened(each.host, 20)} {each.device:<6}"),
                (f" {each.state:<8}", STATE_STYLES.get(each.state, "dim")),
                one_line(status_view.use_of(each)),
            )
            for each in seen.workers
        ]
        lines += [
            Text(one_line(f"tokenizing {entry.source}: {fmt.count(entry.tokens)} tokens"), "dim")
            for entry in seen.cache
            if entry.state == "building"
        ]
        self.query_one("#workers Static", Static).update(Text("\n").join(lines) or Text("None is up.", "dim"))
        self._show_runs([*seen.running, *seen.queued, *seen.paused, *seen.recent])

    def _show_runs(self, runs: list[Run]) -> None:
        table: DataTable[Text] = self.query_one(DataTable)
        self.query_one("#empty").display = not runs
        before = [row.key.value for row in table.ordered_rows]
        if before == [run.id for run in runs]:
            for run in runs:
                for name, cell in zip(_COLUMNS, _cells(run), strict=True):
                    if table.get_cell(run.id, name) != cell:
                        table.update_cell(run.id, name, cell, update_width=True)
            return
        chosen = before[table.cursor_row] if before else None
        table.clear()
        for run in runs:
            table.add_row(*_cells(run), key=run.id)
        table.move_cursor(row=next((row for row, run in enumerate(runs) if run.id == chosen), 0))

    def on_data_table_row_selected(self, event: DataTable.RowSelected) -> None:
        self.app.push_screen(RunScreen(RunSubject(event.row_key.value or ""), has_queue_behind=True))


def _cells(run: Run) -> list[Text]:
    if run.state is State.RUNNING:
        detail = status_view.pace_of(run)
    else:
        detail = f"#{run.place} {run.reason}" if run.place else run.reason or fmt.ago(run.finished_at)
    _, name, owner = run_views.who(run)
    return [
        Text(one_line(name)),
        Text(one_line(owner)),
        Text(run.state, STATE_STYLES.get(run.state, "")),
        Text(run_views.steps(run), justify="right"),
        Text(fmt.loss(run.loss), justify="right"),
        Text(textwrap.shorten(one_line(detail), 60, placeholder="…"), "dim"),
    ]
