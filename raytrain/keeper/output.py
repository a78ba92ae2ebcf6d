"""A command's output, as log lines and a curve. It is always read at once, however much of it is kept."""

import os
import re
import select
import threading
import time
from collections import deque
from typing import TypeVar

import msgspec

from raytrain.diagnose.live import LiveCurve
from raytrain.diagnose.logs import COLOUR
from raytrain.metrics import Record
from raytrain.types.commands import MAX_RECORDS

MAX_LINE_BYTES = 10_000  # a longer line is several
LINE_COST = 60  # bytes that the store needs besides the text
BURST_BYTES, BYTES_A_SECOND = 8 * 2**20, 200
LAST_LINES, LAST_BYTES = 100, 2**16
BAR_SECONDS = 10.0
BATCH_BYTES = 2**19
T = TypeVar("T")
_ENDS = re.compile(rb"(\r*\n|\r)")
_TELLING = re.compile(rb'loss|"step"|%\||Error|bpb|trl:|tel:')
_CONTROL = dict.fromkeys([*range(9), *range(11, 32), 127], "\N{REPLACEMENT CHARACTER}")


class Output:
    def __init__(self, pipe: int, first_line: str | None = None) -> None:
        self._pipe, self._lock, self._closing = pipe, threading.Lock(), threading.Event()
        self._curve, self._lines, self._records = LiveCurve(), deque[tuple[float, str]](), deque[Record]()
        self._rest, self._bar, self._bar_at = b"", "", time.monotonic()
        self._budget, self._filled_at = float(BURST_BYTES), time.monotonic()
        self._left_out, self._tail = 0, b""
        if first_line:
            self._keep(first_line)
        self._thread = threading.Thread(target=self._drain, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Once the command is gone. What it wrote last is kept in any case."""
        self._closing.set()
        self._thread.join()
        os.close(self._pipe)
        if self._rest:
            self._take_in(b"\n")
        tail = self._tail.splitlines()[len(self._tail) == LAST_BYTES :][-LAST_LINES:]
        self._left_out -= sum(len(line) + 1 for line in tail)
        self._note_gap()
        for line in tail:
            self._keep(_text(line))
        self._keep_bar()

    def _drain(self) -> None:
        """A program outside the command may hold the pipe open, so its end is not waited for."""
        reads_left = 64
        while reads_left:
            is_closing = self._closing.is_set()
            reads_left -= is_closing
            if select.select([self._pipe], [], [], 0 if is_closing else 0.1)[0]:
                if not (chunk := os.read(self._pipe, 2**16)):
                    return
                with self._lock:
                    self._take_in(chunk)
            elif is_closing:
                return

    def _take_in(self, chunk: bytes) -> None:
        now, chunk = time.monotonic(), self._rest + chunk
        self._budget = min(BURST_BYTES, self._budget + BYTES_A_SECOND * (now - self._filled_at))
        self._filled_at = now
        if self._budget <= 0 and not _TELLING.search(chunk):
            whole = chunk.rfind(b"\n") + 1 or (len(chunk) if len(chunk) > MAX_LINE_BYTES else 0)
            self._leave_out(chunk[:whole])
            self._rest = chunk[whole:][-MAX_LINE_BYTES:]
            return
        *parts, rest = _ENDS.split(chunk.removesuffix(b"\r"))
        for line, end in zip(parts[::2], parts[1::2], strict=True):
            self._take_line(line, is_redrawn=end == b"\r")
        if b"%|" in rest and rest.endswith(b"]"):  # a bar is ended only by the next, which may take minutes
            self._take_line(rest, is_redrawn=True)
            rest = b""
        while len(rest) > MAX_LINE_BYTES:
            self._take_line(rest[:MAX_LINE_BYTES], is_redrawn=False)
            rest = rest[MAX_LINE_BYTES:]
        self._rest = rest + b"\r" * chunk.endswith(b"\r")  # its line feed may come next

    def _take_line(self, line: bytes, *, is_redrawn: bool) -> None:
        raw = line.decode(errors="replace")
        self._curve.read(raw)
        if is_redrawn or raw.endswith("\x1b[A"):
            self._bar = _text(line.removesuffix(b"\x1b[A")) if raw.strip("\x1b[A ") else self._bar
            if time.monotonic() > self._bar_at + BAR_SECONDS and self._budget > 0:
                self._keep_bar()
        elif self._budget <= 0:
            self._leave_out(line + b"\n")
        elif not line and self._bar:
            self._keep_bar()
        else:
            self._note_gap()
            self._bar = ""
            self._keep(_text(line))

    def _keep_bar(self) -> None:
        if self._bar:
            self._keep(self._bar)
        self._bar, self._bar_at = "", time.monotonic()

    def _keep(self, text: str) -> None:
        self._budget -= LINE_COST + len(text)
        if self._budget <= 0:  # so that a flood is let through in stretches, not line by line
            self._budget = min(self._budget, -60.0 * BYTES_A_SECOND)
        for start in range(0, len(text) or 1, MAX_LINE_BYTES):
            self._lines.append((time.time(), text[start : start + MAX_LINE_BYTES]))

    def _leave_out(self, lines: bytes) -> None:
        self._bar = "" if lines else self._bar
        self._left_out, self._tail = self._left_out + len(lines), (self._tail + lines)[-LAST_BYTES:]

    def _note_gap(self) -> None:
        if self._left_out > 0:
            self._keep(f"[{self._left_out:,} bytes of output are left out: there was too much]")
        self._left_out, self._tail = 0, b""

    def take(self, *, is_over: bool) -> tuple[list[tuple[float, str]], list[Record]]:
        """As much as one request holds."""
        with self._lock:
            self._records += self._curve.take(MAX_RECORDS - len(self._records), is_over=is_over)
            return _batch(self._lines), _batch(self._records)

    @property
    def has_more(self) -> bool:
        return bool(self._lines or self._records or self._curve.has_more)

    def state(self) -> tuple[tuple[int, int | None, float | None], list[str]]:
        """Its progress, and what its curve lacks."""
        with self._lock:
            return self._curve.progress(), list(self._curve.notes)

    def failure(self) -> str | None:
        return self._curve.failure()


def _text(line: bytes) -> str:
    return COLOUR.sub("", line.decode(errors="replace")).translate(_CONTROL)


def _batch(waiting: deque[T]) -> list[T]:
    taken, size = [], 0
    while waiting and size < BATCH_BYTES:
        taken.append(waiting.popleft())
        size += len(msgspec.json.encode(taken[-1]))
    return taken
