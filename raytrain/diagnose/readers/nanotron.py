"""nanotron."""

import re

from raytrain.diagnose.attempts import LoggedAttempts
from raytrain.diagnose.readers.numbers import Names, fields_of, record_of

FORMAT = "nanotron"
_NAMES: Names = {
    "lm_loss": "loss",
    "consumed_tokens": "tokens",
    "elapsed_time_per_iteration_ms": "step_ms",
    "time_per_iteration_ms": "step_ms",
    "tokens_per_sec": "tokens_per_second",
    "model_tflops_per_gpu": "tflops_per_gpu",
}
_STEP = re.compile(r"iteration: (\d{1,12}) / (\d{1,12}) \|(.*\blm_loss: \S+ \|.*)")
_TOTAL = re.compile(r"\[Start training\].*train_steps: (\d{1,12}) ")


class Nanotron:
    def __init__(self, attempts: LoggedAttempts) -> None:
        self._attempts = attempts

    def read(self, line: str) -> bool:
        if "lm_loss" in line and (step := _STEP.search(line)):
            record = {"step": int(step[1])} | record_of(fields_of(step[3]), _NAMES)
            is_repeat = record["step"] == self._attempts.last_record.get("step")  # by another rank
            # Nothing marks the end of its lines, but each has these fields.
            is_whole = line.endswith("\n") or {"lr", "grad_norm", "tflops_per_gpu"} <= record.keys()
            if "loss" in record and is_whole and not is_repeat:
                self._attempts.step(FORMAT, record, int(step[2]))
        elif "[Start training]" in line and (total := _TOTAL.search(line)):
            self._attempts.announce(FORMAT, int(total[1]))
        else:
            return False
        return True
