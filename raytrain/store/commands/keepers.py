"""Commands and leases: who keeps each, and what its keeper has told."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from raytrain.metrics import BEGINS_STAGE, Record
from raytrain.store.attempts import AttemptId, OpenAttempt
from raytrain.store.columns import from_json, to_json
from raytrain.store.results.curves import Curves
from raytrain.store.results.history import History
from raytrain.store.results.stages import Stages
from raytrain.types.commands import Exit, Holding, Keeper, StatusReport
from raytrain.types.provenance import Environment
from raytrain.types.runs import Slot, Worker
from raytrain.utils.sqlite import Database


class KeeperStanding(NamedTuple):
    owner: str
    keeper: str | None  # its id, while the run is unfinished
    holder: str | None  # the id of the keeper that has its open attempt


class Keepers:
    def __init__(self, db: Database, history: History, curves: Curves, stages: Stages) -> None:
        self._db = db
        self._history = history
        self._curves = curves
        self._stages = stages

    def of(self, run_id: str) -> Keeper | None:
        text = self._db.value("SELECT keeper FROM runs WHERE id = ?", run_id)
        return from_json(text, type=Keeper) if text else None

    def appoint(self, run_id: str, keeper: Keeper | None) -> None:
        self._db.write("UPDATE runs SET keeper = ? WHERE id = ?", keeper and to_json(keeper), run_id)

    def standings(self, run_ids: Sequence[str]) -> dict[str, KeeperStanding]:
        rows = self._db.rows(
            "SELECT id, owner, iif(finished_at IS NULL, json_extract(keeper, '$.id'), NULL), "
            "(SELECT json_extract(holding, '$.keeper.id') FROM attempts "
            "WHERE run_id = runs.id AND ended_at IS NULL) "
            "FROM runs WHERE id IN (SELECT value FROM json_each(?))",
            to_json(run_ids),
        )
        return {row[0]: KeeperStanding(*row[1:]) for row in rows}

    def node_names(self) -> dict[str, str]:
        """The cluster's name for each node, by its space."""
        return dict(map(tuple, self._db.rows("SELECT space, host FROM node_names")))

    def set_node_names(self, names: Mapping[str, str]) -> None:
        with self._db.transaction():
            self._db.write("DELETE FROM node_names")
            self._db.write_many("INSERT INTO node_names VALUES (?, ?)", names.items())

    def follow_renamed_nodes(self) -> None:
        """An unfinished command belongs where its keeper is, whatever that machine is called now."""
        rows = self._db.rows(
            "SELECT id, host FROM runs INDEXED BY unfinished_keepers "
            "JOIN node_names ON space = json_extract(keeper, '$.space') "
            "WHERE keeper IS NOT NULL AND finished_at IS NULL AND json_extract(demand, '$.host') != host"
        )
        if rows:
            self._db.write_many(
                "UPDATE runs SET demand = json_set(demand, '$.host', ?), spec = json_set(spec, '$.host', ?) "
                "WHERE id = ?",
                [(host, host, run_id) for run_id, host in rows],
            )

    def _set(self, attempt: AttemptId, assignments: str, *values: object) -> None:
        sql = f"UPDATE attempts SET {assignments} WHERE run_id = ? AND number = ?"
        self._db.write(sql, *values, *attempt)

    def hold(self, attempt: AttemptId, holding: Holding) -> None:
        self._set(attempt, "holding = ?", to_json(holding))

    def set_environment(self, attempt: AttemptId, environment: Environment) -> None:
        self._set(attempt, "environments = ?", to_json([environment]))

    def move(self, attempt: AttemptId, slots: Sequence[Slot], host: str) -> None:
        self._set(attempt, "slots = ?, holding = json_set(holding, '$.host', ?)", to_json(slots), host)

    def set_time(self, run_id: str, seconds: float) -> None:
        sql = "UPDATE runs SET max_seconds = ?, spec = json_set(spec, '$.time', ?) WHERE id = ?"
        self._db.write(sql, seconds, seconds, run_id)

    def take(self, attempt: OpenAttempt, news: StatusReport) -> None:
        """Call it in a transaction. A cancelled command is still heard, until its last process is gone."""
        assert attempt.holding
        run_id = attempt.id.run
        pid = news.use.processes[0][0] if news.use.processes else 0
        pid = attempt.workers[0].pid if attempt.workers else pid
        workers = [
            Worker(
                slot.node, pid, "cpu" if slot.device is None else f"gpu:{slot.device}", attempt.holding.host
            )
            for slot in attempt.slots
        ]
        self._set(
            attempt.id,
            "last_report = ?, seen_at = ?, first_step = 0, holding = ?, workers = ?, readings = ?",
            news.number,
            time.time(),
            to_json(replace(attempt.holding, keeper=news.keeper, use=news.use)),
            to_json(workers),
            to_json({0: news.readings}),
        )
        self._history.add_lines(run_id, news.lines, is_output=True)
        values: Record = {}
        for record in news.records:
            values |= self._add_record(run_id, record)
        if news.step is not None:  # A stage of unknown length does not keep that of the one before.
            values |= {"step": news.step, "total_steps": news.total_steps, "last_step": news.total_steps}
        if news.step_seconds is not None:
            values["step_seconds"] = news.step_seconds
        for column, value in values.items():
            self._db.write(f"UPDATE runs SET {column} = ? WHERE id = ?", value, run_id)

    def _add_record(self, run_id: str, record: Record) -> Record:
        """Returns what changes among the run's own columns."""
        shown: Record = {}
        if self._stages.begins_one(run_id, record):
            self._stages.close(run_id)
            self._history.add_event(run_id, "curve", f"stage {self._stages.current(run_id)} begins")
            shown = dict.fromkeys(_SHOWN)
        record = {name: value for name, value in record.items() if name != BEGINS_STAGE}
        if self._curves.fit_in(run_id, record):
            self._history.add_event(run_id, "curve", f"it begins again at step {record['step']:,.0f}")
        return shown | {name: record[name] for name in _SHOWN if name in record}

    def note_exit(self, attempt: AttemptId, ending: Exit, at: float) -> None:
        """Once the attempt is closed. The service may have been away when the command ended."""
        self._set(attempt, "exit_code = ?", ending.code)
        self._db.write("UPDATE runs SET finished_at = min(finished_at, ?) WHERE id = ?", at, attempt.run)


_SHOWN = ("loss", "val_loss", "test_loss", "tokens_per_second")
