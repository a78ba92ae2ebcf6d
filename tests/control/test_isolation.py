"""One run's error never ends a pass that others share."""

import sqlite3

import pytest

from raytrain.control.isolation import MAX_ERRORS, Isolation
from raytrain.control.runs.stop_conditions import StopConditions
from raytrain.types.lifecycle import Phase
from tests.support.homes import start
from tests.support.service import eventually


def test_a_run_that_breaks_a_pass_fails_alone_and_the_runs_behind_it_are_served(
    api, home, store, values, tmp_path
):
    (switch := tmp_path / "stop").touch()
    broken, sound = (
        api.post("/runs", json={"spec": values | {"stop": {"file": str(switch)}}}).json()["id"] for _ in "ab"
    )
    for run in (broken, sound):
        store.attempts.begin(start(home, store, run), 0)
    store._db.write("UPDATE runs SET spec = json_set(spec, '$.stop', 7) WHERE id = ?", broken)
    limits = StopConditions(store, Isolation(store))
    for _ in range(MAX_ERRORS - 1):
        limits.enforce()
    assert store.runs.phase(broken) is Phase.RUNNING
    limits.enforce()
    assert store.runs.phase(broken) is Phase.FAILED
    assert store.views.get(broken).reason.startswith("checking its limits failed")
    eventually(lambda: limits.enforce() or store.runs.phase(sound) is Phase.STOPPING)


def test_an_error_of_the_store_is_blamed_on_no_run(store):
    with pytest.raises(sqlite3.OperationalError), Isolation(store).of("anything", "a run"):
        raise sqlite3.OperationalError("database is locked")
