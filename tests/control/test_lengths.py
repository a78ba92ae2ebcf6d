"""A run's length is that up to its first limit, in every view and for the scheduler."""

import time

import pytest

from raytrain.control.runs.snapshots import snapshot_of
from raytrain.experiments.halving import share_trained
from raytrain.spec import load_spec
from raytrain.store.attempts import Report
from tests.support.homes import start

STEP_SECONDS, TOKENS_PER_STEP = 2, 128


def measured(home, store, run):
    record = {"step": 10, "loss": 1.0, "tokens_per_second": TOKENS_PER_STEP / STEP_SECONDS}
    store.attempts.report(start(home, store, run), Report(1, 10, 1, [record]))


def lengths(api, store, run):
    (running,) = snapshot_of(store, [], [], frozenset(), time.time()).running
    readings = {
        each["metric"]: each["value"] for each in api.get(f"/runs/{run}/diagnosis").json()["readings"]
    }
    return [running.seconds_left, api.get(f"/runs/{run}").json()["seconds_left"], readings["seconds_left"]]


@pytest.mark.parametrize(
    ("limit", "last_step", "seconds"),
    [("stop.steps=100", 100, 180), ("stop.tokens=12700", 100, 180), ("stop.time=500", 10**6, 500)],
)
def test_a_limit_shortens_a_long_schedule(api, home, store, values, limit, last_step, seconds):
    spec = load_spec(values, ["train.steps=1M", limit]).spec.to_json()
    measured(home, store, run := api.post("/runs", json={"spec": spec}).json()["id"])
    assert lengths(api, store, run) == pytest.approx([seconds] * 3, abs=5)
    shown, planned = api.get(f"/runs/{run}").json(), api.post("/plan", json={"spec": spec}).json()
    assert shown["last_step"] == planned["steps"] == last_step and shown["total_steps"] == 10**6
    assert planned["seconds"] == pytest.approx(seconds, abs=25)


def test_under_halving_a_member_holds_its_worker_up_to_the_next_rung(api, home, store, values):
    specs = [load_spec(values, ["train.steps=400", f"optimizer.lr={n}"]).spec.to_json() for n in range(4)]
    body = {"name": "s", "members": [{"overrides": {"lr": n}, "spec": spec} for n, spec in enumerate(specs)]}
    run = api.post("/sweeps", json=body | {"halving": True}).json()["runs"][0]["id"]
    measured(home, store, run)
    assert lengths(api, store, run) == [90 * STEP_SECONDS] * 3
    plain, halved = (api.post("/sweeps/plan", json=body | {"halving": on}).json() for on in (False, True))
    assert halved["seconds"] == plain["seconds"] / 2 and share_trained(16) == 30 / 64


def test_a_run_that_is_to_stop_has_no_time_left(api, home, store, values):
    measured(home, store, run := api.post("/runs", json={"spec": values}).json()["id"])
    api.post(f"/runs/{run}/stop")
    assert lengths(api, store, run) == [0] * 3
