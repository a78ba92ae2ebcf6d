"""Lightning's metrics.csv, whose rows each fill only the columns that were logged together."""

import csv
import re

from raytrain.diagnose.attempts import LoggedAttempts
from raytrain.diagnose.readers.numbers import record_of
from raytrain.metrics import Record

FORMAT = "Lightning CSV"
# For each of our names, the columns that stand for it. The first that a file has is taken.
_COLUMNS = {
    "loss": (
        r"(train(ing)?[_/ .-]?)?loss_step|loss[_/]train_step",
        r"train(ing)?[_/ .-]?loss|loss[_/]train",
        r"loss",
        r"(train(ing)?[_/ .-]?)?loss_epoch",
    ),
    "val_loss": (
        r"(val|valid|validation|eval|dev)[_/ .-]?loss(_epoch)?|loss[_/]val\w*(?<!_step)",
        r"(val|valid|validation)[_/]loss(_epoch)?/dataloader_idx_0",
    ),
    "test_loss": (r"test[_/ .-]?loss(_epoch)?|loss[_/]test(_epoch)?",),
    "lr": (r"(train[_/])?(lr|learning_rate)(_step)?", r"lr-\w+(/pg1)?"),
    "grad_norm": (r"(train[_/])?grad_norm(_step)?", r"grad_2\.0_norm_total(_step)?"),
}


class Lightning:
    def __init__(self, attempts: LoggedAttempts) -> None:
        self._attempts = attempts
        self._header: list[str] = []
        self._names: dict[str, str] = {}
        self._last_cell = ""
        self._ahead: Record = {}  # A monitor logs the learning rate in a row of its own, before the loss.

    def read(self, line: str) -> bool:
        if "," not in line or not (self._header or "step" in line):
            return False
        try:
            cells = [cell.strip() for cell in next(csv.reader([line.strip()]))]
        except csv.Error:
            return False
        if "step" in cells:
            return self._read_header(cells)
        if len(cells) != len(self._header):
            return False
        is_half_written = not line.endswith("\n") and 0 < len(cells[-1]) < len(self._last_cell)
        record = record_of(zip(self._header, cells, strict=True), self._names)
        if is_half_written or record.get("step") is None:
            return False
        self._last_cell = cells[-1] or self._last_cell
        self._read_row(record)
        return True

    def _read_header(self, cells: list[str]) -> bool:
        names = {}
        for ours, patterns in _COLUMNS.items():
            found = [cell for pattern in patterns for cell in cells if re.fullmatch(pattern, cell, re.I)]
            if found:
                names[found[0]] = ours
        if not {"loss", "val_loss", "test_loss"} & set(names.values()):
            return False
        # A column that has one of our names, and was not the one taken for it, must not overwrite it.
        self._names = {ours: f"other_{ours}" for ours in names.values()} | names
        self._header = cells
        self._attempts.format = FORMAT
        return True

    def _read_row(self, record: Record) -> None:
        attempts = self._attempts
        if "loss" in record:
            ahead = self._ahead if self._ahead.get("step") == record["step"] else {}
            training = {name: n for name, n in record.items() if name not in ("val_loss", "test_loss")}
            attempts.step(FORMAT, ahead | training, None)
        if record.keys() & {"val_loss", "test_loss"}:
            attempts.validate(FORMAT, {name: n for name, n in record.items() if name != "loss"})
        elif "loss" not in record and record["step"] == attempts.last_record.get("step"):
            attempts.amend(record)
        elif "loss" not in record:
            self._ahead = record
