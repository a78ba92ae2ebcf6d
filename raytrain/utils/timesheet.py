"""Where a thread's time goes."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

Activity = Literal[
    "starting", "proving", "compiling", "steps", "validation", "checkpoints", "samples", "scores"
]


class TimeSheet:
    """Each moment counts towards exactly one activity. Any thread may read it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seconds = defaultdict[str, float](float)
        self._current: Activity = "starting"
        self._since = time.perf_counter()

    @contextmanager
    def on(self, activity: Activity) -> Iterator[None]:
        interrupted = self._switch_to(activity)
        try:
            yield
        finally:
            self._switch_to(interrupted)

    def totals(self) -> dict[str, float]:
        """Seconds by activity, up to now."""
        with self._lock:
            self._book()
            return dict(self._seconds)

    def _switch_to(self, activity: Activity) -> Activity:
        with self._lock:
            self._book()
            before = self._current
            self._current = activity
        return before

    def _book(self) -> None:
        now = time.perf_counter()
        self._seconds[self._current] += now - self._since
        self._since = now
