"""The dashboard's frame."""

from pathlib import Path
from typing import ClassVar

from textual.app import App
from textual.binding import Binding, BindingType

from raytrain_cli.dashboard.queue_screen import QueueScreen
from raytrain_cli.dashboard.run_screen import RunScreen
from raytrain_cli.dashboard.subjects import FileSubject, RunSubject


class Dashboard(App[None]):
    """Of the queue, of the run with that id, or of a log."""

    CSS_PATH = "style.tcss"
    ENABLE_COMMAND_PALETTE = False
    VERTICAL_BREAKPOINTS = [(0, "-low"), (36, "-tall")]  # noqa: RUF012 (Textual's own type)
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q", "quit", "Quit"),
        Binding("ctrl+c", "quit", show=False),
    ]

    def __init__(self, subject: Path | str | None) -> None:
        super().__init__()
        self._subject = subject

    def on_mount(self) -> None:
        if self._subject is None:
            self.push_screen(QueueScreen())
        elif isinstance(self._subject, Path):
            self.push_screen(RunScreen(FileSubject(self._subject)))
        else:
            self.push_screen(RunScreen(RunSubject(self._subject)))
