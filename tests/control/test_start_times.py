"""`--at`: a run stays out of the scheduler's sight until its time."""

import time
from datetime import UTC, datetime

import pytest

from raytrain.errors import BadInput
from raytrain.types.lifecycle import Trigger
from raytrain.utils.start_times import start_time

NOW = datetime(2031, 5, 17, 14, 30)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("22:00", datetime(2031, 5, 17, 22)),
        ("2:15", datetime(2031, 5, 18, 2, 15)),
        ("+90m", datetime(2031, 5, 17, 16)),
        ("2031-06-01 08:00", datetime(2031, 6, 1, 8)),
        ("2031-06-01T08:00+02:00", datetime(2031, 6, 1, 6, tzinfo=UTC)),
        (datetime(2031, 6, 1), datetime(2031, 6, 1)),
    ],
)
def test_a_time_without_a_date_is_the_next_one(given, meant):
    assert start_time(given, NOW) == meant.timestamp()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        *(
            (text, "takes a time such as")
            for text in ("tonight", "22", "25:00", "2031-06-01", "", "+999999999d")
        ),
        ("2031-05-17 14:00", "in the past"),
        ("+400d", "more than 366 days"),
    ],
)
def test_a_time_that_is_unclear_past_or_far_off_is_refused(given, cause):
    with pytest.raises(BadInput, match=cause):
        start_time(given, NOW)


def test_a_run_waits_from_its_start_time_on(api, store, values, monkeypatch):
    at = time.time() + 13 * 3600
    run = api.post("/runs", json={"spec": values, "at": at}).json()["id"]
    sweep = {"name": "s", "members": [{"overrides": {}, "spec": values}], "at": at}
    member = api.post("/sweeps", json=sweep).json()["runs"][0]["id"]
    (stage,) = api.post("/pipelines", json={"stages": [{"spec": values}], "at": at}).json()
    runs = [run, member, stage["run"]["id"]]
    for each in runs:
        store.runs.transition(each, Trigger.READY, None)
    api.post(f"/runs/{run}/pause")
    api.post(f"/runs/{run}/resume")
    store.runs.transition(run, Trigger.READY, None)

    shown = {(each["reason"], each["expected_start"]) for each in api.get("/status").json()["queued"]}
    assert shown == {("waiting for its start time", at)}
    assert store.queue.waiting() == []
    assert store.queue.oldest_wait() is None
    monkeypatch.setattr(time, "time", lambda: at + 1)
    assert [(each.id, each.queued_at) for each in store.queue.waiting()] == [(each, at) for each in runs]


def test_milliseconds_are_not_taken_for_seconds(api, values):
    answer = api.post("/runs", json={"spec": values, "at": 1000 * time.time()})
    assert answer.status_code == 400
    assert "seconds since 1970" in answer.text
