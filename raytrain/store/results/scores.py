"""Scores. An evaluation has its own, and the run that it scored has a copy."""

from dataclasses import replace
from typing import NamedTuple

from raytrain.store.columns import UNFINISHED_STATES, from_json, to_json
from raytrain.types.scores import Measured, PinnedModel, PinnedTask, Score, Scoring
from raytrain.utils.sqlite import Database


class StoredScore(NamedTuple):
    number: int  # of the model in an evaluation, or else the run's step
    task: str  # its digest
    score: Score


class ScoreStore:
    def __init__(self, db: Database) -> None:
        self._db = db

    def scoring_of(self, run_id: str) -> Scoring | None:
        text = self._db.value("SELECT scoring FROM runs WHERE id = ?", run_id)
        return from_json(text, type=Scoring) if text else None

    def set_scoring(self, run_id: str, scoring: Scoring) -> None:
        self._db.write("UPDATE runs SET scoring = ? WHERE id = ?", to_json(scoring), run_id)

    def tasks_in_use(self) -> set[str]:
        """A run that trains may be retried with them. An evaluation would pin them again."""
        sql = (
            "SELECT json_extract(value, '$.digest') FROM runs, json_each(scoring, '$.tasks') "
            f"WHERE scoring IS NOT NULL AND (kind = 'training' OR state IN {UNFINISHED_STATES})"
        )
        return {row[0] for row in self._db.rows(sql)}

    def has_given(self, owner: str, task: str) -> bool:
        """Whether a run or an evaluation of theirs has pinned the task."""
        sql = (
            "SELECT 1 FROM runs, json_each(scoring, '$.tasks') "
            "WHERE owner = ? AND scoring IS NOT NULL AND json_extract(value, '$.digest') = ? LIMIT 1"
        )
        return bool(self._db.value(sql, owner, task))

    def of(self, run_id: str) -> list[StoredScore]:
        rows = self._db.rows(
            "SELECT number, task, score FROM scores WHERE run_id = ? ORDER BY number, rowid", run_id
        )
        return [StoredScore(number, task, from_json(text, type=Score)) for number, task, text in rows]

    def count(self, run_id: str) -> int:
        return int(self._db.value("SELECT count(*) FROM scores WHERE run_id = ?", run_id))

    def get(self, run_id: str, number: int, task: str, label: str | None = None) -> Measured | None:
        """Without a label, under any."""
        condition = "run_id = ? AND number = ? AND task = ? AND label = coalesce(?, label)"
        return self._first(condition, run_id, number, task, label)

    def known(self, model: PinnedModel, task: PinnedTask) -> Measured | None:
        """By the weights, or by the step, since a run that scores itself has no checksum of them."""
        of_the_run = None if model.step is None else self.get(model.name, model.step, task.digest)
        return of_the_run or self._first("weights = ? AND task = ?", model.digest, task.digest)

    def _first(self, condition: str, *values: object) -> Measured | None:
        for text, items in self._db.rows(
            f"SELECT score, items FROM scores WHERE {condition} LIMIT 1", *values
        ):
            return Measured(from_json(text, type=Score), items)
        return None

    def add(self, run_id: str, number: int, task: str, weights: str | None, measured: Measured) -> None:
        values = run_id, number, task, weights, to_json(measured.score), measured.items, measured.score.label
        self._db.write("INSERT OR REPLACE INTO scores VALUES (?, ?, ?, ?, ?, ?, ?)", *values)

    def add_to_run(self, run_id: str, step: int, task: str, weights: str | None, measured: Measured) -> Score:
        """One label stands for one task's items, so that a curve never joins two. Items may have several."""
        label = measured.score.label
        if self._db.value(
            "SELECT 1 FROM scores WHERE run_id = ? AND label = ? AND task != ?", run_id, label, task
        ):
            label = f"{label},data-{task[:6]}"
        score = replace(measured.score, model=run_id, step=step, label=label, reused=False)
        self.add(run_id, step, task, weights, Measured(score, measured.items))
        return score

    def clear(self, run_id: str) -> None:
        self._db.write("DELETE FROM scores WHERE run_id = ?", run_id)
