"""GPT-NeoX."""

import re

from raytrain.diagnose.attempts import LoggedAttempts
from raytrain.diagnose.readers.numbers import Names, fields_of, record_of
from raytrain.metrics import Record

FORMAT = "GPT-NeoX"
_NAMES: Names = {
    "lm_loss": "loss",
    "lm loss": "loss",
    "learning rate": "lr",
    "grad norm": "grad_norm",
    "elapsed time per iteration (ms)": "step_ms",
    "approx flops per GPU": ("tflops_per_gpu", 1e-12),
    "consumed tokens": "tokens",
    "number of skipped iterations": "skipped_steps",
    "number of nan iterations": "nan_steps",
}
_STEP = re.compile(r"iteration +(\d{1,12})/ *(\d{1,12}) \|.*number of nan iterations: *\d+ *\|")
_EVALUATION = re.compile(
    r"(validation|test) (?:results|loss) at (?:iteration (\d{1,12}))?[^|]*\| lm.loss value: (\S+) \|"
)
_TOTAL = re.compile(r"\btrain_iters \.+ (\d{1,12})")
_DATA_TIME = re.compile(r"time \(ms\) .*\bbatch[_ ](?:input|generator): (\d+\.\d+)")


class NeoX:
    def __init__(self, attempts: LoggedAttempts) -> None:
        self._attempts = attempts
        self._timers: Record = {}  # they come before their step's line

    def read(self, line: str) -> bool:
        if "iteration" in line and (step := _STEP.search(line)):
            record = {"step": int(step[1])} | record_of(fields_of(line), _NAMES) | self._timers
            if "loss" not in record and record.get("nan_steps"):
                record["loss"] = None  # a loss that was NaN all through the interval is left out
            self._timers = {}
            if "loss" in record:
                self._attempts.step(FORMAT, record, int(step[2]))
            else:
                self._attempts.progress(int(step[1]), int(step[2]))
        elif "loss value" in line and (result := _EVALUATION.search(line)):
            name = "val_loss" if result[1] == "validation" else "test_loss"
            at = result[2] or self._attempts.last_record.get("step")
            if name in (record := record_of([(name, result[3]), ("step", at)], {})):
                self._attempts.validate(FORMAT, record | {"eval_loss": record[name]})
        elif "batch" in line and (data := _DATA_TIME.search(line)):
            self._timers = {"data_ms": float(data[1])}
        elif "train_iters ." in line and (total := _TOTAL.search(line)):
            self._attempts.announce(FORMAT, int(total[1]))
        else:
            return False
        return True
