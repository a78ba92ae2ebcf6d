from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from raytrain.spec import load_spec
from raytrain.store.attempts import Report
from raytrain.types.lifecycle import State, Trigger
from raytrain.types.runs import Slot


def submit(api, values, **headers):
    return api.post("/runs", json={"spec": values, "owner": "alice"}, headers=headers)


def start(store, run_id):
    store.runs.transition(run_id, Trigger.READY, None)
    return store.attempts.start(run_id, "worker", [Slot("node", 1)], "here")


@pytest.mark.parametrize("authorization", ["", "Bearer ", "Bearer wrong", "Bearer é".encode()])
def test_a_wrong_token_is_refused(api, authorization):
    for path in ("/api/v1/status", "/metrics", "/api/v1/no-such-route"):
        assert api.get(f"http://test{path}", headers={"Authorization": authorization}).status_code == 401


def test_a_retried_submit_makes_one_run(api, values):
    answers = ThreadPoolExecutor(4).map(lambda _: submit(api, values, **{"Idempotency-Key": "k"}), range(8))
    assert len({answer.json()["id"] for answer in answers}) == len(api.get("/runs").json()) == 1
    assert submit(api, values | {"name": "other"}, **{"Idempotency-Key": "k"}).status_code == 400


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b'{"spec": {}}', 400),
        (b'{"spec": {"name": "\\ud800"}}', 400),
        (b" " * 3 * 2**20, 413),
    ],
    ids=range(5),
)
def test_a_bad_request_gets_a_message_and_queues_nothing(api, body, status):
    answer = api.post("/runs", content=body, headers={"Content-Type": "application/json"})
    assert answer.status_code == status and answer.json()["error"] and api.get("/runs").json() == []


def test_a_run_is_found_by_id_prefix_or_newest_name(api, values):
    old, new = (submit(api, values).json()["id"] for _ in range(2))
    assert [api.get(f"/runs/{name}").json()["id"] for name in (old, old[:7], "tiny")] == [old, old, new]
    assert api.get("/runs/%25").status_code == 404


def test_workers_change_only_on_a_paused_run_and_only_to_what_fits(api, store, values):
    run_id = submit(api, values | {"resources": {}}).json()["id"]
    assert api.post(f"/runs/{run_id}/resume", json={"workers": 2}).status_code == 409
    api.post(f"/runs/{run_id}/pause")
    assert api.post(f"/runs/{run_id}/resume", json={"workers": 5}).status_code == 400
    assert store.runs.state(run_id) is State.PAUSED
    api.post(f"/runs/{run_id}/resume", json={"workers": 2})
    assert str(store.runs.demand(run_id)) == "2 workers at once, each with 2 cores"


def test_a_long_curve_is_whole_and_a_nan_is_valid_json(api, store, values):
    attempt = start(store, submit(api, values).json()["id"])
    records = [{"step": step, "loss": 1 / step} for step in range(1, 30_001)]
    store.attempts.report(attempt, Report(1, 30_001, 1, [*records, {"step": 30_001, "loss": float("nan")}]))
    assert api.get(f"/runs/{attempt.run}/metrics").json() == [
        *(record | {"best_loss": record["loss"]} for record in records),
        {"step": 30_001, "loss": None, "best_loss": 1 / 30_000},
    ]


def test_a_name_stays_text_in_a_prometheus_label(api, store, values):
    name = 'a"} 1\nraytrain_fake{x="\\'
    attempt = start(store, submit(api, values | {"name": name}).json()["id"])
    store.attempts.report(attempt, Report(1, 3, 1, [{"step": 3, "loss": 2.5}]))
    families = {
        each.name: each.samples
        for each in text_string_to_metric_families(api.get("http://test/metrics").text)
    }
    assert [(s.labels["name"], s.value) for s in families["raytrain_run_loss"]] == [(name, 2.5)]
    assert "raytrain_fake" not in families


def test_what_was_written_is_kept_beside_what_was_resolved(api, values):
    filled = load_spec(values).spec.to_json()
    by_a_client = api.post("/runs", json={"spec": filled, "written": values}).json()["id"]
    for run in (by_a_client, submit(api, values).json()["id"]):
        api.post(f"/runs/{run}/priority", json={"priority": "high"})
        assert api.get(f"/runs/{run}/spec", params={"written": True}).json() == values
        assert api.get(f"/runs/{run}/spec").json() == filled != values
