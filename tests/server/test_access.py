"""Who may do what."""

import json
import re
import time
from types import SimpleNamespace

import pytest

from raytrain.control.runs import dependencies
from raytrain.control.runs.preparation import Preparation
from raytrain.server.auth import guard
from raytrain.store.attempts import Report
from raytrain.types.lifecycle import Trigger
from raytrain.types.runs import Outcome, Sample, Slot
from raytrain.types.scores import Measured, Score
from raytrain.types.status import ClusterView, GpuProcess, MachineType, WorkerStatus
from tests.support.homes import finish
from tests.support.local_cache import cache_of
from tests.support.samples import documents, tiny_values
from tests.support.screens import drive, text_of, until
from tests.support.service import eventually
from tests.support.serving import served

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
    run = None
    for method, path, rule in sorted(walked, key=lambda route: route[:2] == ("DELETE", "/users/{user}")):
        assert rule in ANSWERS, f"{method} {path} states no rule"
        for caller, expected in zip(callers, ANSWERS[rule], strict=True):
            run = run or finish(
                home, store, api.post("/runs", json={"spec": BUILTIN, "owner": "owner"}).json()["id"]
            )
            url = re.sub(r"{\w+}", "x", path.replace("{run}", run).replace("{user}", "owner"))
            status = caller.request(method, url, params={"run": run}, json={}).status_code
            if method != "GET" and status < 400:
                run = None  # the request may have changed or removed it
            is_signing_in = (method, path) == ("POST", "/session")
            assert status < 500, f"{method} {path} is for {rule}, and gave {status}"
            assert (status if status in (401, 403) and not is_signing_in else None) == expected, (
                f"{method} {path} is for {rule}, and gave {status}"
            )


def test_only_reading_and_submitting_are_open_to_other_members(api):
    about_a_run = {(method, rule) for method, path, rule in routes(api) if "{run}" in path}
    assert {method for method, rule in about_a_run if rule != "owner"} == {"GET"}
    assert {path for _, path, rule in routes(api) if rule == "anyone"} == {
        "/health",
        *(
            f"/session{way}"
            for way in ("", "/invitation", "/invitation/check", "/provider", "/provider/answer")
        ),
    }


def test_a_public_queue_shows_the_queue_and_nothing_else(api, home, store, nobody):
    run = api.post("/runs", json={"spec": BUILTIN}).json()["id"]
    store.runs.transition(run, Trigger.FAIL, "/secret/file is empty")
    api.patch("/settings", json={"public_queue": True})
    for method, path, rule in routes(api):
        answer = nobody.request(method, re.sub(r"{\w+}", run, path), json={})
        assert (answer.status_code == 200) == (rule == "viewer") or rule == "anyone", path
        assert "/secret" not in answer.text
        assert str(home.root) not in answer.text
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
    assert second["value"].encode() not in stored
    assert second["value"] not in api.get("/users").text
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
    assert "httponly" in cookie
    assert "samesite=strict" in cookie
    assert token.lower() not in cookie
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


SECRET = "zqplanted"


def plant_output(store, run, *, fails):
    """The secret is in all that a worker or a keeper reports of the run."""
    if store.runs.state(run) == "preparing":
        store.runs.transition(run, Trigger.READY, None)
    attempt = store.attempts.start(run, "worker", [Slot("node", 1)], "here")
    names = [source["name"] for source in store.runs.spec(run).get("data", {}).get("sources", ())]
    record = {"step": 10, "tokens": 1280, "loss": 2.5, "val_loss": 2.75} | {
        f"val_loss/{n}": 3.0 for n in names
    }
    store.attempts.report(attempt, Report(1, 10, 1, [record], [(0, SECRET)], [Sample(10, SECRET)]))
    store.attempts.set_doing(attempt, SECRET)
    store.attempts.set_warning(attempt, SECRET)
    store.history.add_event(run, "data", SECRET)
    paths = json.dumps([{"name": "compile", "used": False, "reason": SECRET, "failed": True}])
    store.runs._db.write("UPDATE runs SET fast_paths = ? WHERE id = ?", paths, run)
    if fails:
        store.attempts.close(attempt, Outcome.FAILED, SECRET, time.time())
        store.runs.transition(run, Trigger.FAIL, f"it printed {SECRET}")
    return run


@pytest.fixture
def planted(api, home, store, as_user, upload):
    """One member's work of each kind, with a secret in all that is theirs alone."""
    process = GpuProcess(7, "owner", SECRET, 2**26)
    workers = [
        WorkerStatus("n", "box", device, "", 4, 0, "idle", [], 2**34, others=[process])
        for device in ("cpu", "gpu:0")
    ]
    store.cluster.set_view(ClusterView(workers, machine_types=[MachineType(4, 1, None, 2**34, 1)]))
    api.patch("/settings", json={"public_queue": True})
    owner, other = as_user("owner"), as_user("other")
    api.patch("/users/owner", json={"may_run_code": True})
    text = "\n\n".join(f"{SECRET} {each}" for each in documents(200))
    folder = upload(
        owner, {f"{SECRET}-a.txt": text, f"{SECRET}-b.txt": text + ".", f"{SECRET}.py": "", "quiz.txt": text}
    )
    spec = tiny_values(
        *({"path": f"{folder}/{SECRET}-{each}.txt", "exclude": [SECRET], "weight": 1} for each in "ab")
    )
    spec["data"] |= {"chat_template": SECRET, "stages": [{"step": 5, "weights": {f"{SECRET}-a.txt": 1}}]}
    spec["train"]["sample_prompt"] = SECRET
    spec |= {
        "optimizer": {"lr": 0.003},
        "loss": {"factory": f"{folder}/{SECRET}.py:f", "options": {"key": SECRET}},
    }
    origin = {"command": ["raytrain", "submit", SECRET], "overrides": [f"train.sample_prompt={SECRET}"]}

    def post(path, **body):
        answer = owner.post(path, json=body)
        assert answer.is_success, answer.text
        return answer.json()

    published = spec | {"publish": {"repo": f"owner/{SECRET}"}}
    runs = [
        post("/runs", spec=published, written=published, origin=origin, hub_token="hf_x")["id"] for _ in "ab"
    ]
    preparation = Preparation(home, store, cache_of(home, store))
    eventually(
        lambda: preparation.advance() or all(store.runs.state(run) == "queued" for run in runs), 30, 0.02
    )
    owner.put(f"/runs/{runs[0]}/publication", json={"url": f"https://hub.example/owner/{SECRET}"})
    members = [
        {"overrides": {"data.chat_template": SECRET + each}, "spec": spec | {"name": f"s-{SECRET}{each}"}}
        for each in "ab"
    ]
    for member in members:
        member["spec"]["data"] = spec["data"] | {"chat_template": member["overrides"]["data.chat_template"]}
    sweep = post("/sweeps", name="sweep", members=members)
    runs += [each["id"] for each in sweep["runs"]]
    for name in (f"{SECRET}.py", "chosen"):
        command = {
            "name": name,
            "command": ["python", f"./{SECRET}.py"],
            "folder": f"/{SECRET}",
            "host": "box",
        }
        runs.append(
            post("/commands", spec=command, keeper={"id": name[:2], "space": "s", "process": [1, 1]})["id"]
        )
    model = upload(owner, {f"{SECRET}/config.json": "{}"}) + f"/{SECRET}"
    scoring = post("/evaluations", spec={"models": [{"name": model}], "tasks": [f"{folder}/quiz.txt"]})["id"]
    score = Score(
        model=model,
        task="quiz",
        label="quiz",
        count=1,
        truncated=0,
        metrics={"loss": 1.0},
        intervals={},
        chance={"loss": 5.5},
    )
    store.scores.add(scoring, 0, "quiz", None, Measured(score, SECRET.encode()))
    runs.append(scoring)
    for number, run in enumerate(runs):
        plant_output(store, run, fails=number % 2)
    build = post("/cache/builds", spec=spec)["id"]
    store.tokens.end_build(build, SECRET)
    follower = other.post("/runs", json={"spec": BUILTIN, "after": [runs[1]]}).json()["id"]
    dependencies.advance(store)
    return SimpleNamespace(
        owner=owner, other=other, runs=runs, follower=follower, sweep=sweep["id"], build=build
    )


def everything_shown(api, caller, planted):
    """The answer of each route that reads, to each of the runs, with each parameter that shows more."""
    columns = api.get("/runs:keys").json()["columns"]
    inner = [
        "data.sources.0.path",
        "data.sources.0.name",
        "data.sources.0",
        "data.stages.0.weights",
        "loss.options.key",
    ]
    for method, path, _ in [*routes(api), ("GET", "http://test/metrics", None)]:
        if method != "GET":
            continue
        subjects = [[run] for run in (*planted.runs, planted.follower)]
        subjects = subjects if "{run}" in path or path.endswith(":find") else subjects[:1]
        if path in ("/comparison", "/fit"):
            subjects = [planted.runs[:6], [planted.sweep], [planted.runs[0], planted.follower]]
        for runs in subjects:
            url = path.format(run=runs[0], sweep=planted.sweep, build=planted.build, user="owner", model="x")
            given = {"run": runs, "sweep": planted.sweep, "user": "owner"}
            more = [{"written": True}] if path.endswith("/spec") else []
            if path == "/runs:search":
                more = [
                    {"column": keys}
                    for keys in (inner, *(columns[n : n + 30] for n in range(0, len(columns), 30)))
                ]
            for extra in ({}, *more):
                answer = caller.get(url, params=given | extra)
                assert answer.status_code < 500, (url, answer.text)
                yield path, answer.text
    for path in ("/plan", "/plan/spec", "/preview", "/runs"):
        for start in (
            {"checkpoint": {"from": f"run:{planted.runs[0]}"}},
            {"model": {"from": f"run:{planted.runs[0]}"}},
        ):
            yield path, caller.post(path, json={"spec": BUILTIN | start}).text
    yield "/plan/removal", caller.post("/plan/removal", json={"runs": planted.runs}).text
    yield "/gc", caller.post("/gc", json={"keep_days": 0, "dry_run": True}).text


def routes_with_the_secret(api, caller, planted):
    return {path for path, text in everything_shown(api, caller, planted) if SECRET in text}


def test_no_route_shows_a_members_data_command_line_or_output_to_another(api, as_user, nobody, planted):
    assert routes_with_the_secret(api, planted.other, planted) == set()
    assert routes_with_the_secret(api, nobody, planted) == set()
    # The walk does reach the secrets, for those who may see them.
    theirs = {
        f"/runs/{{run}}{each}"
        for each in (
            "",
            "/logs",
            "/spec",
            "/insight",
            "/diagnosis",
            "/provenance",
            "/scores",
            "/metrics",
            "/recipe",
        )
    }
    theirs |= {
        "/runs",
        "/runs:search",
        "/status",
        "/cache",
        "/cache/builds/{build}",
        "/comparison",
        "/sweeps/{sweep}",
        "http://test/metrics",
    }
    assert routes_with_the_secret(api, planted.owner, planted) >= theirs
    assert routes_with_the_secret(api, as_user("chief", "admin"), planted) >= theirs


def test_a_search_or_a_name_confirms_no_guess_at_what_is_private(planted, nobody):
    searches = [
        {"text": SECRET},
        {"name": f"*{SECRET}*"},
        *(
            {"where": f"{key}=*{SECRET}*"}
            for key in (
                "name",
                "data.sources",
                "data.sources.0.path",
                "data.sources.0.name",
                "data.chat_template",
                "train.sample_prompt",
                "loss.options.key",
                "publish.repo",
            )
        ),
    ]
    for search in searches:
        assert planted.owner.get("/runs:search", params=search).json()["total"] > 0, search
        assert planted.other.get("/runs:search", params=search).json()["total"] == 0, search
    by_name = planted.other.get("/runs:search", params={"sort": "name"}).json()["runs"]
    assert [run["name"] for run in by_name] == sorted(run["name"] for run in by_name)
    assert nobody.get("/runs", params={"name": f"{SECRET}*"}).json() == []
    assert planted.owner.get(f"/runs/{SECRET}.py").status_code == 200
    assert planted.other.get(f"/runs/{SECRET}.py").status_code == 404
    assert planted.other.post("/plan/removal", json={"runs": [f"{SECRET}.py"]}).status_code == 404


def test_other_members_see_the_queue_the_curves_and_the_settings(api, planted, tmp_path):
    other, run = planted.other, planted.runs[0]
    assert {each["name"] for each in other.get("/runs").json()} >= {"tiny", "command", "chosen"}
    assert run in [each["id"] for each in other.get("/status").json()["running"]]
    (record,) = other.get(f"/runs/{run}/metrics").json()
    assert (record["loss"], record["val_loss/source-2"]) == (2.5, 3.0)
    spec = other.get(f"/runs/{run}").json()["spec"]
    assert (spec["optimizer"]["lr"], spec["optimizer"]["name"], spec["data"]["tokenizer"]) == (
        0.003,
        "adamw",
        "bytes",
    )
    assert other.get("/runs:search", params={"where": "optimizer.lr=0.003"}).json()["total"] == 4
    assert len(other.get("/comparison", params={"run": planted.sweep}).json()["rows"]) == 2
    assert len(other.get("/comparison", params={"run": planted.runs[:2]}).json()["rows"]) == 1
    assert other.get(f"/runs/{run}/recipe").status_code == 403

    (corpus := tmp_path / "corpus.txt").write_text("shared")
    api.patch("/settings", json={"allowed": [str(tmp_path)]})
    shared = planted.owner.post("/runs", json={"spec": tiny_values(corpus)}).json()["id"]
    assert other.get(f"/runs/{shared}/recipe").json()["data"]["sources"][0]["path"] == str(corpus)
    found = other.get("/runs:search", params={"where": f"data.sources.0.path={tmp_path}/*"}).json()
    assert [each["id"] for each in found["runs"]] == [shared]


def test_the_terminal_shows_a_run_that_is_somebody_elses(home, planted, cli, monkeypatch):
    monkeypatch.setenv("RAYTRAIN_URL", served(home))
    monkeypatch.setenv("RAYTRAIN_TOKEN", planted.other.headers["Authorization"].removeprefix("Bearer "))
    for run in planted.runs:
        assert SECRET not in cli("show", run).out
    assert "only they and admins" in cli("logs", planted.runs[0], code=1).err

    async def script(pilot):
        await until(pilot, "owner's run. Its data and its output are private.", 20)
        assert "2.5000" in text_of(pilot)
        await until(pilot, lambda: not re.search("Log|Sample|Pause", text_of(pilot)), 20)

    for run in (planted.runs[0], planted.runs[4]):
        drive(run, script)
