"""Notices the steps of a stage whose format no reader knows, so that it is never taken for healthy."""

import re

from raytrain.diagnose.attempts import LoggedAttempts
from raytrain.diagnose.readers.signs import shortened

MIN_LINES = 5  # in a row. A known trainer may repeat a loss in a line or two of its own.
_STEP = re.compile(r"(?i)\b(?:step|it|iter|iteration|epoch|batch)\W{0,8}(\d{1,12})")
_LOSS = re.compile(r"(?i)loss['\"]?[ :=]{1,8}[-+]?(?:\d{1,12}\.\d|(nan|inf)\b)")


class UnknownSteps:
    def __init__(self, attempts: LoggedAttempts) -> None:
        self._attempts = attempts
        self._steps: set[tuple[str, ...]] = set()  # since the last line that a reader knew
        self._first_line = ""
        self._first_nan: str | None = None

    def note_a_known_line(self) -> None:
        self._steps.clear()
        self._first_nan = None

    def read(self, line: str) -> None:
        loss = _LOSS.search(line) if "oss" in line else None
        step = tuple(_STEP.findall(line)) if loss else ()
        if not loss or not step:
            return
        if not self._steps:
            self._first_line = shortened(line)
        if len(self._steps) < MIN_LINES:
            self._steps.add(step)
        self._first_nan = (self._first_nan or shortened(line)) if loss[1] else None
        if len(self._steps) == MIN_LINES:
            self._attempts.unread_line = self._attempts.unread_line or self._first_line
            self._attempts.unread_nan = self._first_nan
