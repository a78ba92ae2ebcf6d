"""Who may do what."""

import re

import pytest

from raytrain.server.auth import guard
from raytrain.types.lifecycle import Trigger
from raytrain.types.status import ClusterView, MachineType
from tests.support.homes import finish
from tests.support.samples import tiny_values

# What nobody, another member, the owner and an admin are told. None: anything but a refusal.
ANSWERS = {
    "anyone": (None, None, None, None),
    "viewer": (401, None, None, None),
    "member": (401, None, None, None),
    "owner": (401, 403, None, None),
    "self": (401, 403, None, None),
    "admin": (401, 403, 403, None),
}
BUILTIN = tiny_values({"builtin": "python-stdlib"})


def routes(api):
    for path, methods in api.get("/openapi.json").json()["paths"].items():
        for method, operation in methods.items():
            yield method.upper(), path.removeprefix("/api/v1"), operation.get("x-access")


def test_every_route_states_a_rule_and_keeps_it(api, home, store, as_user, nobody):
    callers = nobody, as_user("other"), as_user("owner"), as_user("chief", "admin")
    walked = list(routes(api))
    assert len(walked) > 45
    for method, path, rule in sorted(walked, key=lambda route: route[:2] == ("DELETE", "/users/{user}")):
        assert rule in ANSWERS, f"{method} {path} states no rule"
        for caller, expected in zip(callers, ANSWERS[rule], strict=True):
            run = finish(
                home, store, api.post("/runs", json={"spec": BUILTIN, "owner": "owner"}).json()["id"]
            )
            url = re.sub(r"{\w+}", "x", path.replace("{run}", run).replace("{user}", "owner"))
            status = caller.request(method, url, params={"run": run}, json={}).status_code
            is_signing_in = (method, path) == ("POST", "/session")
            assert (
                status < 500 and (status if status in (401, 403) and not is_signing_in else None) == expected
            ), f"{method} {path} is for {rule}, and gave {status}"


def test_only_reading_and_submitting_are_open_to_other_members(api):
    about_a_run = {(method, rule) for method, path, rule in routes(api) if "{run}" in path}
    assert {method for method, rule in about_a_run if rule != "owner"} == {"GET"}
    assert {path for _, path, rule in routes(api) if rule == "anyone"} == {
        "/health",
        *(f"/session{way}" for way in ("", "/invitation", "/provider", "/provider/answer")),
    }


def test_a_public_queue_shows_the_queue_and_nothing_else(api, home, store, nobody):
    run = api.post("/runs", json={"spec": BUILTIN}).json()["id"]
    store.runs.transition(run, Trigger.FAIL, "/secret/file is empty")
    api.patch("/settings", json={"public_queue": True})
    for method, path, rule in routes(api):
        answer = nobody.request(method, re.sub(r"{\w+}", run, path), json={})
        assert (answer.status_code == 200) == (rule == "viewer") or rule == "anyone", path
        assert "/secret" not in answer.text and str(home.root) not in answer.text
    assert nobody.get("/status").json()["recent"][0]["id"] == run
    assert nobody.get("http://test/metrics").status_code == 401


def test_a_member_submits_as_themselves_and_a_name_means_their_own_run(api, as_user):
    ann, ben = as_user("ann"), as_user("ben")
    runs = [
        each.post("/runs", json={"spec": BUILTIN}, headers={"Idempotency-Key": "k"}).json()
        for each in (ann, ben)
    ]
    assert [run["owner"] for run in runs] == ["ann", "ben"]
    assert ann.post("/runs/tiny/cancel").json()["id"] == runs[0]["id"]
    assert ann.post("/runs", json={"spec": BUILTIN, "owner": "ben"}).status_code == 403


def test_tokens_are_stored_hashed_and_end_with_a_revocation_or_their_account(api, home, as_user):
    ann = as_user("ann")
    second = ann.post("/users/ann/tokens").json()
    stored = b"".join(path.read_bytes() for path in home.root.glob("store.db*"))
    assert second["value"].encode() not in stored and second["value"] not in api.get("/users").text
    with_second = {"Authorization": f"Bearer {second['value']}"}
    assert ann.get("/status", headers=with_second).status_code == 200
    ann.delete(f"/users/ann/tokens/{second['id']}")
    assert [ann.get("/status", headers=headers).status_code for headers in (with_second, {})] == [401, 200]
    api.delete("/users/ann")
    as_user("ann")
    assert ann.get("/status").status_code == 401


def test_a_session_takes_both_its_cookie_and_its_key_and_ends_with_its_token(api, as_user, nobody):
    token = as_user("ann").headers["Authorization"].removeprefix("Bearer ")
    assert nobody.post("/session", json={"token": "wrong"}).status_code == 401
    assert (
        nobody.post("/session", json={"token": token}, headers={"Sec-Fetch-Site": "cross-site"}).status_code
        == 403
    )
    answer = nobody.post("/session", json={"token": token})
    cookie, key = answer.headers["set-cookie"].lower(), {"Raytrain-Key": answer.json()["value"]}
    assert "httponly" in cookie and "samesite=strict" in cookie and token.lower() not in cookie
    assert nobody.get("/session", headers=key).json()["name"] == "ann"
    assert nobody.post("/runs", json={"spec": BUILTIN}).status_code == 401
    assert nobody.get("/status", headers=key | {"Cookie": "other=1"}).status_code == 401
    api.delete("/users/ann/tokens/all")
    assert nobody.get("/status", headers=key).status_code == 401


def test_a_pass_gives_no_more_than_its_maker_has(as_user, nobody):
    code = as_user("ann").post("/passes", json={"path": "/settings"}).json()["value"]
    assert [nobody.get("/settings", params={"pass": code}).status_code for _ in range(2)] == [403, 401]


def test_one_members_flood_does_not_hold_up_another(api, as_user, monkeypatch):
    monkeypatch.setattr(guard, "BURST", 5)
    monkeypatch.setattr(guard, "REQUESTS_PER_SECOND", 0.001)
    ann, ben = as_user("ann"), as_user("ben")
    assert [ann.get("/usage").status_code for _ in range(7)][3::3] == [200, 429]
    assert ben.get("/usage").status_code == api.get("/usage").status_code == 200


@pytest.mark.parametrize(
    ("limit", "change", "named"),
    [
        ({}, {"priority": "high"}, "max-priority is normal"),
        ({"max_queued": 1}, {}, "max-queued is 1"),
        ({"max_parameters": "10k"}, {}, "max-parameters is 10,000, and the model has 18,560"),
        ({"max_tokens": 2000}, {}, "max-tokens is 2,000, and the run takes 2,560"),
        ({"max_tokens": "1B"}, {"train": {}, "schedule": {"kind": "constant"}}, "the run has no end"),
        ({"max_gpus": 1}, {"resources": {"gpu": 1, "workers": 2}}, "max-gpus is 1, and the run needs 2"),
        ({"max_storage_bytes": 300_000}, {}, "max-storage is 300 kB"),
    ],
)
def test_a_refusal_names_the_limit(api, store, as_user, limit, change, named):
    store.cluster.set_view(ClusterView(machine_types=[MachineType(4, 2, "A100", 2**35, 1)]))
    ann = as_user("ann")
    run = ann.post("/runs", json={"spec": BUILTIN}).json()["id"]
    api.patch("/users/ann", json=limit)
    assert named in ann.post("/runs", json={"spec": BUILTIN | change}).json()["error"]
    assert "max-priority" in ann.post(f"/runs/{run}/priority", json={"priority": "high"}).json()["error"]
    assert len(api.get("/runs").json()) == 1


def test_a_plan_warns_only_the_member_whose_limit_it_passes(api, as_user):
    ann, bob = as_user("ann"), as_user("bob")
    api.patch("/users/ann", json={"max_tokens": 2000})
    hers, his = (each.post("/plan", json={"spec": BUILTIN}).json()["warnings"] for each in (ann, bob))
    assert hers == [*his, "ann's limit max-tokens is 2,000, and the run takes 2,560"]
