"""Hugging Face's Trainer and TRL: the dicts that they print, their bars, and trainer_state.json."""

import json
import re
from collections.abc import Iterable

from raytrain.diagnose.attempts import LoggedAttempts
from raytrain.diagnose.readers.bars import Bars
from raytrain.diagnose.readers.numbers import Names, record_of
from raytrain.metrics import Record

FORMAT = "Hugging Face Trainer"
NAMES: Names = {
    "learning_rate": "lr",
    "eval_loss": "val_loss",
    "mean_token_accuracy": "accuracy",
    "num_tokens": "tokens",
    "num_input_tokens_seen": "tokens",
    "train_tokens_per_second": "tokens_per_second",
    "train_loss": "mean_loss",  # the closing average, which is no step's loss
    "global_step": "step",
    "current_steps": "step",
}
_DICT = re.compile(r"\{[^{}]*\}")
_PAIR = re.compile(r"""['"]([^'"]{1,100})['"]: *['"]?(?:np\.\w+\(|tensor\()?([^,'"})]*)""")
_SET_LOSS = re.compile(r"eval_\w+_loss")
_TOTAL = re.compile(r"Total optimization steps = ([\d,]{1,15})")
_STATE_TOTALS = re.compile(r'"(global_step|max_steps)": *"?(\d{1,12})(?:\.0+)?"?\s*[,}]')


class HuggingFace:
    def __init__(self, attempts: LoggedAttempts) -> None:
        self._attempts = attempts
        self._bars = Bars()
        self._has_moved = False  # the bar, since the last step's dict

    def forget_bars(self) -> None:
        self._bars.forget()

    def read(self, line: str) -> bool:
        if "%|" in line and self._bars.read(line):
            self._tell_progress()
        if "optimization steps" in line and (total := _TOTAL.search(line)):
            self._bars.expect(int(f"0{total[1]}".replace(",", "")))
        if "loss" not in line or "{" not in line:
            return False
        return any([self._read_dict(text) for text in _DICT.findall(line)])  # noqa: C419 (each is read)

    def _tell_progress(self) -> None:
        bar = self._bars.training
        if bar:
            self._has_moved = True
            self._attempts.progress(bar.done, bar.total, bar.values)

    def _read_dict(self, text: str) -> bool:
        record = record_of(_PAIR.findall(text), NAMES)
        kind = _kind_of(record)
        if kind == "train" and not self._attempts.last_record:
            self._bars.drop_finished()
            self._tell_progress()
        bar = self._bars.training
        if kind == "train" and record.get("step") is not None:
            self._attempts.progress(int(record["step"] or 0), None)
        elif kind == "train" and bar and not self._has_moved:
            self._attempts.distrust_steps()  # buffered dicts come long after the bar has passed their steps
        elif kind == "train" and bar:
            record |= {"step": bar.done} | bar.values
        elif kind == "eval" and bar and self._attempts.last_record:
            record.setdefault("step", bar.done)
        elif kind == "eval" and bar and bar.done == bar.total:
            self._bars.forget()  # an evaluation before the training
        self._has_moved &= kind != "train"
        _tell(self._attempts, kind, record)
        return kind is not None


def _kind_of(record: Record) -> str | None:
    if "train_runtime" in record and "mean_loss" in record:
        return "closing"
    if "val_loss" not in record and (of_sets := list(filter(_SET_LOSS.fullmatch, record))):
        record["val_loss"] = record[of_sets[0]]
    if "val_loss" in record:
        return "eval"
    return "train" if "loss" in record and record.keys() & {"lr", "epoch", "grad_norm", "step"} else None


def _tell(attempts: LoggedAttempts, kind: str | None, record: Record) -> None:
    if kind == "train":
        attempts.train(FORMAT, record)
    elif kind == "eval":
        attempts.validate(FORMAT, record)
    elif kind == "closing":
        attempts.finish(FORMAT, record)


def is_trainer_state(start: str) -> bool:
    return start.lstrip().startswith("{") and bool(re.search(r'"log_history": *\[', start))


def read_trainer_state(chunks: Iterable[str], attempts: LoggedAttempts) -> None:
    """Its history is a list of flat objects, so it can be read in pieces, and while it is half written."""
    attempts.format = FORMAT
    rest = ""
    totals = dict[str, int]()
    for chunk in chunks:
        text = rest + chunk
        end = 0
        totals |= {name: int(value) for name, value in _STATE_TOTALS.findall(text)}
        for found in _DICT.finditer(text):
            try:
                record = record_of(json.loads(found[0]).items(), NAMES)
                end = found.end()
            except (ValueError, RecursionError):
                continue
            _tell(attempts, _kind_of(record), record)
        rest = text[end:][-(2**16) :]
    if "global_step" in totals:
        attempts.progress(totals["global_step"], totals.get("max_steps"))
