"""The curves of a command's earlier stages. That of its current stage is the run's own."""

from raytrain.metrics import BEGINS_STAGE, CURVE_POINTS, Record
from raytrain.store.columns import from_json, to_json
from raytrain.store.results.curves import Curves
from raytrain.types.findings import Stage
from raytrain.utils.sqlite import Database


class Stages:
    def __init__(self, db: Database, curves: Curves) -> None:
        self._db = db
        self._curves = curves

    def current(self, run_id: str) -> int:
        return int(self._db.value("SELECT coalesce(max(number), 0) + 1 FROM stages WHERE run_id = ?", run_id))

    def begins_one(self, run_id: str, record: Record) -> bool:
        """A script that is started anew counts its stages from 1 again, and must not overwrite its last."""
        if BEGINS_STAGE not in record and self.current(run_id) == 1:
            return False
        last_step = self._curves.last(run_id).get("step")
        if last_step is None:
            return False
        if BEGINS_STAGE in record:
            return True
        step = record["step"] or 0
        if step >= last_step:
            return False
        sql = "SELECT step FROM metrics WHERE run_id = ? AND loss IS NOT NULL ORDER BY step LIMIT 1"
        return bool(step <= (self._db.value(sql, run_id) or 0))

    def close(self, run_id: str) -> None:
        """Call it in a transaction. The run's curve becomes that of an earlier stage, and is then empty."""
        number = self.current(run_id)
        stage = Stage(number, *self._curves.thinned(run_id, CURVE_POINTS))
        self._db.write("INSERT INTO stages VALUES (?, ?, ?)", run_id, number, to_json(stage))
        self._db.write(
            "INSERT INTO stage_metrics SELECT run_id, ?, step, record FROM metrics WHERE run_id = ?",
            number,
            run_id,
        )
        self._db.write("DELETE FROM metrics WHERE run_id = ?", run_id)
        self._db.write("DELETE FROM metric_names WHERE run_id = ?", run_id)

    def earlier(self, run_id: str, limit: int) -> list[Stage]:
        """The first stage, and the newest of the others."""
        sql = "SELECT summary FROM stages WHERE run_id = ? AND (number = 1 OR number > ?) ORDER BY number"
        rows = self._db.rows(sql, run_id, self.current(run_id) - limit)
        return [from_json(row[0], type=Stage) for row in rows]

    def as_json(self, run_id: str, after: int = 0) -> str:
        """The records of all stages, numbered if there are several. `after` is a step of the current one."""
        with self._db.snapshot():
            current = self.current(run_id)
            records = self._curves.as_json(run_id, after)
            if current == 1:
                return records
            sql = "SELECT stage, record FROM stage_metrics WHERE run_id = ? ORDER BY stage, step"
            rows = [] if after else self._db.rows(sql, run_id)
        earlier = [from_json(text) | {"stage": stage} for stage, text in rows]
        return to_json(earlier + [record | {"stage": current} for record in from_json(records)])
