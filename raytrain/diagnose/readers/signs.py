"""Lines that any trainer may print: starts, tracebacks, kills and notices."""

import re

from raytrain.diagnose.attempts import LoggedAttempts
from raytrain.diagnose.trail import Failure

MAX_CAUSE_CHARS = 160
MAX_TRACEBACK_LINES = 1000
MAX_LATE_STEPS = 2  # that a dying process may still print after its traceback
_STARTS = (
    "Running training",
    "Loading checkpoint shards",
    "Loading weights",
    "nohup: ",
    "NeoXArgs.from_ymls",
    "> initializing torch distributed",
    "trainable params:",
    "Special tokens have been added",
)
# Of a rank or a launcher. Never given back, since its parts can be divided in exponentially many ways.
_PREFIX = r"(?>\[[^\]]*\]:? ?|\(\w+ pid=\d[^)]*\) |[\w.-]+: (?=\[rank)| *\d+: )*"
_EXCEPTION = re.compile(_PREFIX + r"((?:\w+\.)*[A-Z]\w*(?:Error|Exception|Interrupt|Exit|Timeout|Found)\b.*)")
OUT_OF_MEMORY = re.compile(
    r"OutOfMemoryError|(?:CUDA|HIP|MPS backend|error:) out of memory|\bMemoryError|can't allocate memory"
    r"|std::bad_alloc|CUBLAS_STATUS_ALLOC_FAILED|RESOURCE_EXHAUSTED|oom[-_]kill|Out of memory: Kill"
)
_SIGNAL = r"\bSIG(?:INT|TERM|HUP|KILL|QUIT|SEGV|ABRT|BUS|ILL|FPE|XCPU|PIPE)\b"
_KILLED = re.compile(
    r"(?:^|\d |\]|: )(?:Killed|Terminated|Segmentation fault|Aborted|Bus error)(?=: \d| *$| \(core|  )"
    r"|CANCELLED AT |Signal \d+ \(SIG|exitcode *: -\d+|exits with return code = -\d+|died with <Signals"
    r"|(?i:received|caught|got|terminated (?:by|with|due to)|killed (?:by|with)|exited (?:on|with|due to))"
    rf" .{{0,80}}(?:{_SIGNAL}|[Ss]ignal:? ?\(?\d|death signal)"
    rf"|{_SIGNAL} (?:signal )?received|closing signal SIG|Killing subprocess \d"
    r"|KeyboardInterrupt|Fatal Python error|(?:Illegal instruction|Floating point exception) \(core"
    r"|^(?:Hangup|Quit)(?: \(core| *$)"
    r"|(?:exit(?:ed with)? (?:code|status):? |non-zero exit status )(?:-\d|1(?:29|3\d|43)\b)"
)
_HINTS = (
    "emory",
    "alloc",
    "ALLOC",
    "EXHAUSTED",
    "oom",
    "Killed",
    "Terminated",
    "fault",
    "Aborted",
    "Bus ",
    "CANCELLED",
    "ignal",
    "exit",
    "Keyboard",
    "SIG",
    "Killing",
    "Fatal",
    "(core",
    "Hangup",
    "Quit",
)
_RESUMING = re.compile(r"(?i)\bresum(?:ing|ed)\b|Continuing training from")
_PACKING = re.compile(r"(?i)\bpacking\b")
_PACKING_IS_FINE = re.compile(r"""(?i)packing['"]?\s*[=:]\s*false|implementation['"]?\s*[=:]\s*['"]?flash""")
_FLASH = re.compile(r"(?i)flash[ _-]?(attention|attn)")
_THROTTLE = re.compile(r"cpu_throttle\b.*?\bpercent=(\d{1,3})\s")


class Signs:
    def __init__(self, attempts: LoggedAttempts) -> None:
        self._attempts = attempts
        self._lines_left = 0  # in which an open traceback may still name its exception
        self._is_chained = self._is_harmless = False
        self._steps_since = MAX_LATE_STEPS + 1  # the last traceback, unless that named its exception

    def read(self, line: str) -> bool:
        """True if the attempt may be another from here on."""
        if any(start in line for start in _STARTS):
            self._attempts.note_start_line()
            return True
        self._read_notices(line)
        failure = self._failure_in(line)
        if failure and not self._is_harmless:
            self._attempts.fail(failure, self._is_chained)
        if failure:
            self._lines_left = 0
            self._is_chained = False
            self._is_harmless = False
            self._steps_since = MAX_LATE_STEPS + 1
        return failure is not None

    def note_a_step(self) -> None:
        """The training went on, so a traceback that named no exception did not end it."""
        self._steps_since += 1

    def _read_notices(self, line: str) -> None:
        lower = line.lower()
        if ("resum" in lower or "continuing" in lower) and _RESUMING.search(line):
            self._attempts.note_resuming()
        if "acking" in lower and _PACKING.search(line) and _FLASH.search(line):
            self._attempts.packs_without_flash |= not _PACKING_IS_FINE.search(line)
        if "cpu_throttle" in line and (throttle := _THROTTLE.search(line)):
            self._attempts.throttle_percent = int(throttle[1])

    def _failure_in(self, line: str) -> Failure | None:
        if "Traceback (most recent" in line:
            self._lines_left = MAX_TRACEBACK_LINES
            self._steps_since = 0
            return None
        self._is_chained |= "above exception" in line
        self._is_harmless |= "Exception ignored" in line or "--- Logging error" in line
        if self._lines_left and (exception := _EXCEPTION.match(line.strip())):
            text = exception[1]
            if OUT_OF_MEMORY.search(text):
                return Failure("out_of_memory", shortened(text))
            return Failure("killed" if _KILLED.search(text) else "traceback", shortened(text))
        if self._lines_left:
            self._lines_left -= 1
            is_cut_off = line[:1].strip() and _KILLED.search(line)  # its own lines are indented
            return Failure("killed", shortened(line)) if is_cut_off and "  File " not in line else None
        if not any(hint in line for hint in _HINTS) or "arning" in line:
            return None
        found = OUT_OF_MEMORY.search(line)
        if found:
            return Failure("out_of_memory", shortened(line[max(0, line.rfind("]", 0, found.start()) + 1) :]))
        return Failure("killed", shortened(line)) if _KILLED.search(line) else None

    def unfinished_traceback(self) -> bool:
        return self._steps_since <= MAX_LATE_STEPS and not self._is_harmless


def shortened(text: str) -> str:
    text = " ".join(text.split()).lstrip(": ")
    return text if len(text) <= MAX_CAUSE_CHARS else f"{text[: MAX_CAUSE_CHARS - 1]}…"
