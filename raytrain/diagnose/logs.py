"""Reads another trainer's log, whole or as it grows."""

import io
import re
from collections import deque
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TextIO

from raytrain.diagnose.attempts import LoggedAttempts
from raytrain.diagnose.readers.ane import Ane
from raytrain.diagnose.readers.huggingface import HuggingFace, is_trainer_state, read_trainer_state
from raytrain.diagnose.readers.json_lines import JsonLines
from raytrain.diagnose.readers.lightning import Lightning
from raytrain.diagnose.readers.nanotron import Nanotron
from raytrain.diagnose.readers.neox import NeoX
from raytrain.diagnose.readers.signs import Signs
from raytrain.diagnose.readers.step_lines import StepLines
from raytrain.diagnose.readers.unknown import UnknownSteps
from raytrain.diagnose.trail import Failure, Trail
from raytrain.errors import BadInput

MAX_LINE_CHARS = 2**14  # a longer one is read as several
KEPT_LINES = 1000
COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")


class LogReader:
    def __init__(self, attempts: LoggedAttempts | None = None) -> None:
        self.attempts = attempts = attempts or LoggedAttempts()
        self._signs = Signs(attempts)
        self._hugging_face = HuggingFace(attempts)
        self._unknown = UnknownSteps(attempts)
        self._readers = [
            Ane(attempts).read,
            JsonLines(attempts).read,
            self._hugging_face.read,
            NeoX(attempts).read,
            Nanotron(attempts).read,
            StepLines(attempts).read,
            Lightning(attempts).read,
        ]

    def read(self, line: str) -> None:
        line = COLOUR.sub("", line) if "\x1b" in line else line
        line = line.removeprefix("\ufeff")
        before = self.attempts.last_record
        if any(read(line) for read in self._readers):
            self._unknown.note_a_known_line()
        elif self._signs.read(line):
            self._hugging_face.forget_bars()
        elif "%|" not in line:  # A bar may show a loss that is logged too.
            self._unknown.read(line)
        if self.attempts.last_record != before:
            self._signs.note_a_step()

    def trail(self) -> Trail:
        trail = self.attempts.trail()
        if self._signs.unfinished_traceback() and not trail.failure:
            trail.failure = Failure("traceback", "it names no known exception")
        return trail


def _open(path: Path) -> TextIO:
    try:
        return path.open(encoding="utf-8-sig", errors="replace")  # a bar's \r ends a line too
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None


def read_log(path: Path) -> Trail:
    reader = LogReader()
    with _open(path) as file:
        start = file.read(MAX_LINE_CHARS) + file.readline(MAX_LINE_CHARS)
        if not start:
            raise BadInput(f"{path} is empty")
        if is_trainer_state(start):
            read_trainer_state(chain([start], iter(partial(file.read, 2**20), "")), reader.attempts)
        else:
            for line in chain(io.StringIO(start), iter(partial(file.readline, MAX_LINE_CHARS), "")):
                reader.read(line)
    trail = reader.trail()
    if not (
        trail.format or trail.failure or trail.step or trail.throttle_percent or trail.packs_without_flash
    ):
        raise BadInput(
            f"{path} is in no known format. raytrain reads logs of Hugging Face's Trainer and TRL, GPT-NeoX, "
            "nanotron, nanoGPT, modded-nanogpt, nanochat, torchtitan, llm.c and the ANE trainer, JSON lines, "
            "trainer_state.json and Lightning's metrics.csv, all as uncompressed UTF-8"
        )
    return trail


class LogFollower:
    """Reads what was added since the last look. A file that is replaced or cut is read from its start."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._begin()

    def _begin(self) -> None:
        self._file = _open(self._path)
        self._reader = LogReader()
        self._half_line = ""
        self._seen = self._path.stat()
        self._state: Trail | None = None
        self.lines: deque[str] = deque(maxlen=KEPT_LINES)  # those that were not taken yet
        if is_trainer_state(self._file.read(MAX_LINE_CHARS)):
            self._state = read_log(self._path)
        self._file.seek(0)

    def close(self) -> None:
        self._file.close()

    def look(self, max_lines: int = 200_000) -> Trail:
        now = self._path.stat()
        seen = self._seen
        is_rewritten = self._state is not None and now.st_mtime_ns != seen.st_mtime_ns
        if now.st_ino != seen.st_ino or now.st_size < seen.st_size or is_rewritten:
            self.close()
            self._begin()
        self._seen = now
        if self._state:
            return self._state
        for _ in range(max_lines):
            line = self._half_line + self._file.readline(MAX_LINE_CHARS)
            if not line.endswith("\n") and len(line) < MAX_LINE_CHARS:
                self._half_line = line
                break
            self._half_line = ""
            self._reader.read(line)
            if line.strip() and not line.rstrip().endswith(("it/s]", "s/it]", "[A")):
                self.lines.append(COLOUR.sub("", line).rstrip())
        return self._reader.trail()
