import json
import sqlite3
import sys
from contextlib import closing

import pytest

from raytrain.errors import RaytrainError
from raytrain.store import Store
from raytrain.store.attempts import Report, StaleAttempt, WorkerOrders
from raytrain.store.migrations import MIGRATIONS
from raytrain.store.runs import JobSize
from raytrain.types.lifecycle import Phase, Trigger
from raytrain.types.runs import Demand, Outcome, Slot
from raytrain.utils.sqlite import Database
from tests.release.stored import RELEASES, unpacked


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store.db")


@pytest.fixture
def run(store):
    return store.runs.create(
        {"name": "r", "priority": "normal"}, JobSize({}, 1, 10, 1, 1.0, Demand(cpus=1)), "alice", None
    )


def start(store, run):
    store.runs.transition(run, Trigger.READY, None)
    return store.attempts.start(run, "worker", [Slot("node", 1)], "here")


def steps(first, last, loss):
    return Report(
        1, last, 1, [{"step": step, "loss": loss} for step in range(first, last + 1)], [(0, "line")]
    )


def test_a_resumed_curve_has_each_step_once_and_a_stale_attempt_is_refused(store, run):
    first = start(store, run)
    store.attempts.report(first, steps(1, 5, 1.0))
    store.attempts.close(first, Outcome.LOST, None, 0)
    store.runs.transition(run, Trigger.REQUEUE, None)
    second = store.attempts.start(run, "worker", [Slot("node", 1)], "here")
    store.attempts.begin(second, 2)
    store.attempts.report(second, steps(3, 4, 2.0))
    with pytest.raises(StaleAttempt):
        store.attempts.report(first, steps(1, 9, 3.0))
    assert [record["loss"] for record in json.loads(store.curves.as_json(run))] == [1, 1, 2, 2]


def test_a_report_that_arrives_twice_is_stored_once(store, run):
    attempt = start(store, run)
    for _ in range(2):
        store.attempts.report(attempt, steps(1, 1, 1.0))
    assert [line.text for line in store.history.lines(run)].count("line") == 1


def test_a_run_that_was_cancelled_after_the_plan_does_not_start(store, run):
    store.runs.transition(run, Trigger.CANCEL, None)
    assert store.attempts.start(run, "worker", [Slot("node", 1)], "here") is None


def test_migrations_apply_in_order_and_a_failed_one_changes_nothing(tmp_path):
    path, first = tmp_path / "db", "CREATE TABLE t (a); INSERT INTO t VALUES (1)"
    assert Database(path, [first]).value("PRAGMA journal_mode") == "wal"
    with pytest.raises(sqlite3.OperationalError):
        Database(path, [first, "DELETE FROM t; NONSENSE"])
    assert Database(path, [first, "UPDATE t SET a = a + 1"]).value("SELECT a FROM t") == 2
    with pytest.raises(RaytrainError, match="newer raytrain"):
        Database(path, [first])


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_the_migrations_of_a_release_still_make_the_schema_that_it_stored(release, tmp_path):
    def schema(path):
        with closing(sqlite3.connect(path)) as database:
            rows = database.execute("SELECT name, sql FROM sqlite_schema WHERE sql NOT NULL").fetchall()
            version = database.execute("PRAGMA user_version").fetchone()[0]
        return version, {name: sql.split() for name, sql in rows}

    version, _ = stored = schema(unpacked(release, tmp_path) / "home/store.db")
    with Database(tmp_path / "new.db", MIGRATIONS[:version]):
        assert schema(tmp_path / "new.db") == stored


@pytest.mark.parametrize(
    ("asked", "phase", "orders"),
    [
        ("end", Phase.STOPPING, WorkerOrders(stop_at=7)),
        ("pause", Phase.PAUSING, WorkerOrders(yields=True)),
        ("preempt", Phase.RUNNING, WorkerOrders(yields=True)),
    ],
)
def test_version_1_keeps_its_pending_requests_and_gains_its_lengths(tmp_path, asked, phase, orders):
    path = unpacked(RELEASES[0], tmp_path) / "home/store.db"
    with Database(path, MIGRATIONS[:1]) as old:
        run = old.value("SELECT id FROM runs WHERE name = 'paused'")
        limits = json.dumps({"tokens": 12_801, "steps": 500, "time": 60})
        old.write(
            "UPDATE runs SET state = 'running', step = 7, spec = json_set(spec, '$.stop', json(?)) "
            "WHERE id = ?",
            limits,
            run,
        )
        old.write(
            "UPDATE attempts SET ended_at = NULL, stop = ?, stop_reason = 'why' WHERE run_id = ?", asked, run
        )
    store = Store(path)
    assert store.runs.phase(run) is phase
    assert store.attempts.report(store.attempts.open(run)[0].id, Report(10**6, 7, 1)) == orders
    assert (store.runs.size(run).last_step, store.runs.size(run).max_seconds) == (101, 60)
    assert store.views.search(name="whole")[0].last_step == 600 and store.cluster.view().machine_types


def test_a_thinned_curve_takes_the_largest_numbers(tmp_path):
    store = Store(tmp_path / "store.db")
    size = JobSize({}, parameters=1, total_steps=99, tokens_per_step=1, flops_per_step=1, demand=Demand())
    run = store.runs.create({"name": "a", "priority": "normal"}, size, "alice", None)
    store.curves.add(run, [{"step": step, "loss": sys.float_info.max} for step in range(1, 100)])
    curve = store.curves.thinned(run, 10)
    assert [record["step"] for record in curve.records][-2:] == [96, 99]
    assert curve.train_records == 99
