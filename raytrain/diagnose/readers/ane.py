"""The trainer for Apple's Neural Engine. It may print a step twice, as text and as JSON."""

import json
import re

from raytrain.diagnose.attempts import LoggedAttempts
from raytrain.diagnose.readers.numbers import Names, record_of
from raytrain.metrics import Record

FORMAT = "ANE trainer"
_NAMES: Names = {
    "ms_per_step": "step_ms",
    "compiles": "compilations",
    "compile_ms": ("compile_seconds", 1e-3),
    "ane_tflops": "tflops",
    "ane_util_pct": ("mfu", 0.01),
}
_STEP = re.compile(r"\s*step (\d{1,12}) +loss=(-?\d+\.\d{4}|-?nan|-?inf)(?:.* lr=(\S+) +(\S+)ms/step)?")
_JSON = re.compile(r'\{"type": ?"(step|batch|perf)".*\}')
_NOT_FINITE = re.compile(r":(-?(?:nan|inf))\b")  # as C prints them
_GRAD_NORM = re.compile(r"\s*grad_norm=(\S+)\s")


class Ane:
    def __init__(self, attempts: LoggedAttempts) -> None:
        self._attempts = attempts

    def read(self, line: str) -> bool:
        if "loss=" in line and (step := _STEP.match(line)):
            names = ("step", "loss", "lr", "step_ms")
            self._step(record_of(zip(names, step.groups(), strict=True), {}))
        elif '{"type"' in line and (found := _JSON.search(line)):
            try:
                record = record_of(json.loads(_NOT_FINITE.sub(r':"\1"', found[0])).items(), _NAMES)
            except (ValueError, RecursionError):
                return False
            (self._step if found[1] == "step" else self._attempts.note)(record)
        elif self._attempts.format != FORMAT and "=== ANE" not in line:
            return False
        elif norm := _GRAD_NORM.match(line):
            self._attempts.amend(record_of([("grad_norm", norm[1])], {}))
        elif "=== ANE" in line:
            self._attempts.note_start_line()
            self._attempts.format = FORMAT
        elif "=== Efficiency Report" in line:
            self._attempts.finish(FORMAT, {})
        else:
            return False
        return True

    def _step(self, record: Record) -> None:
        if "loss" not in record or (step := record.get("step")) is None:
            return
        self._attempts.progress(int(step), None)
        if step == self._attempts.last_record.get("step"):
            self._attempts.amend(record)
        else:
            self._attempts.train(FORMAT, record)
