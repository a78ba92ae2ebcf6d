"""The trials of fast paths, kept by card and shape, and each run's choice among them."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from raytrain.store.attempts import AttemptId
from raytrain.store.columns import from_json, to_json
from raytrain.types.fast_paths import FAST_PATHS, FastPath, Trial
from raytrain.utils.sqlite import Database

FAULT_SECONDS = 7 * 86400  # then the rung is tried again, since its fault may have been the machine's


class Measure(NamedTuple):
    """What a proof found for the rung that it chose."""

    card: str
    micro_batch: int
    peak_bytes: int
    has_graph: bool


_MEASURE = ", ".join(Measure._fields)


class Proofs:
    def __init__(self, db: Database) -> None:
        self._db = db

    def claim(self, key: str, attempt: AttemptId) -> list[Trial] | None:
        """The trials so far. None while another attempt has claimed the proof."""
        with self._db.transaction(durable=False):
            if self._db.value(
                "SELECT 1 FROM proofs JOIN attempts ON run_id = prover_run AND number = prover_attempt "
                "WHERE key = ? AND ended_at IS NULL AND run_id != ?",
                key,
                attempt.run,
            ):
                return None
            self._db.write("INSERT OR IGNORE INTO proofs (key) VALUES (?)", key)
            self._db.write(
                "UPDATE proofs SET prover_run = ?, prover_attempt = ? WHERE key = ?", *attempt, key
            )
            return self.trials(key)

    def trials(self, key: str) -> list[Trial]:
        trials = []
        for row in self._db.rows("SELECT * FROM trials WHERE proof = ?", key):
            trial = from_json(row["trial"], type=Trial)
            trial = replace(trial, fault=row["later_fault"] or trial.fault)
            is_an_old_fault = trial.fault and row["at"] < time.time() - FAULT_SECONDS
            if not is_an_old_fault:
                trials.append(trial)
        return trials

    def release(self, run_id: str) -> None:
        self._db.write("UPDATE proofs SET prover_run = NULL WHERE prover_run = ?", run_id)

    def note_trial(self, key: str, trial: Trial) -> None:
        sql = "INSERT OR REPLACE INTO trials (proof, paths, trial, at) VALUES (?, ?, ?, ?)"
        self._db.write(sql, key, to_json(trial.paths), to_json(trial), time.time())

    def note_early_trial(self, key: str, trial: Trial) -> None:
        """From a worker that has no attempt, and so no claim."""
        with self._db.transaction(durable=False):
            self._db.write("INSERT OR IGNORE INTO proofs (key) VALUES (?)", key)
            self.note_trial(key, trial)

    def blame(self, run_id: str, paths: Sequence[str], fault: str) -> None:
        """No run takes that rung of this run's proof any more."""
        sql = "UPDATE trials SET later_fault = ?, later_run = ?, at = ? WHERE proof = ? AND paths = ?"
        self._db.write(sql, fault, run_id, time.time(), self.key_of(run_id), to_json(paths))

    def acquit(self, run_id: str) -> None:
        """Takes back all that this run was blamed on."""
        self._db.write("UPDATE trials SET later_fault = NULL, later_run = NULL WHERE later_run = ?", run_id)

    def note_measure(self, key: str, shape: str, measure: Measure) -> None:
        sql = f"UPDATE proofs SET (shape, {_MEASURE}) = (?, ?, ?, ?, ?) WHERE key = ?"
        self._db.write(sql, shape, *measure, key)

    def measures(self, shape: str) -> list[Measure]:
        """The largest micro-batch first."""
        sql = f"SELECT {_MEASURE} FROM proofs WHERE shape = ? ORDER BY micro_batch DESC, peak_bytes DESC"
        return [Measure(*row) for row in self._db.rows(sql, shape)]

    def key_of(self, run_id: str) -> str | None:
        key: str | None = self._db.value("SELECT proof FROM runs WHERE id = ?", run_id)
        return key

    def paths_of(self, run_id: str) -> list[FastPath]:
        return from_json(
            self._db.value("SELECT fast_paths FROM runs WHERE id = ?", run_id), type=list[FastPath]
        )

    def set_paths(self, run_id: str, paths: Sequence[FastPath], key: str | None = None) -> None:
        """Those that are not given stay."""
        by_name = {path.name: path for path in (*self.paths_of(run_id), *paths)}
        ordered = [by_name[name] for name in FAST_PATHS if name in by_name]
        sql = "UPDATE runs SET fast_paths = ?, proof = coalesce(?, proof) WHERE id = ?"
        self._db.write(sql, to_json(ordered), key, run_id)
