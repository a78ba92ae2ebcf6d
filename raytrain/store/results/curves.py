"""A run's metric records: whole, or thinned to what a chart and the diagnosis need."""

import heapq
import json
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from raytrain.metrics import MAX_OUTLIERS, STANDS_OUT, Record
from raytrain.store.columns import from_json, to_json
from raytrain.utils.sqlite import Database

# It reads a curve backwards. A JSON path could not spell every name.
LAST_VALUE = (
    "SELECT logged.value FROM metrics, json_each(metrics.record) AS logged "
    "WHERE metrics.run_id = {run} AND logged.key = ? ORDER BY metrics.step DESC LIMIT 1"
)
_IN_PART = "FROM metrics INDEXED BY metrics_in_brief WHERE run_id = ? AND step >= ? AND step < ?"
_OF_EACH_PART = (
    "FROM metrics INDEXED BY metrics_in_brief WHERE run_id = ?1 AND step >= value AND step < value + ?2"
)
# For each part: its start; its size and highest values; and its first step and usual values. Those are the
# means of its first records, since means of all would double the time, less the highest, which would lift
# them. It is all one row, because each row costs a turn at the GIL.
_PARTS = f"""
    SELECT json_group_array(json_array(
        value,
        json((SELECT json_array(count(*), max(loss), max(grad_norm)) {_OF_EACH_PART})),
        json((
            SELECT json_array(
                min(step),
                (total(loss) - max(loss)) / (count(loss) - 1),
                (total(grad_norm) - max(grad_norm)) / (count(grad_norm) - 1)
            ) FROM (
                SELECT step,  -- The limits keep the sums finite, as JSON needs them.
                    max(-1e300, min(loss, 1e300)) AS loss, max(-1e300, min(grad_norm, 1e300)) AS grad_norm
                {_OF_EACH_PART} LIMIT 16
            )
        ))
    )) FROM json_each(?3)
"""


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
        best = last.get("best_loss")
        rows = []
        for record in records:
            if record["step"] == last.get("step"):  # a stop scores a step that may have been logged
                record = last | record
            loss, norm = from_json(to_json([record.get("loss"), record.get("grad_norm")]))
            best = loss if best is None or (loss is not None and loss < best) else best
            text = to_json(record if best is None else record | {"best_loss": best})
            rows.append((run_id, record["step"], loss, norm, "val_loss" in record, text))
        self._db.write_many("INSERT OR REPLACE INTO metrics VALUES (?, ?, ?, ?, ?, ?)", rows)
        names = {name for record in records for name in record}
        if best is not None:
            names.add("best_loss")
        new_names = [(run_id, name) for name in sorted(names - last.keys())]
        if new_names:
            self._db.write_many("INSERT OR IGNORE INTO metric_names VALUES (?, ?)", new_names)

    def fit_in(self, run_id: str, record: Record) -> bool:
        """For a command's, which come in any order. True if its training began again from an earlier step."""
        step = int(record["step"] or 0)
        last = self.last(run_id)
        is_again = "loss" in record and step < (last.get("step") or 0)
        if is_again:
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
        step = record["step"]
        before = from_json(self._db.value(sql, run_id, step) or "{}")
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
            "INSERT OR IGNORE INTO metric_names SELECT ?, name FROM metric_names WHERE run_id = ?",
            target,
            source,
        )
        self._db.write(
            "INSERT OR REPLACE INTO scores "
            "SELECT ?1, number, task, weights, json_set(score, '$.model', ?1), items, label "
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

    def latest(self, run_id: str) -> Record:
        """The last value of each metric, at whichever step that was logged."""
        values = self.last(run_id)
        for (name,) in self._db.rows("SELECT name FROM metric_names WHERE run_id = ?", run_id):
            if name not in values:
                for (value,) in self._db.rows(LAST_VALUE.format(run="?"), run_id, name):
                    values[name] = value
        return values

    def thinned(self, run_id: str, points: int) -> Curve:
        """About that many even records, as many validations, and the last step, spikes and the first NaN."""
        with self._db.snapshot():
            rows = "FROM metrics INDEXED BY validations WHERE run_id = ? AND validated"
            sql = f"SELECT json_group_array(step) {rows}"
            validated = sorted(from_json(self._db.value(sql, run_id)))
            steps, count = self._telling_steps(run_id, points)
            steps.update(validated[:: 1 + len(validated) // points], validated[-1:])
            sql = "SELECT DISTINCT number FROM scores WHERE run_id = ? ORDER BY number"
            scored = [row[0] for row in self._db.rows(sql, run_id)]
            steps.update(scored[:: 1 + len(scored) // points], scored[-1:])
            records = self._db.value(
                "SELECT group_concat(record) FROM metrics "
                "WHERE run_id = ? AND step IN (SELECT value FROM json_each(?))",
                run_id,
                to_json(sorted(steps)),
            )
        in_order = sorted(from_json(f"[{records or ''}]"), key=itemgetter("step"))
        return Curve(in_order, count, len(validated))

    def between(
        self, run_id: str, first: int, last: int, points: int, stage: int | None = None
    ) -> list[Record]:
        """About that many even records of those steps, and as many validations, or an earlier stage's."""
        rows = (
            "metrics WHERE run_id = ?1"
            if stage is None
            else f"stage_metrics WHERE run_id = ?1 AND stage = {stage:d}"
        )
        is_validated = "validated" if stage is None else "instr(record, '\"val_loss\"') > 0"
        with self._db.snapshot():
            last = min(last, self._db.value(f"SELECT coalesce(max(step), 0) FROM {rows}", run_id))
            width = 2 ** (max(0, last - first) // points).bit_length()
            steps = (
                f"SELECT min(step) FROM {rows} AND step BETWEEN ?2 AND ?3 GROUP BY step / ?4, {is_validated}"
            )
            sql = f"SELECT record FROM {rows} AND step IN ({steps}) ORDER BY step"
            return [from_json(row[0]) for row in self._db.rows(sql, run_id, first, last, width)]

    def _telling_steps(self, run_id: str, points: int) -> tuple[set[int], int]:
        sql = f"SELECT json_group_array(step) FROM (SELECT step {_IN_PART} LIMIT ?)"
        few = from_json(self._db.value(sql, run_id, 0, 2**63 - 1, points + 1))
        if len(few) <= points:
            return set(few), len(few)
        last = self._db.value("SELECT max(step) FROM metrics WHERE run_id = ?", run_id)
        width = 2 ** (last // points).bit_length()  # a power of two, so that a growing curve keeps its points
        starts = list(range(0, last + 1, width))
        # SQLite may round the largest float up, beyond what `from_json` reads.
        parts = json.loads(self._db.value(_PARTS, run_id, width, to_json(starts)))
        steps = {last, *self._first_nans(run_id)}
        count = 0
        outliers = []
        for start, (size, *highests), (first_step, *usuals) in parts:
            if not size:
                continue
            steps.add(first_step)
            count += size
            for name, highest, usual in zip(("loss", "grad_norm"), highests, usuals, strict=True):
                if usual and highest > STANDS_OUT[name] * usual > 0:
                    outliers.append(
                        (highest / usual / STANDS_OUT[name], name, (run_id, start, start + width))
                    )
        for _, name, part in heapq.nlargest(MAX_OUTLIERS, outliers):
            steps.add(self._db.value(f"SELECT step, max({name}) {_IN_PART}", *part))
        return steps, count

    def _first_nans(self, run_id: str) -> set[int]:
        sql = (
            "SELECT min(step) FROM metrics INDEXED BY metrics_not_finite "
            "WHERE run_id = ? AND (loss IS NULL OR grad_norm IS NULL)"
        )
        return {self._db.value(f"{sql} AND {name} IS NULL", run_id) for name in STANDS_OUT} - {None}
