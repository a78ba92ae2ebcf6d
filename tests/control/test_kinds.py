"""A kind of job that knows nothing of training goes through the queue, the attempts and the views."""

import time

import pytest

from raytrain.archive.restoring import connect
from raytrain.archive.sending import Sender
from raytrain.control.assignments import Ending, Launch
from raytrain.control.isolation import Isolation
from raytrain.control.kinds import KINDS, kind_of
from raytrain.control.kinds.base import Kind
from raytrain.control.runs.endings import end_attempt
from raytrain.control.runs.preparation import Preparation
from raytrain.control.runs.snapshots import snapshot_of
from raytrain.control.runs.stop_conditions import StopConditions
from raytrain.control.runs.submissions import Submissions
from raytrain.control.runs.tensorboard import TensorBoardWriter
from raytrain.scheduling import plan
from raytrain.scheduling.snapshot import Node
from raytrain.store.attempts import Report
from raytrain.store.runs import JobSize
from raytrain.types.runs import Demand, Outcome
from raytrain.types.users import Caller, Role
from tests.support.local_cache import cache_of


class Counting(Kind):
    def launch(self, store, run_id, slots):
        return Launch("counting:run", store.runs.spec(run_id))


@pytest.fixture
def job(home, store, monkeypatch):
    monkeypatch.setitem(KINDS, "counting", Counting())
    spec = {"name": "count", "priority": "normal", "to": 50}
    size = JobSize(spec, 0, 50, 0, 0, Demand(cpus=1), last_step=50, max_seconds=600)
    return Submissions(home, store).enqueue("counting", size, "alice", Caller("alice", Role.MEMBER))


def started(home, store):
    Preparation(home, store, cache_of(home, store)).advance()
    snapshot = snapshot_of(store, store.queue.waiting(), [Node("node", 1)], frozenset(), time.time())
    (start,) = plan(snapshot, time.time()).starts
    store.attempts.begin(attempt := store.attempts.start(start.run, "worker", start.slots, "here"), 0)
    return attempt


def test_it_is_queued_paused_retried_shown_and_archived(api, home, store, job, tmp_path):
    attempt = started(home, store)
    assert kind_of(store, job).launch(store, job, ()).spec["to"] == 50
    store.attempts.report(attempt, Report(1, 20, 1, records := [{"step": 20}], [(0, "twenty")]))
    TensorBoardWriter(home, store).add(attempt, records)
    StopConditions(store, Isolation(store, Exception)).enforce()
    (shown,) = api.get("/status").json()["running"]
    assert (shown["kind"], shown["step"], shown["last_step"]) == ("counting", 20, 50)
    assert api.get(f"/runs/{job}/insight").json()["diagnosis"]["headline"].startswith("At step 20 of 50")
    assert f'run="{job}"}} 20' in api.get("http://test/metrics").text

    api.post(f"/runs/{job}/pause")
    end_attempt(home, store, attempt, Ending(Outcome.YIELDED), time.time())
    api.post(f"/runs/{job}/resume")
    end_attempt(home, store, started(home, store), Ending(Outcome.OUT_OF_MEMORY, "too much"), time.time())
    assert api.get(f"/runs/{job}").json()["reason"] == "out of memory: too much"
    api.post(f"/runs/{job}/retry")
    end_attempt(home, store, started(home, store), Ending(Outcome.FINISHED), time.time())
    assert api.get(f"/runs/{job}").json()["state"] == "succeeded"

    connect(home, url := str(tmp_path / "archive"))
    Sender(home, store, url).send_all_that_is_due()
    assert not store.archiving.pending() and api.post("/gc", json={"keep_days": 0}).json() == []


def test_what_is_only_for_training_refuses_it_by_its_kind(api, job):
    for answer in (api.get(f"/runs/{job}/model"), api.get("/comparison", params={"run": job})):
        assert answer.status_code == 400 and "of the kind counting" in answer.json()["error"]
