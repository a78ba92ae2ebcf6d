"""Any program that prints a JSON object for each step."""

import json

from raytrain.diagnose.attempts import LoggedAttempts
from raytrain.diagnose.readers import huggingface
from raytrain.diagnose.readers.numbers import Names, record_of
from raytrain.diagnose.readers.ranks import Repeats, without_rank

FORMAT = "JSON lines"
_NAMES: Names = {**huggingface.NAMES, "train_loss": "loss"}


class JsonLines:
    def __init__(self, attempts: LoggedAttempts) -> None:
        self._attempts = attempts
        self._repeats = Repeats(attempts)

    def read(self, line: str) -> bool:
        if '{"' not in line and '{ "' not in line:
            return False
        try:
            values = json.loads(without_rank(line))
        except (ValueError, RecursionError):
            return False
        if not isinstance(values, dict):
            return False
        stage_name = values.pop("stage", None)
        record = record_of(((name, n) for name, n in values.items() if not isinstance(n, bool)), _NAMES)
        if "train_runtime" in record or not record.keys() & {"step", "loss", "val_loss"}:
            return False
        if "step" not in record and "epoch" in record and values.keys() & {"learning_rate", "eval_loss"}:
            return False  # It is a dict of Trainer's, which takes its step from the bar.

        attempts = self._attempts
        total = int(record.pop("total_steps", None) or 0) or None
        step = record.get("step")
        form = f"{FORMAT} {stage_name}"
        if "loss" not in record:
            attempts.validate(FORMAT, record)
            if step is not None and step >= (attempts.current.step or 0):
                attempts.progress(int(step), total)
        elif step is None:
            attempts.train(FORMAT, record, form)
        elif not self._repeats.has(line, record, total, form):
            attempts.step(FORMAT, record, total, form)
        return True
