"""Making runs, finding them and changing their state."""

import hashlib
import json
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from raytrain.errors import DIVERGED, BadInput, NotFound
from raytrain.store.columns import from_json, to_json
from raytrain.store.counters import Counters
from raytrain.store.notices import Notices
from raytrain.store.results.history import History
from raytrain.store.views import HAS_PRIVATE_NAME
from raytrain.types.lifecycle import Phase, State, Trigger, next_phase
from raytrain.types.provenance import Origin
from raytrain.types.runs import TRAINING, Demand, Priority
from raytrain.types.status import MachineType
from raytrain.utils.sqlite import Database


@dataclass(frozen=True)
class JobSize:
    """A resolved spec, and all that the queue and the views know of it: its demand and its length."""

    spec: dict[str, Any]
    parameters: int
    total_steps: int | None
    tokens_per_step: int
    flops_per_step: float
    demand: Demand
    kept_bytes: int = 0
    last_step: int | None = None  # with the limits on steps and tokens; None if it has no end
    max_seconds: float | None = None
    is_preemptible: bool = True
    is_estimated: bool = False  # Nothing bounds its steps, which go by a time. It is not stored.

    @property
    def columns(self) -> dict[str, Any]:
        stored = {name: value for name, value in vars(self).items() if name != "is_estimated"}
        return stored | {"spec": to_json(self.spec), "demand": to_json(self.demand)}


class RequestKey(NamedTuple):
    """Submits with the same key make one run."""

    key: str
    digest: str

    @classmethod
    def of(cls, key: str, spec: dict[str, Any]) -> "RequestKey":
        return cls(key, hashlib.sha256(json.dumps(spec, sort_keys=True).encode()).hexdigest())


class Candidate(NamedTuple):
    id: str
    name: str
    owner: str


def preparing_reason(kind: str) -> str:
    return "waiting for the token cache" if kind == TRAINING else "about to join the queue"


_SIZE_COLUMNS = ", ".join(field.name for field in fields(JobSize) if field.name != "is_estimated")


class Runs:
    def __init__(self, db: Database, history: History, counters: Counters, notices: Notices) -> None:
        self._db = db
        self._history = history
        self._counters = counters
        self._notices = notices

    def create(
        self,
        submitted: dict[str, Any],
        size: JobSize,
        owner: str,
        request: RequestKey | None,
        kind: str = TRAINING,
        written: dict[str, Any] | None = None,
        run_id: str | None = None,
    ) -> str:
        """Of the spec, the store reads only `name`, `priority`, `tags`, `note` and `project`."""
        with self._db.transaction():
            earlier = self.made_by(request)
            if earlier:
                return earlier
            run_id = run_id or self.new_id()
            now = time.time()
            row = size.columns | {
                "id": run_id,
                "kind": kind,
                "request_key": request and request.key,
                "request_digest": request and request.digest,
                "name": submitted["name"],
                "owner": owner,
                "state": State.PREPARING,
                "reason": preparing_reason(kind),
                "priority": submitted["priority"],
                "tags": to_json(list(dict.fromkeys(submitted.get("tags") or []))),
                "note": submitted.get("note"),
                "project": submitted.get("project"),
                "created_at": now,
                "queued_at": now,
                "timed_as": State.PREPARING,
                "timed_since": now,
                "submitted": to_json(submitted),
                "written": None if written is None else to_json(written),
            }
            self._db.write(
                f"INSERT INTO runs ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", *row.values()
            )
            self._history.add_event(run_id, "submitted", f"by {owner}")
            return run_id

    def made_by(self, request: RequestKey | None) -> str | None:
        """The run of an earlier request with this key: a retried submit makes no second run."""
        for row in self._db.rows(
            "SELECT id, request_digest FROM runs WHERE request_key = ?", request and request.key
        ):
            if request and row["request_digest"] != request.digest:
                raise BadInput(f"this request key made run {row['id']}, which has another spec")
            return str(row["id"])
        return None

    def new_id(self) -> str:
        # A leading letter keeps spreadsheets and YAML from reading an id such as 1234e567 as a number.
        while self.exists(run_id := secrets.choice("abcdef") + secrets.token_hex(4)[1:]):
            pass
        return run_id

    def exists(self, run_id: str) -> bool:
        return bool(self._db.value("SELECT 1 FROM runs WHERE id = ?", run_id))

    def resolve(self, reference: str, asker: str | None = None) -> str:
        """An id, a name, or the start of an id. Of runs with one name, the newest, and the asker's first."""
        if self.exists(reference):
            return reference
        named = self._db.value(
            # A member cannot find out a name that is hidden from them by trying it.
            "SELECT id FROM runs WHERE name = ?1 AND (?2 IS NULL OR owner = ?2 "
            f"OR NOT {HAS_PRIVATE_NAME} OR ?2 IN (SELECT name FROM users WHERE role = 'admin')) "
            "ORDER BY owner IS ?2 DESC, number DESC LIMIT 1",
            reference,
            asker,
        )
        if named:
            return str(named)
        sql = "SELECT id FROM runs WHERE id >= ? AND id < ? ORDER BY id LIMIT 6"
        matches = [row[0] for row in self._db.rows(sql, reference, f"{reference}~")] if reference else []
        if len(matches) > 1:
            raise BadInput(f'"{reference}" starts the ids of several runs: {", ".join(matches)}')
        if not matches:
            raise NotFound(f'no run has the id or name "{reference}"; `raytrain ls` lists them')
        return str(matches[0])

    def candidates(self, reference: str) -> list[Candidate]:
        """The runs and the sweeps that have that name, or whose id starts so."""
        condition = "name = ?1 OR (?1 != '' AND id >= ?1 AND id < ?1 || '~')"
        sql = (
            f"SELECT id, name, owner FROM runs WHERE {condition} UNION ALL SELECT id, name, owner FROM sweeps"
        )
        return [Candidate(*row) for row in self._db.rows(f"{sql} WHERE {condition}", reference)]

    def _column(self, run_id: str, column: str) -> Any:
        for row in self._db.rows(f"SELECT {column} FROM runs WHERE id = ?", run_id):
            return row[0]
        raise NotFound(f"run {run_id} has been removed")

    def state(self, run_id: str) -> State:
        return State(self._column(run_id, "state"))

    def phase(self, run_id: str) -> Phase:
        return Phase.of(*from_json(self._column(run_id, "json_array(state, request)")))

    def request_reason(self, run_id: str) -> str | None:
        reason: str | None = self._column(run_id, "iif(request IS NULL, NULL, request_reason)")
        return reason

    def spec(self, run_id: str) -> Any:
        return from_json(self._column(run_id, "spec"))

    def kind(self, run_id: str) -> str:
        return str(self._column(run_id, "kind"))

    def written_spec(self, run_id: str) -> Any:
        """For a run from a release that did not keep it, the submitted one."""
        return from_json(self._column(run_id, "coalesce(written, submitted)"))

    def submitted_spec(self, run_id: str) -> Any:
        return from_json(self._column(run_id, "submitted"))

    def demand(self, run_id: str) -> Demand:
        return from_json(self._column(run_id, "demand"), type=Demand)

    def machines(self, run_id: str) -> list[MachineType]:
        """Those that it was admitted for. Empty for a run from a release that did not keep them."""
        return from_json(self._column(run_id, "machines") or "[]", type=list[MachineType])

    def set_machines(self, run_id: str, machines: Sequence[MachineType]) -> None:
        self._db.write("UPDATE runs SET machines = ? WHERE id = ?", to_json(machines), run_id)

    def note_full_node(self, run_id: str, node: str) -> bool:
        """True the first time."""
        known = from_json(self._column(run_id, "full_nodes") or "[]")
        self._db.write("UPDATE runs SET full_nodes = ? WHERE id = ?", to_json(sorted({*known, node})), run_id)
        return node not in known

    def data_plan(self, run_id: str) -> str | None:
        plan: str | None = self._column(run_id, "data")
        return plan

    def size(self, run_id: str) -> JobSize:
        row = dict(self._db.rows(f"SELECT {_SIZE_COLUMNS} FROM runs WHERE id = ?", run_id)[0])
        row["spec"] = from_json(row["spec"])
        row["demand"] = from_json(row["demand"], type=Demand)
        return JobSize(**row)

    def set_size(self, run_id: str, size: JobSize) -> None:
        assignments = ", ".join(f"{name} = ?" for name in size.columns)
        self._db.write(f"UPDATE runs SET {assignments} WHERE id = ?", *size.columns.values(), run_id)

    def set_spec(self, run_id: str, spec: dict[str, Any]) -> None:
        self._db.write("UPDATE runs SET spec = ? WHERE id = ?", to_json(spec), run_id)

    def set_submitted_spec(self, run_id: str, spec: dict[str, Any]) -> None:
        """Only for a run that waited for its parents, and so could not be resolved at its submit."""
        self._db.write("UPDATE runs SET submitted = ? WHERE id = ?", to_json(spec), run_id)

    def of_a_stage(self, owner: str, name: str, stage_key: str) -> list[str]:
        """Newest first."""
        sql = (
            "SELECT id FROM runs WHERE name = ? AND owner = ? AND json_extract(origin, '$.stage_key') = ? "
            "ORDER BY number DESC"
        )
        return [row[0] for row in self._db.rows(sql, name, owner, stage_key)]

    def set_steps(self, run_id: str, total_steps: int | None, last_step: int) -> None:
        self._db.write(
            "UPDATE runs SET total_steps = ?, last_step = ? WHERE id = ?", total_steps, last_step, run_id
        )

    def set_start_time(self, run_ids: Sequence[str], at: float | None) -> None:
        """Call it in the transaction that creates the runs."""
        if at is not None:
            self._db.write_many(
                "UPDATE runs SET start_at = ? WHERE id = ?", [(at, run_id) for run_id in run_ids]
            )

    def confine(self, run_id: str) -> None:
        self._db.write("UPDATE runs SET confined = 1 WHERE id = ?", run_id)

    def base_models(self) -> list[tuple[str | None, str | None]]:
        """Of each run's base and teacher: the id that its data plan has, and what its spec names."""
        sql = (
            "SELECT json_extract(data, '$.base_model'), json_extract(spec, '$.model.from') FROM runs UNION "
            "SELECT json_extract(data, '$.teacher'), json_extract(spec, '$.distill.teacher') FROM runs"
        )
        return [tuple(row) for row in self._db.rows(sql)]

    def remove(self, run_id: str) -> None:
        with self._db.transaction():
            self._db.write("DELETE FROM token_needs WHERE needed_by = ?", run_id)
            sweep = self._column(run_id, "sweep")
            self._db.write("DELETE FROM runs WHERE id = ?", run_id)
            is_empty = "NOT EXISTS (SELECT 1 FROM runs WHERE sweep = sweeps.id)"
            self._db.write(f"DELETE FROM sweeps WHERE id = ? AND {is_empty}", sweep)

    def set_parent(self, run_id: str, parent: str, step: int) -> None:
        sql = "UPDATE runs SET parent = ?1, parent_step = ?2, step = ?2, saved_step = ?2 WHERE id = ?3"
        self._db.write(sql, parent, step, run_id)

    def saved_step(self, run_id: str) -> int | None:
        """The step of the newest checkpoint that it must have. None: it may start from the beginning."""
        step: int | None = self._column(run_id, "saved_step")
        return step

    def set_saved_step(self, run_id: str, step: int | None) -> None:
        self._db.write("UPDATE runs SET saved_step = ? WHERE id = ?", step, run_id)

    def set_labels(
        self, run_id: str, name: str, tags: list[str], note: str | None, project: str | None
    ) -> None:
        sql = "UPDATE runs SET name = ?1, spec = json_set(spec, '$.name', ?1), tags = ?2, note = ?3,"
        self._db.write(f"{sql} project = ?4 WHERE id = ?5", name, to_json(tags), note, project, run_id)

    def origin(self, run_id: str) -> Origin:
        return from_json(self._column(run_id, "origin") or "{}", type=Origin)

    def set_origin(self, run_id: str, origin: Origin) -> None:
        self._db.write("UPDATE runs SET origin = ? WHERE id = ?", to_json(origin), run_id)

    def set_step(self, run_id: str, step: int) -> None:
        self._db.write("UPDATE runs SET step = ? WHERE id = ?", step, run_id)

    def set_parameters(self, run_id: str, parameters: int) -> None:
        self._db.write("UPDATE runs SET parameters = ? WHERE id = ?", parameters, run_id)

    def expect_speed(self, run_id: str, step_seconds: float) -> None:
        """Until its first record tells."""
        sql = "UPDATE runs SET tokens_per_second = tokens_per_step / ? WHERE id = ?"
        self._db.write(sql, step_seconds, run_id)

    def note_peak(self, run_id: str, peak_bytes: int) -> None:
        sql = "UPDATE runs SET peak_bytes = max(?, coalesce(peak_bytes, 0)) WHERE id = ?"
        self._db.write(sql, peak_bytes, run_id)

    def set_priority(self, run_id: str, priority: Priority) -> None:
        with self._db.transaction():
            self._db.write(
                "UPDATE runs SET priority = ?, spec = json_set(spec, '$.priority', ?) WHERE id = ?",
                priority,
                priority,
                run_id,
            )
            self._history.add_event(run_id, "priority", f"set to {priority}")

    def set_reason(self, run_id: str, state: State, reason: str) -> None:
        """Only while the run is still in that state."""
        with self._db.transaction(durable=False):
            self._db.write("UPDATE runs SET reason = ? WHERE id = ? AND state = ?", reason, run_id, state)

    def set_failures(self, run_id: str, failures: int, not_before: float = 0.0) -> None:
        self._db.write(
            "UPDATE runs SET failures = ?, not_before = ? WHERE id = ?", failures, not_before, run_id
        )

    def transition(
        self, run_id: str, trigger: Trigger, reason: str | None, event: str | None = None
    ) -> Phase:
        """The only change of a run's state or request. It raises `WrongState` where the table has none."""
        with self._db.transaction():
            before = self.phase(run_id)
            after = next_phase(run_id, before, trigger)
            if after.state is not before.state and before.request and not after.request:
                is_fulfilled = after in (Phase.PAUSED, Phase.STOPPED) and trigger is not Trigger.SUSPEND
                reason = self.request_reason(run_id) if is_fulfilled else reason
            if after.request is not before.request:
                self._db.write(
                    "UPDATE runs SET request = ?, request_step = max(1, step), request_reason = ? "
                    "WHERE id = ?",
                    after.request,
                    reason,
                    run_id,
                )
            if after.state is not before.state:
                self._enter(run_id, after.state, reason)
                self._history.add_event(run_id, after.state.value, event or reason or "")
            elif after is not before:
                self._history.add_event(run_id, after.request or "resume", event or reason or "")
            return after

    def _enter(self, run_id: str, state: State, reason: str | None) -> None:
        """A run that comes back from a worker keeps its place; one that was paused or over joins the end."""
        now = time.time()
        finished_at = now if state.is_final else None
        queued_at = now if state is State.PREPARING else None
        self._db.write(
            "UPDATE runs SET state = ?, reason = ?, finished_at = ?, queued_at = coalesce(?, queued_at) "
            "WHERE id = ?",
            state,
            reason,
            finished_at,
            queued_at,
            run_id,
        )
        self._db.write("DELETE FROM waits WHERE run_id = ?", run_id)
        if state.is_final:
            self._db.write(
                "UPDATE runs SET rung = NULL, awaits = nullif(awaits, 'rung') WHERE id = ?", run_id
            )
            self._counters.add(f"state:{state}")
            self._counters.add("diverged", (reason or "").startswith(DIVERGED))
            self._notices.add(run_id)
