"""Where a run's time went, from its states and its workers' reports."""

import time

import pytest

from raytrain.store import Store
from raytrain.store.attempts import Report
from raytrain.store.runs import JobSize
from raytrain.types.lifecycle import Trigger
from raytrain.types.runs import Demand, Outcome, Slot

SIZE = JobSize({}, parameters=1, total_steps=100, tokens_per_step=1000, flops_per_step=2e12, demand=Demand())


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store.db")


def submit(store):
    return store.runs.create({"name": "a", "priority": "normal"}, SIZE, "alice", None)


def let_pass(store, seconds):
    """SQLite has its own clock, so all that has happened is moved into the past."""
    store._db.write("UPDATE runs SET timed_since = timed_since - ?", seconds)
    shifts = ", ".join(f"{column} = {column} - ?1" for column in ("started_at", "ended_at", "timed_since"))
    store._db.write(f"UPDATE attempts SET {shifts}", seconds)


def attempt(store, run, first_step, last_step, outcome, trigger, peak_flops=1e13):
    """It takes 50 s: 4 until its worker is up, 44 on the worker's clock, and 2 to end."""
    started = store.attempts.start(run, "actor", [Slot("node")], "here")
    let_pass(store, 4)
    store.attempts.report(started, Report(1, None, 0, timesheet={"starting": 0}))
    store.attempts.begin(started, first_step, peak_flops)
    let_pass(store, 44)
    timesheet = {"starting": 1, "compiling": 10, "steps": 30, "validation": 3}
    store.attempts.report(started, Report(2, last_step, 1, timesheet=timesheet))
    let_pass(store, 2)
    store.attempts.close(started, outcome, None, time.time())
    store.runs.transition(run, trigger, None)


def test_every_second_from_the_submit_to_the_end_stands_once(store):
    run = submit(store)
    let_pass(store, 7)
    store.runs.transition(run, Trigger.READY, None)
    let_pass(store, 20)
    attempt(store, run, 0, 70, Outcome.LOST, Trigger.REQUEUE)
    store.runs.transition(run, Trigger.PAUSE, None)
    let_pass(store, 100)
    store.runs.transition(run, Trigger.RESUME, None)
    store.runs.transition(run, Trigger.READY, None)
    attempt(store, run, 50, 100, Outcome.FINISHED, Trigger.SUCCEED)
    let_pass(store, 1000)
    spent = store.views.detail(run).time
    expected = {"waiting": 20, "paused": 100, "preparing": 7, "starting": 10, "compiling": 20, "steps": 60}
    assert spent.seconds == pytest.approx(expected | {"validation": 6, "other": 4}, abs=1)
    assert spent.total_seconds == pytest.approx(227, abs=2)
    assert (spent.in_steps.tokens_per_second, spent.in_steps.mfu) == pytest.approx((2000, 0.4))
    assert (spent.whole_run.tokens_per_second, spent.whole_run.mfu) == pytest.approx((1200, 0.24), rel=0.02)


def test_waiting_for_another_run_is_not_preparing(store):
    first = submit(store)
    second = submit(store)
    store.dependencies.set(second, [first])
    store.dependencies.block(second)
    let_pass(store, 30)
    store.dependencies.release(second, "")
    let_pass(store, 5)
    spent = store.views.detail(second).time
    assert spent.seconds == pytest.approx({"waiting": 30, "preparing": 5}, abs=1)
    assert spent.in_steps is None


def test_a_device_without_a_known_peak_has_no_mfu(store):
    run = submit(store)
    store.runs.transition(run, Trigger.READY, None)
    attempt(store, run, 40, 100, Outcome.FINISHED, Trigger.SUCCEED, peak_flops=None)
    in_steps = store.views.detail(run).time.in_steps
    assert (in_steps.tokens_per_second, in_steps.mfu) == (2000, None)
