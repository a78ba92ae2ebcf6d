"""Runs as users see them."""

import sqlite3
import time
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from raytrain.errors import DIVERGED, LOSS_DIVERGED, NotFound
from raytrain.store.columns import SECONDS, STEPS_LEFT, TIME_LEFT, from_json, to_json
from raytrain.store.dependencies import Dependencies
from raytrain.store.results.history import History
from raytrain.store.results.time_spent import time_spent
from raytrain.types.fast_paths import FastPath
from raytrain.types.lifecycle import AWAITS_ITS_START_TIME, WHAT_NEXT, Phase, State
from raytrain.types.runs import (
    EVALUATION,
    KEPT,
    Attempt,
    HubRepo,
    HubRequest,
    Outcome,
    Priority,
    Run,
    RunDetail,
    Worker,
)
from raytrain.types.status import Totals
from raytrain.types.users import Caller
from raytrain.utils.sqlite import Database

_SELECT = f"""
    SELECT id, name, owner, state, runs.reason, priority, parameters, step, total_steps, tokens_per_step,
        loss, val_loss, test_loss, tokens_per_second, attempts, created_at, runs.started_at, finished_at,
        queued_at, hub_url, hub_step, publishing, sweep, parent, parent_step, request, last_step, kind,
        {STEPS_LEFT} AS steps_left, {TIME_LEFT} AS time_left,
        place, waits.reason AS wait_reason, expected_start, workers, warning, exit_code, follows,
        is_limit, tags, note, project, hub_repos, hub_request, {SECONDS} AS seconds,
        start_at, borrowed_gpus, workers_reason,
        step_seconds, iif(kind IN {KEPT} AND ended_at IS NULL, last.started_at + max_seconds, NULL) AS until
    FROM runs
    LEFT JOIN waits ON waits.run_id = id AND state = 'queued'
    LEFT JOIN attempts AS last ON last.run_id = id AND last.number = runs.attempts
"""
# A run's name was made from its command line, or from the text or the path that its sweep varied.
HAS_PRIVATE_NAME = f"""(
    runs.kind IN {KEPT} AND EXISTS (
        SELECT 1 FROM json_each(runs.spec, '$.command') AS word
        WHERE substr('/' || word.value, -length(runs.name) - 1) = '/' || runs.name
        OR instr(runs.name, '…')
        AND instr(word.value, substr(runs.name, 1, instr(runs.name, '…') - 1))
    ) OR runs.kind IN {KEPT} AND runs.overrides IS NOT NULL OR runs.overrides IS NOT NULL AND EXISTS (
        SELECT 1 FROM json_each(runs.overrides) AS varied
        WHERE varied.key GLOB '*.weights.*' OR varied.type IN ('array', 'object')
        OR varied.type = 'text' AND (
            varied.key GLOB 'data.*' AND varied.value != 'bytes' OR varied.key GLOB 'eval.*'
            OR varied.key GLOB '*.options.*' OR varied.key GLOB '*prompt' OR varied.value GLOB '*[/:]*'
            OR varied.key IN ('model.from', 'stop.file', 'logging.tensorboard')
        )
    )
)"""
# Its name for the member who is the parameter.
SEEN_NAME = f"iif(runs.owner IS NOT ? AND {HAS_PRIVATE_NAME}, runs.kind, runs.name)"
_DERIVED = {"tokens", "total_tokens", "planned_tokens", "seconds_left", "what_next", "after", "tags"}
_DERIVED |= {"hub_private", "hub_others", "is_redacted"}
_DERIVED |= {"has_diverged", "expected_start_is_limit", "seconds_left_is_limit"}
_COPIED = [field.name for field in fields(Run) if field.name not in _DERIVED]


def _time_fields(row: sqlite3.Row, state: State) -> dict[str, Any]:
    speed = row["tokens_per_second"]
    steps = row["steps_left"]
    if row["kind"] in KEPT and not steps:
        steps = None  # A script may go on for long after its last step.
    step_seconds = row["step_seconds"] or (speed and row["tokens_per_step"] / speed)
    by_steps = steps * step_seconds if step_seconds and steps is not None else None
    known = [each for each in (by_steps, row["time_left"]) if each is not None and state is State.RUNNING]
    return {
        "seconds_left": min(known, default=None),
        "seconds_left_is_limit": bool(known) and by_steps is None,
        "expected_start_is_limit": bool(row["is_limit"]),
    }


def _start_fields(row: sqlite3.Row, state: State) -> dict[str, Any]:
    """The scheduler does not see a run before its start time, and so gives no reason for it."""
    if state is State.QUEUED and (row["start_at"] or 0) > time.time():
        return {"reason": AWAITS_ITS_START_TIME, "expected_start": row["start_at"]}
    return {}


def _hub_fields(row: sqlite3.Row) -> dict[str, Any]:
    repos = from_json(row["hub_repos"], type=list[HubRepo]) if row["hub_repos"] else []
    return {
        "hub_private": next((repo.private for repo in repos if repo.url == row["hub_url"]), None),
        "hub_others": [repo for repo in repos if repo.url != row["hub_url"]],
        "hub_request": row["hub_request"] and from_json(row["hub_request"], type=HubRequest),
    }


def _fields(row: sqlite3.Row) -> dict[str, Any]:
    phase = Phase.of(row["state"], row["request"])
    state = phase.state
    what_next = WHAT_NEXT.get(phase)
    if phase is Phase.PAUSING and row["kind"] in KEPT:
        what_next = "its command is ended; then it is paused"
    tokens = row["step"] * row["tokens_per_step"]
    total_tokens = row["total_steps"] and row["total_steps"] * row["tokens_per_step"]
    shows_workers = row["workers"] and (state is State.RUNNING or state.is_final)
    return {name: row[name] for name in _COPIED} | {
        **_hub_fields(row),
        **_time_fields(row, state),
        "state": state,
        "reason": row["wait_reason"] or row["reason"] or (phase.request and what_next),
        "warning": row["warning"] if state is State.RUNNING else None,
        "request": phase.request,
        "exit_code": row["exit_code"] if state.is_final else None,
        "after": from_json(row["follows"]) if row["follows"] else [],
        "tags": from_json(row["tags"]),
        "what_next": what_next,
        "priority": Priority(row["priority"]),
        "tokens": tokens,
        "total_tokens": total_tokens,
        "planned_tokens": row["last_step"] and row["last_step"] * row["tokens_per_step"],
        "has_diverged": (row["reason"] or "").startswith((DIVERGED, LOSS_DIVERGED)),
        "workers": from_json(row["workers"], type=list[Worker]) if shows_workers else [],
        "borrowed_gpus": row["borrowed_gpus"] if state is State.RUNNING else 0,
        "workers_reason": row["workers_reason"] if state is State.RUNNING else None,
        **_start_fields(row, state),
    }


class RunViews:
    def __init__(self, db: Database, history: History) -> None:
        self._db = db
        self._history = history

    def _runs(self, clauses: str, *values: object) -> list[Run]:
        return [Run(**_fields(row)) for row in self._db.rows(f"{_SELECT} {clauses}", *values)]

    def get(self, run_id: str) -> Run:
        for run in self._runs("WHERE id = ?", run_id):
            return run
        raise NotFound(f"run {run_id} has been removed")

    def by_id(self, run_ids: Sequence[str]) -> dict[str, Run]:
        return {
            run.id: run
            for run in self._runs("WHERE id IN (SELECT value FROM json_each(?))", to_json(run_ids))
        }

    def with_private_names(self, run_ids: Sequence[str]) -> set[str]:
        sql = f"SELECT id FROM runs WHERE id IN (SELECT value FROM json_each(?)) AND {HAS_PRIVATE_NAME}"
        return {row[0] for row in self._db.rows(sql, to_json(run_ids))}

    def detail(self, run_id: str) -> RunDetail:
        with self._db.snapshot():
            has_ended_badly = self.get(run_id).state in (State.FAILED, State.CANCELLED)
            history = [
                Attempt(
                    number=row["number"],
                    started_at=row["started_at"],
                    ended_at=row["ended_at"],
                    first_step=row["first_step"],
                    outcome=row["outcome"] and Outcome(row["outcome"]),
                    detail=row["detail"],
                    workers=from_json(row["workers"], type=list[Worker]),
                    exit_code=row["exit_code"],
                )
                for row in self._db.rows("SELECT * FROM attempts WHERE run_id = ? ORDER BY number", run_id)
            ]
            more = self._db.rows(
                "SELECT spec, fast_paths, peak_bytes, flops_per_step FROM runs WHERE id = ?", run_id
            )[0]
            return RunDetail(
                **_fields(self._db.rows(f"{_SELECT} WHERE id = ?", run_id)[0]),
                spec=from_json(more["spec"]),
                fast_paths=from_json(more["fast_paths"], type=list[FastPath]),
                peak_bytes=more["peak_bytes"],
                flops_per_step=more["flops_per_step"],
                holds_up=Dependencies(self._db).held_up_by(run_id) if has_ended_badly else [],
                time=time_spent(self._db, run_id),
                history=history,
                events=self._history.events(run_id),
            )

    def search(
        self,
        states: Sequence[State] = (),
        owner: str | None = None,
        name: str | None = None,
        limit: int | None = None,
        sweep: str | None = None,
        recent: int | None = None,
        asker: Caller | None = None,
    ) -> list[Run]:
        """Newest first. A name may hold `*` and `?`. With `recent`, only so many of those that are over."""
        conditions: list[str] = ["1"]
        values: list[object] = []
        if states:
            conditions.append(f"state IN ({', '.join('?' * len(states))})")
            values += states
        if owner is not None:
            conditions.append("owner = ?")
            values.append(owner)
        if recent is not None:
            ended = "SELECT id FROM runs WHERE finished_at IS NOT NULL ORDER BY finished_at DESC LIMIT ?"
            conditions.append(f"(finished_at IS NULL OR id IN ({ended}))")
            values.append(recent)
        if sweep is not None:
            conditions.append("sweep = ?")
            values.append(sweep)
        if name is not None:
            if asker and not asker.is_admin:
                conditions.append(f"{SEEN_NAME} GLOB ?")
                values.append(asker.name)
            else:
                conditions.append("name GLOB ?")
            values.append(name.replace("[", "[[]"))
        where = " AND ".join(conditions)
        return self._runs(
            f"WHERE {where} ORDER BY runs.number DESC LIMIT ?", *values, -1 if limit is None else limit
        )

    def waiting(self, limit: int) -> list[Run]:
        """Those with a place in its order, then those without one yet, then those that are preparing."""
        with self._db.snapshot():
            placed = "id IN (SELECT run_id FROM waits ORDER BY place LIMIT ?) AND +state = 'queued'"
            runs = self._runs(f"WHERE {placed} ORDER BY place", limit)
            for state in (State.QUEUED, State.PREPARING):
                unplaced = "WHERE state = ? AND place IS NULL ORDER BY runs.number LIMIT ?"
                runs += self._runs(unplaced, state, limit - len(runs)) if len(runs) < limit else []
            return runs

    def recent(self, limit: int) -> list[Run]:
        return self._runs("WHERE finished_at IS NOT NULL ORDER BY finished_at DESC LIMIT ?", limit)

    def evaluations_of(self, run_id: str, limit: int) -> list[Run]:
        """Newest first."""
        models = "SELECT 1 FROM json_each(runs.spec, '$.models') WHERE json_extract(value, '$.name') = ?"
        clauses = f"WHERE kind = ? AND EXISTS ({models}) ORDER BY runs.number DESC LIMIT ?"
        return self._runs(clauses, EVALUATION, f"run:{run_id}", limit)

    def counts(self) -> dict[State, int]:
        counted = dict(map(tuple, self._db.rows("SELECT state, count(*) FROM runs GROUP BY state")))
        return {state: counted.get(state.value, 0) for state in State}

    def totals(self) -> Totals:
        counts = self.counts()
        return Totals(
            running=counts[State.RUNNING],
            waiting=counts[State.QUEUED] + counts[State.PREPARING],
            paused=counts[State.PAUSED],
            finished=sum(count for state, count in counts.items() if state.is_final),
            tokens=int(self._db.value("SELECT total(step * tokens_per_step) FROM runs")),
        )
