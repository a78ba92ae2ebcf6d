"""A screen that looks again every second, off the interface's thread, and outlasts a silent service."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from rich.text import Text
from textual.screen import Screen
from textual.widgets import Static

from raytrain.errors import RaytrainError
from raytrain_cli.output import one_line

T = TypeVar("T")
LOOK_SECONDS = 1.0


async def in_the_background(work: Callable[[], T]) -> T:
    """On a thread that quitting does not wait for."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)


class LiveScreen(Screen[None], Generic[T]):
    """It needs a Static with the id `trouble`."""

    def look(self) -> T:
        raise NotImplementedError

    def show(self, seen: T) -> None:
        raise NotImplementedError

    def on_mount(self) -> None:
        self.run_worker(self._keep_looking())

    async def _keep_looking(self) -> None:
        trouble = self.query_one("#trouble", Static)
        while True:
            try:
                if self.is_active:
                    self.show(await in_the_background(self.look))
                    trouble.display = False
            except (RaytrainError, OSError) as error:
                trouble.update(Text(f"{one_line(str(error))}. Trying again."))
                trouble.display = True
            await asyncio.sleep(LOOK_SECONDS)
