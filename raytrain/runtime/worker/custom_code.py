"""How a run's own code gets to its worker, and how its output and its errors come back."""

import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, TextIO

from raytrain.artifacts.code import CODE_FILE
from raytrain.home import Home
from raytrain.runtime.ray_compat import upload_working_dir
from raytrain.store.results.history import MAX_LINE_CHARS
from raytrain.utils.scratch import scratch_folder

MAX_PRINTED_LINES = 20_000  # of an attempt


def runtime_env_of(home: Home, code: str) -> dict[str, Any]:
    with scratch_folder() as scratch:
        folder = scratch / "code"
        shutil.unpack_archive(home.code / code / CODE_FILE, folder)
        return upload_working_dir(folder, scratch)


class _Tee:
    """It stays in place from one attempt to the next, because logging handlers keep their stream."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._unfinished = ""
        self.log: Callable[[str], None] | None = None

    def write(self, text: str) -> int:
        if not self.log:
            return self._stream.write(text)
        *lines, rest = (self._unfinished + text).split("\n")
        # A progress bar redraws its line after each carriage return, and only its last state is kept.
        self._unfinished = rest[rest.rfind("\r", 0, -1) + 1 :][:MAX_LINE_CHARS]
        for line in lines:
            self.log(line.rstrip("\r").rpartition("\r")[2][:MAX_LINE_CHARS])
        return len(text)

    def release(self) -> None:
        if self._unfinished:
            self.write("\n")
        self.log = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def printing_to(log: Callable[[str], None]) -> Iterator[None]:
    numbers = count(1)

    def limited(line: str) -> None:
        number = next(numbers)
        if number <= MAX_PRINTED_LINES:
            log(line)
        elif number == MAX_PRINTED_LINES + 1:
            log(f"warning: its code has printed {MAX_PRINTED_LINES:,} lines, and the log keeps no more")

    tees = [stream if isinstance(stream, _Tee) else _Tee(stream) for stream in (sys.stdout, sys.stderr)]
    sys.stdout, sys.stderr = tees
    for tee in tees:
        tee.log = limited
    try:
        yield
    finally:
        for tee in tees:
            tee.release()
