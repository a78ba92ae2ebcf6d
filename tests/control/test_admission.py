"""Every way into the queue meets the limits that hold at that moment."""

import pytest

from tests.support.samples import tiny_values

WAYS_BACK = [("cancel", "retry"), ("cancel", "restart"), ("pause", "resume"), ("pause", "restart")]
SPEC = tiny_values({"builtin": "python-stdlib"})


@pytest.mark.parametrize(("out", "back"), WAYS_BACK)
@pytest.mark.parametrize(
    ("limit", "named"),
    [
        ({"max_parameters": "10k"}, "max-parameters is 10,000"),
        ({"max_tokens": 2000}, "max-tokens is 2,000"),
        ({"max_storage_bytes": 100_000}, "max-storage is 100 kB"),
        ({"max_queued": 0}, "max-queued is 0"),
    ],
)
def test_a_run_comes_back_only_within_its_owners_limits(api, as_user, out, back, limit, named):
    run = (ann := as_user("ann")).post("/runs", json={"spec": SPEC}).json()["id"]
    before = ann.post(f"/runs/{run}/{out}").json()["state"]
    api.patch("/users/ann", json=limit)
    refused = ann.post(f"/runs/{run}/{back}")
    assert refused.status_code == 400 and named in refused.json()["error"]
    assert ann.get(f"/runs/{run}").json()["state"] == before
    api.patch("/users/ann", json=dict.fromkeys(limit))
    assert ann.post(f"/runs/{run}/{back}").json()["state"] == "preparing"


def test_cancelling_and_retrying_does_not_get_round_the_limit_on_storage(api, as_user):
    ann = as_user("ann")
    api.patch("/users/ann", json={"max_storage_bytes": 900_000})
    first = ann.post("/runs", json={"spec": SPEC}).json()["id"]
    ann.post(f"/runs/{first}/cancel")
    assert ann.post("/runs", json={"spec": SPEC}).is_success
    assert "max-storage" in ann.post(f"/runs/{first}/retry").json()["error"]


@pytest.mark.parametrize(("out", "back"), WAYS_BACK)
def test_code_comes_back_only_while_its_owner_is_trusted(api, as_user, upload, out, back):
    ann = as_user("ann")
    api.patch("/users/ann", json={"may_run_code": True})
    loss = {"factory": f"{upload(ann, {'own.py': 'def build(): ...'})}/own.py:build"}
    run = ann.post("/runs", json={"spec": SPEC | {"loss": loss}}).json()["id"]
    ann.post(f"/runs/{run}/{out}")
    api.patch("/users/ann", json={"may_run_code": False})
    assert "may-run-code" in ann.post(f"/runs/{run}/{back}").json()["error"]


def test_a_members_retry_does_not_keep_a_priority_above_their_limit(api, as_user):
    run = (ann := as_user("ann")).post("/runs", json={"spec": SPEC}).json()["id"]
    api.post(f"/runs/{run}/priority", json={"priority": "high"})
    ann.post(f"/runs/{run}/cancel")
    assert ann.post(f"/runs/{run}/retry").json()["priority"] == "normal"
    assert ann.get(f"/runs/{run}").json()["events"][-1]["message"] == "set to normal"
