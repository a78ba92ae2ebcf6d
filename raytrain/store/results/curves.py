"""A run's metric records: whole, or thinned to what a chart and the diagnosis need."""

import heapq
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from raytrain.metrics import MAX_OUTLIERS, STANDS_OUT, Record
from raytrain.store.columns import from_json, to_json
from raytrain.utils.sqlite import Database

USUAL_ROWS = 16  # A part's first records tell its usual value, since a mean of all would double the time.
_IN_PART = "FROM metrics INDEXED BY metrics_in_brief WHERE run_id = ? AND step >= ? AND step < ?"


class Curve(NamedTuple):
    records: list[Record]
    train_records: int
    eval_records: int


class Curves:
    def __init__(self, db: Database) -> None:
        self._db = db

    def add(self, run_id: str, records: Sequence[Record]) -> None:
        """The best loss is added here, where a resumed run finds that of its earlier attempts."""
        last = self.last(run_id) if records else {}
        best, rows = last.get("best_loss"), []
        for record in records:
            if record["step"] == last.get("step"):  # a stop scores a step that may have been logged
                record = last | record
            loss, norm = from_json(to_json([record.get("loss"), record.get("grad_norm")]))
            best = loss if best is None or (loss is not None and loss < best) else best
            text = to_json(record if best is None else record | {"best_loss": best})
            rows.append((run_id, record["step"], loss, norm, "val_loss" in record, text))
        self._db.write_many("INSERT OR REPLACE INTO metrics VALUES (?, ?, ?, ?, ?, ?)", rows)

    def fit_in(self, run_id: str, record: Record) -> bool:
        """For a command's, which come in any order. True if its training began again from an earlier step."""
        step, last = int(record["step"] or 0), self.last(run_id)
        if is_again := "loss" in record and step < (last.get("step") or 0):
            self.drop_after(run_id, step - 1)
        known = self._db.value("SELECT record FROM metrics WHERE run_id = ? AND step = ?", run_id, step)
        self.add(run_id, [(from_json(known) if known else {}) | record | {"step": step}])
        return is_again

    def drop_after(self, run_id: str, step: int) -> None:
        self._db.write("DELETE FROM metrics WHERE run_id = ? AND step > ?", run_id, step)
        self._db.write("DELETE FROM scores WHERE run_id = ? AND number > ?", run_id, step)

    def annotate(self, run_id: str, record: Record) -> None:
        """Adds scores to a step, which may lie anywhere in the curve and may not have been logged."""
        sql = "SELECT record FROM metrics WHERE run_id = ? AND step <= ? ORDER BY step DESC LIMIT 1"
        before = from_json(self._db.value(sql, run_id, step := record["step"]) or "{}")
        kept = before if before.get("step") == step else {k: v for k, v in before.items() if k == "best_loss"}
        self._db.write(
            "INSERT INTO metrics VALUES (?, ?, NULL, NULL, 0, ?) "
            "ON CONFLICT DO UPDATE SET record = excluded.record",
            run_id,
            step,
            to_json(kept | record),
        )

    def copy(self, source: str, target: str, last_step: int) -> None:
        columns = "step, loss, grad_norm, validated, record"
        sql = (
            f"INSERT OR REPLACE INTO metrics SELECT ?, {columns} FROM metrics WHERE run_id = ? AND step <= ?"
        )
        self._db.write(sql, target, source, last_step)
        self._db.write(
            "INSERT OR REPLACE INTO scores "
            "SELECT ?1, number, task, weights, json_set(score, '$.model', ?1), items "
            "FROM scores WHERE run_id = ?2 AND number <= ?3",
            target,
            source,
            last_step,
        )

    def forget(self, run_id: str, prefix: str) -> None:
        """Takes the metrics that start with `val_` or `test_` out of every record."""
        sql = "SELECT step, record FROM metrics WHERE run_id = ? AND instr(record, ?)"
        for step, text in self._db.rows(sql, run_id, f'"{prefix}'):
            record = {name: value for name, value in from_json(text).items() if not name.startswith(prefix)}
            sql = "UPDATE metrics SET record = ?, validated = ? WHERE run_id = ? AND step = ?"
            self._db.write(sql, to_json(record), "val_loss" in record, run_id, step)

    def as_json(self, run_id: str, after: int = 0) -> str:
        sql = "SELECT record FROM metrics WHERE run_id = ? AND step > ? ORDER BY step"
        first = after or -1  # a command may log a step 0
        return f"[{','.join(row[0] for row in self._db.rows(sql, run_id, first))}]"

    def last(self, run_id: str, *, validated: bool = False) -> Record:
        rows = "INDEXED BY validations WHERE validated AND" if validated else "WHERE"
        text = self._db.value(
            f"SELECT record FROM metrics {rows} run_id = ? ORDER BY step DESC LIMIT 1", run_id
        )
        record: Record = from_json(text) if text else {}
        return record

    def thinned(self, run_id: str, points: int) -> Curve:
        """About that many even records, as many validations, and the last step, spikes and the first NaN."""
        with self._db.snapshot():
            sql = (
                "SELECT step FROM metrics INDEXED BY validations WHERE run_id = ? AND validated ORDER BY step"
            )
            validated = [row[0] for row in self._db.rows(sql, run_id)]
            steps, count = self._telling_steps(run_id, points)
            steps.update(validated[:: 1 + len(validated) // points], validated[-1:])
            sql = "SELECT DISTINCT number FROM scores WHERE run_id = ? ORDER BY number"
            scored = [row[0] for row in self._db.rows(sql, run_id)]
            steps.update(scored[:: 1 + len(scored) // points], scored[-1:])
            rows = self._db.rows(
                "SELECT record FROM metrics WHERE run_id = ? AND step IN (SELECT value FROM json_each(?)) "
                "ORDER BY step",
                run_id,
                to_json(sorted(steps)),
            )
        return Curve([from_json(row[0]) for row in rows], count, len(validated))

    def _telling_steps(self, run_id: str, points: int) -> tuple[set[int], int]:
        few = self._db.rows(f"SELECT step {_IN_PART} LIMIT ?", run_id, 0, 2**63 - 1, points + 1)
        if len(few) <= points:
            return {row[0] for row in few}, len(few)
        last = self._db.value("SELECT max(step) FROM metrics WHERE run_id = ?", run_id)
        width = 2 ** (last // points).bit_length()  # a power of two, so that a growing curve keeps its points
        steps = {last, *self._first_nans(run_id)}
        count = 0
        outliers = []
        for start in range(0, last + 1, width):
            part = (run_id, start, start + width)
            first_rows = self._db.rows(f"SELECT step, loss, grad_norm {_IN_PART} LIMIT {USUAL_ROWS}", *part)
            if not first_rows:
                continue
            steps.add(first_rows[0]["step"])
            (whole,) = self._db.rows(
                f"SELECT count(*), max(loss) AS loss, max(grad_norm) AS grad_norm {_IN_PART}", *part
            )
            count += whole[0]
            for name, factor in STANDS_OUT.items():
                # The highest is left out, since in a small part it would lift the mean itself.
                others = [row[name] for row in first_rows if row[name] not in (None, whole[name])]
                if others and whole[name] > factor * fmean(others) > 0:
                    outliers.append((whole[name] / fmean(others) / factor, name, part))
        for _, name, part in heapq.nlargest(MAX_OUTLIERS, outliers):
            steps.add(self._db.value(f"SELECT step, max({name}) {_IN_PART}", *part))
        return steps, count

    def _first_nans(self, run_id: str) -> set[int]:
        sql = (
            "SELECT min(step) FROM metrics INDEXED BY metrics_not_finite "
            "WHERE run_id = ? AND (loss IS NULL OR grad_norm IS NULL)"
        )
        return {self._db.value(f"{sql} AND {name} IS NULL", run_id) for name in STANDS_OUT} - {None}
