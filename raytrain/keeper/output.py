"""Turns a command's output into log lines and metric records.

A thread drains the pipe at once, so that the command never blocks on it. A token bucket limits how much
of the output is kept.
"""

import os
import re
import threading
import time
from collections import deque
from typing import NamedTuple, TypeVar

import msgspec

from raytrain.diagnose.live import LiveCurve
from raytrain.diagnose.logs import COLOUR
from raytrain.metrics import Record
from raytrain.types.commands import MAX_RECORDS
from raytrain.utils.files import wait_until_readable

MAX_LINE_BYTES = 10_000  # A longer line is split into several.
LINE_OVERHEAD_BYTES = 60  # The store needs these for each line, besides its text.
BURST_BYTES = 8 * 2**20  # The size of the token bucket.
REFILL_BYTES_PER_SECOND = 200
TAIL_LINES = 100  # This much of the end of the output is kept even when the bucket is empty.
TAIL_BYTES = 2**16
PROGRESS_BAR_SECONDS = 10.0  # A progress bar is logged at most this often while it is redrawn.
BATCH_BYTES = 2**19
MAX_READS_AFTER_CLOSE = 64

T = TypeVar("T")
LogLine = tuple[float, str]  # the time and the text

_LINE_END = re.compile(rb"(\r*\n|\r)")
_MAY_FEED_CURVE = re.compile(rb'loss|reward|train_time|"step"|%\||Error|bpb|trl:|tel:')
_CONTROL_CHARACTERS = dict.fromkeys([*range(9), *range(11, 32), 127], "\N{REPLACEMENT CHARACTER}")
_CURSOR_UP = "\x1b[A"  # tqdm ends a nested bar with it.


class OutputProgress(NamedTuple):
    step: int
    total_steps: int | None
    step_seconds: float | None
    warnings: list[str]  # about what the curve lacks


class OutputReader:
    def __init__(self, pipe: int, first_line: str | None = None) -> None:
        self._pipe = pipe
        self._lock = threading.Lock()
        self._closing = threading.Event()

        self._curve = LiveCurve()
        self._lines = deque[LogLine]()
        self._records = deque[Record]()
        self._partial_line = b""

        self._progress_bar = ""  # Its latest drawing, if that has not been logged.
        self._progress_bar_logged_at = time.monotonic()

        self._budget_bytes = float(BURST_BYTES)
        self._refilled_at = time.monotonic()
        self._dropped_bytes = 0
        self._dropped_tail = b""

        if first_line:
            self._log(first_line)
        self._thread = threading.Thread(target=self._drain, daemon=True)
        self._thread.start()

    def take_batch(self, *, is_over: bool) -> tuple[list[LogLine], list[Record]]:
        """Removes and returns as many lines and records as one status report holds."""
        with self._lock:
            self._records += self._curve.take(MAX_RECORDS - len(self._records), is_over=is_over)
            return _pop_batch(self._lines), _pop_batch(self._records)

    @property
    def has_more(self) -> bool:
        return bool(self._lines or self._records or self._curve.has_more)

    def progress(self) -> OutputProgress:
        with self._lock:
            step, total_steps, step_seconds = self._curve.progress()
            return OutputProgress(step, total_steps, step_seconds, list(self._curve.notes))

    def failure(self) -> str | None:
        """Returns the error that the command printed, if there is one."""
        return self._curve.failure()

    def close(self) -> None:
        """Call this once the command is gone. Its last lines are kept, whatever is left of the budget."""
        self._closing.set()
        self._thread.join()
        os.close(self._pipe)
        if self._partial_line:
            self._parse_chunk(b"\n")
        self._curve.close()
        self._log_dropped_tail()
        self._log_progress_bar()

    def _drain(self) -> None:
        """After `close` it does not wait for EOF: a process outside the command may hold the pipe open."""
        reads_left = MAX_READS_AFTER_CLOSE
        while reads_left:
            is_closing = self._closing.is_set()
            if is_closing:
                reads_left -= 1
            timeout = 0 if is_closing else 0.1
            readable = wait_until_readable(self._pipe, timeout)
            if readable:
                chunk = os.read(self._pipe, 2**16)
                if not chunk:
                    return
                with self._lock:
                    self._parse_chunk(chunk)
            elif is_closing:
                return

    def _parse_chunk(self, chunk: bytes) -> None:
        self._refill_budget()
        chunk = self._partial_line + chunk
        if self._budget_bytes <= 0 and not _MAY_FEED_CURVE.search(chunk):
            self._drop_chunk(chunk)
            return

        *parts, rest = _LINE_END.split(chunk.removesuffix(b"\r"))
        for line, line_end in zip(parts[::2], parts[1::2], strict=True):
            self._parse_line(line, is_redrawn=line_end == b"\r")
        # A progress bar's line is ended only by its next drawing, which may be minutes away.
        if b"%|" in rest and rest.endswith(b"]"):
            self._parse_line(rest, is_redrawn=True)
            rest = b""
        while len(rest) > MAX_LINE_BYTES:
            self._parse_line(rest[:MAX_LINE_BYTES], is_redrawn=False)
            rest = rest[MAX_LINE_BYTES:]
        if chunk.endswith(b"\r"):  # The next chunk may start with the line feed that belongs to it.
            rest += b"\r"
        self._partial_line = rest

    def _refill_budget(self) -> None:
        now = time.monotonic()
        refill = REFILL_BYTES_PER_SECOND * (now - self._refilled_at)
        self._budget_bytes = min(BURST_BYTES, self._budget_bytes + refill)
        self._refilled_at = now

    def _drop_chunk(self, chunk: bytes) -> None:
        """Drops all whole lines at once, since parsing them one by one would slow a flood down."""
        end = chunk.rfind(b"\n") + 1
        if end == 0 and len(chunk) > MAX_LINE_BYTES:
            end = len(chunk)
        self._drop(chunk[:end])
        self._partial_line = chunk[end:][-MAX_LINE_BYTES:]

    def _parse_line(self, line: bytes, *, is_redrawn: bool) -> None:
        raw = line.decode(errors="replace")
        self._curve.read(raw)
        if is_redrawn or raw.endswith(_CURSOR_UP):
            if raw.strip(_CURSOR_UP + " "):
                self._progress_bar = _printable(line.removesuffix(_CURSOR_UP.encode()))
            is_due = time.monotonic() > self._progress_bar_logged_at + PROGRESS_BAR_SECONDS
            if is_due and self._budget_bytes > 0:
                self._log_progress_bar()
        elif self._budget_bytes <= 0:
            self._drop(line + b"\n")
        elif not line and self._progress_bar:  # A bare line feed leaves the bar's last drawing standing.
            self._log_progress_bar()
        else:
            self._log_gap()
            self._progress_bar = ""
            self._log(_printable(line))

    def _log(self, text: str) -> None:
        self._budget_bytes -= LINE_OVERHEAD_BYTES + len(text)
        if self._budget_bytes <= 0:
            # A minute's debt lets a flood through in stretches, not line by line.
            self._budget_bytes = min(self._budget_bytes, -60.0 * REFILL_BYTES_PER_SECOND)
        for start in range(0, max(1, len(text)), MAX_LINE_BYTES):  # An empty line is logged too.
            self._lines.append((time.time(), text[start : start + MAX_LINE_BYTES]))

    def _log_progress_bar(self) -> None:
        if self._progress_bar:
            self._log(self._progress_bar)
        self._progress_bar = ""
        self._progress_bar_logged_at = time.monotonic()

    def _drop(self, lines: bytes) -> None:
        if lines:
            self._progress_bar = ""
        self._dropped_bytes += len(lines)
        self._dropped_tail = (self._dropped_tail + lines)[-TAIL_BYTES:]

    def _log_gap(self) -> None:
        if self._dropped_bytes > 0:
            self._log(f"[{self._dropped_bytes:,} bytes of output are left out: there was too much]")
        self._dropped_bytes = 0
        self._dropped_tail = b""

    def _log_dropped_tail(self) -> None:
        lines = self._dropped_tail.splitlines()
        if len(self._dropped_tail) == TAIL_BYTES:  # The first line has lost its start.
            lines = lines[1:]
        lines = lines[-TAIL_LINES:]
        self._dropped_bytes -= sum(len(line) + 1 for line in lines)
        self._log_gap()
        for line in lines:
            self._log(_printable(line))


def _printable(line: bytes) -> str:
    """Decodes the line, removes its colours, and replaces its control characters."""
    return COLOUR.sub("", line.decode(errors="replace")).translate(_CONTROL_CHARACTERS)


def _pop_batch(queue: deque[T]) -> list[T]:
    batch = []
    size = 0
    while queue and size < BATCH_BYTES:
        item = queue.popleft()
        batch.append(item)
        size += len(msgspec.json.encode(item))
    return batch
