"""Commands and leases through the API. The test stands where the scheduler and the keeper would."""

import time

import pytest

from raytrain.archive.restoring import connect
from raytrain.archive.sending import Sender
from raytrain.control.runs import dependencies
from raytrain.control.runs.snapshots import snapshot_of
from raytrain.home import Home
from raytrain.store import Store
from raytrain.types.commands import Holding
from raytrain.types.runs import Slot
from raytrain.types.status import ClusterView, MachineType, WorkerStatus

KEEPER = {"id": "k", "space": "elsewhere", "process": [1, 1]}


@pytest.fixture(autouse=True)
def _a_node(store):
    workers = [
        WorkerStatus("n", "box", device, "", count, 0, "idle", [], 2**34)
        for device, count in (("cpu", 4), ("gpu:0", 1), ("gpu:1", 1))
    ]
    store.cluster.set_view(ClusterView(workers, machine_types=[MachineType(4, 2, None, 2**34, 1)]))


def queue(client, after=(), **more):
    spec = {"name": "job", "command": ["true"], "folder": "/", "host": "box"} | more
    return client.post("/commands", json={"spec": spec, "keeper": KEEPER, "after": after})


def begin(store, run):
    with store.transaction():
        attempt = store.attempts.start(run, "", [Slot("n", 1)], "here")
        store.keepers.hold(attempt, Holding(store.keepers.of(run), "box", []))
    return run


def tell(client, run, number, **news):
    return client.post(f"/runs/{run}/keeper", json={"keeper": KEEPER, "attempt": 1, "number": number} | news)


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"gpus": 3}, "asks for 3 GPUs, but box has 2"),
        ({"gpus": 1.5}, "a whole number, or a share"),
        ({"cpus": 5}, "asks for 5 cores, but box has 4"),
        ({"cpus": 0}, "needs at least 1 core"),
        ({"memory": "1TB"}, "but box can give 16"),
        ({"time": "8d"}, "7d"),
        ({"host": "laptop"}, "laptop is none of the cluster's machines"),
        ({"after": ["nothing"]}, "nothing"),
    ],
)
def test_what_can_never_start_is_refused_with_the_cause(api, asked, cause):
    answer = queue(api, **asked)
    assert answer.status_code in (400, 404) and cause in answer.json()["error"]
    assert api.get("/runs").json() == []


def test_a_members_time_is_limited_also_by_default_and_when_extended(api, as_user):
    bob = as_user("bob")
    api.patch("/users/bob", json={"max_time_seconds": 7200}).raise_for_status()
    assert queue(bob).json()["spec"]["time"] == 7200 and queue(bob, time="3h").status_code == 400
    path = f"/runs/{(run := queue(bob, time='1h').json()['id'])}/extend"
    assert [bob.post(path, json={"time": "1h"}).status_code for _ in range(2)] == [200, 400]
    assert as_user("eve").post(path, json={"time": "1s"}).status_code == 403
    api.post(path, json={"time": "1h"}).raise_for_status()
    assert bob.get(f"/runs/{run}").json()["spec"]["time"] == 3 * 3600


def test_news_that_comes_twice_is_stored_once_and_only_from_its_keeper(api, store, as_user):
    run = begin(store, queue(api).json()["id"])
    for _ in range(2):
        assert tell(api, run, 1, lines=[[0, "hello"]]).json()["grant"]["attempt"] == 1
    ending = {"at": time.time(), "code": 3}
    assert tell(api, run, 2, keeper=KEEPER | {"id": "other"}, exit=ending).json()["must_end"]
    assert tell(as_user("eve"), run, 2, exit=ending).status_code == 403
    assert store.runs.state(run) == "running"
    for _ in range(2):
        tell(api, run, 2, exit=ending)
    shown = api.get(f"/runs/{run}").json()
    assert (shown["state"], shown["exit_code"], shown["attempts"]) == ("failed", 3, 1)
    assert [line["text"] for line in api.get(f"/runs/{run}/logs").json()].count("hello") == 1


def test_what_follows_a_cancelled_run_fails_down_the_chain(api, store):
    first = queue(api).json()["id"]
    second = queue(api, [first]).json()["id"]
    third = queue(api, [second]).json()["id"]
    api.post(f"/runs/{first}/cancel")
    for _ in range(2):
        dependencies.advance(store)
    cause = f"it waited for run {first}, which was cancelled"
    assert store.views.get(third).reason == f"it waited for run {second}, which failed: {cause}"


def test_a_command_that_ran_when_the_disk_was_lost_is_not_run_again(api, home, store, tmp_path):
    connect(home, archive := str(tmp_path / "archive"))
    done, running = (begin(store, queue(api).json()["id"]) for _ in range(2))
    tell(api, done, 1, exit={"at": time.time(), "code": 0})
    store.cluster.set_stopping(True)
    Sender(home, store, archive).send_all_that_is_due()
    (empty := Home(tmp_path / "empty")).create()
    connect(empty, archive)
    runs = [Store(empty.store_file).views.detail(run) for run in (done, running)]
    assert [(run.state, run.exit_code) for run in runs] == [("succeeded", 0), ("failed", None)]


def test_a_scripts_stages_stay_apart_also_in_the_archive(api, home, store, tmp_path):
    archive = str(tmp_path / "archive")
    connect(home, archive)
    run = begin(store, queue(api).json()["id"])
    first = [{"step": step, "loss": 9 - step, "val_loss": 5} for step in range(1, 7)]
    second = [{"step": step, "loss": 1.5} for step in range(2, 8)]
    tell(api, run, 1, records=first, step=6, total_steps=6)
    ending = {"at": time.time(), "code": 0, "cause": "torch.OutOfMemoryError: CUDA out of memory"}
    tell(api, run, 2, records=[second[0] | {"begins_stage": 1}, *second[1:]], step=7, exit=ending)

    records = api.get(f"/runs/{run}/metrics").json()
    expected = [(1, step, 9 - step) for step in range(1, 7)] + [(2, step, 1.5) for step in range(2, 8)]
    assert [(each["stage"], each["step"], each["loss"]) for each in records] == expected
    insight = api.get(f"/runs/{run}/insight").json()
    assert [insight["run"][name] for name in ("loss", "val_loss", "last_step")] == [1.5, None, None]
    assert [len(stage["curve"]) for stage in insight["earlier_stages"]] == [6]
    findings = {each["code"]: each["message"] for each in insight["diagnosis"]["findings"]}
    assert findings.keys() == {"ignored_failure", "earlier_stage", "loss_flat"}
    assert "ran out of memory" in findings["ignored_failure"]

    store.cluster.set_stopping(True)
    Sender(home, store, archive).send_all_that_is_due()
    empty = Home(tmp_path / "empty")
    empty.create()
    connect(empty, archive)
    assert Store(empty.store_file).stages.as_json(run) == store.stages.as_json(run)


def test_a_script_that_starts_anew_overwrites_none_of_its_stages(api, store):
    run = begin(store, queue(api).json()["id"])
    records = [{"step": step, "loss": 2} for step in (1, 2, 1, 2, 3, 2, 1)]
    records[2]["begins_stage"] = 1
    tell(api, run, 1, records=records)
    stored = [(each["stage"], each["step"]) for each in api.get(f"/runs/{run}/metrics").json()]
    assert stored == [(1, 1), (1, 2), (2, 1), (2, 2), (3, 1)]


def test_a_commands_time_left_is_measured_only_while_it_tells_of_steps_to_come(api, store):
    run = begin(store, queue(api, time="1d").json()["id"])

    def seen():
        (running,) = snapshot_of(store, [], [], frozenset(), time.time()).running
        assert running.seconds_left == pytest.approx(86_400, abs=600)  # Reservations go by the limit.
        return running.measured_seconds_left, store.views.get(run).seconds_left_is_limit

    assert seen() == (None, True)
    tell(api, run, 1, step=66, total_steps=100, step_seconds=0.5).raise_for_status()
    assert seen() == (17, False)
    tell(api, run, 2, step=100, total_steps=100, step_seconds=0.5).raise_for_status()
    assert seen() == (None, True)
