"""Sweeps of a command, logged metrics, code and diffs. The test stands where scheduler and keepers would."""

import json
import time
from pathlib import Path

import msgspec
import pytest

from raytrain.client.folders.code_record import record_code
from raytrain.experiments.command_lines import command_lines
from raytrain.store.attempts import Report
from raytrain.types.commands import CodeFiles, CodeRecord, Holding
from raytrain.types.lifecycle import Trigger
from raytrain.types.runs import Outcome, Slot
from raytrain.types.status import ClusterView, MachineType, WorkerStatus
from tests.support.folders import commit_all, write
from tests.support.homes import start

KEEPER = {"id": "k", "space": "elsewhere", "process": [1, 1]}
COMMAND = ["python", "zebra.py", "{lr}", "{seed}"]


@pytest.fixture(autouse=True)
def _a_node_and_a_project(store, tmp_path, monkeypatch):
    workers = [WorkerStatus("n", "box", "cpu", "", 4, 0, "idle", [], 2**34)]
    store.cluster.set_view(ClusterView(workers, machine_types=[MachineType(4, 0, None, None, 1)]))
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "/dev/null")


def spec_of(arguments, name="job"):
    return {"name": name, "command": arguments, "folder": "/", "host": "box"}


def queue_sweep(client, axis="lr=0.125,0.375", seeds=2, **more):
    members = [
        {
            "overrides": own,
            "spec": spec_of(arguments, f"zebra-{own['lr']}-seed={own['seed']}"),
            "keeper": KEEPER,
        }
        for arguments, own in command_lines(COMMAND, [axis], seeds, None, 0)
    ]
    return client.post("/sweeps/commands", json={"name": "lr", "command": COMMAND, "members": members} | more)


@pytest.fixture
def play(api, store):
    """Runs a queued command, which logs these records, in the current folder as it is now."""

    def play(run, *records, exit_code=0, code=None, libraries=None):
        with store.transaction():
            attempt = store.attempts.start(run, "", [Slot("n", 1)], "here")
            store.keepers.hold(attempt, Holding(store.keepers.of(run), "box", []))
        code = code or record_code(COMMAND, Path.cwd())
        report = {"keeper": KEEPER, "attempt": 1, "number": 1, "records": records, "step": 9}
        report |= {"code": msgspec.to_builtins(code), "libraries": libraries or {"torch": "2.0"}}
        report["exit"] = {"at": time.time(), "code": exit_code}
        api.post(f"/runs/{run}/keeper", json=report).raise_for_status()
        return run

    return play


@pytest.fixture
def command(api, play):
    def run(*records, client=api, name="job", **more):
        queued = client.post("/commands", json={"spec": spec_of(COMMAND[:2], name), "keeper": KEEPER})
        return play(queued.json()["id"], *records, **more)

    return run


@pytest.fixture
def swept(api, store, play):
    """The higher rate has the better accuracy and the worse loss. No metric is in the last record."""

    def sweep(client=api, between=lambda overrides: None):
        sweep_id = queue_sweep(client, metric="eval_accuracy").json()["id"]
        for run in store.sweeps.members(sweep_id):
            own = store.sweeps.overrides_of(run)
            between(own)
            value = own["lr"] + own["lr"] * own["seed"] / 64
            scores = {"val_loss": value, "eval_accuracy": value, "odd": value}
            play(run, {"step": 1, "eval_accuracy": 1 - value}, {"step": 5} | scores, {"step": 9, "loss": 1})
        return sweep_id

    return sweep


@pytest.fixture
def trained(api, home, store, values):
    def train(source, name, *, client=api, record=None, **changes):
        write("model.py", text=source)
        model = values["model"] | {"factory": f"{Path.cwd()}/model.py:build"}
        run = client.post("/runs", json={"spec": values | {"name": name, "model": model} | changes}).json()
        attempt = start(home, store, run["id"])
        records = [{"step": 1, "loss": 2} | (record or {}), {"step": run["last_step"], "val_loss": 3}]
        store.attempts.report(attempt, Report(1, run["last_step"], 1, records))
        store.attempts.close(attempt, Outcome.FINISHED, None, 0)
        store.runs.transition(run["id"], Trigger.SUCCEED, None)
        return run["id"]

    return train


def answer(cli, *arguments, code=0):
    return json.loads(cli(*arguments, "--json", code=code).out)


def test_a_sweep_of_a_command_is_ranked_by_the_last_value_of_its_own_metric(swept, cli):
    sweep = swept()
    shown = answer(cli, "show", sweep)
    assert shown["best"]["overrides"] == {"lr": 0.375}
    assert shown["best"]["score"] == 0.375 * (1 + 1 / 128)
    assert shown["cost"]["steps"] == 4 * 9

    compared = answer(cli, "compare", sweep)
    assert [(row["label"], row["seeds"]) for row in compared["rows"]] == [("lr=0.375", 2), ("lr=0.125", 2)]
    assert compared["verdict"]["kind"] == "better"
    assert compared["rows"][1]["gap"]["method"] == "paired"
    assert compared["metrics"] == ["eval_accuracy", "max:odd", "min:odd"]
    assert "eval_accuracy by step" in cli("compare", sweep).out


def test_a_metric_whose_name_does_not_tell_ranks_only_with_a_direction(api, swept, cli):
    sweep = swept()
    assert "give max:odd or min:odd" in cli("compare", sweep, "--metric", "odd", code=2).err
    for metric, best in (
        ("max:odd", 0.375),
        ("min:odd", 0.125),
        ("eval_loss", 0.125),
        ("max:val_loss", 0.375),
    ):
        compared = answer(cli, "compare", sweep, "--metric", metric, "--metric", "odd")
        assert compared["verdict"]["best"] == f"lr={best}"
        assert compared["overlays"][0]["lines"][0]["points"] == [[5, best * (1 + 1 / 128)]]
    assert "give max:odd" in queue_sweep(api, metric="odd").json()["error"]


def test_ls_goes_by_any_logged_metric(api, command, cli, send, restore):
    low = command(
        {"step": 1, "eval_accuracy": 0.9, 'a"b.c': 7}, {"step": 2, "eval_accuracy": 0.2}, {"step": 3}
    )
    high = command({"step": 1, "eval_accuracy": 0.5, "val/acc": 0.25})
    lacking = command({"step": 1, "eval_accuracy": 1}, {"step": 1, "loss": 1, "begins_stage": 1})
    found = answer(cli, "ls", "--sort", "-eval_accuracy", "--columns", 'eval_accuracy,a"b.c,val/acc')
    expected = [(high, [0.5, None, 0.25]), (low, [0.2, 7, None]), (lacking, [None, None, None])]
    assert [(run["id"], list(run["values"].values())) for run in found] == expected
    assert [run["id"] for run in answer(cli, "ls", "--where", "eval_accuracy>0.3")] == [high]
    assert 'Did you mean "eval_accuracy"' in cli("ls", "--sort", "eval_acuracy", code=2).err

    send()
    restored = restore()[2]
    assert restored.get("/runs:search", params={"where": "eval_accuracy<0.3"}).json()["total"] == 1
    assert restored.get(f"/runs/{low}/provenance").json()["libraries"] == {"torch": "2.0"}


def test_a_sweep_past_a_members_limit_queues_nothing(api, as_user):
    bob = as_user("bob")
    api.patch("/users/bob", json={"max_queued": 3}).raise_for_status()
    assert "max-queued" in queue_sweep(bob).json()["error"]
    assert api.get("/runs").json() == []
    assert api.get("/sweeps").json() == []


def test_members_that_started_with_another_script_are_another_row(swept, cli):
    write("zebra.py")

    def edit(own):
        write("plot.py", text=str(own))
        if own == {"lr": 0.375, "seed": 1}:
            write("zebra.py", text="edited")

    compared = answer(cli, "compare", swept(between=edit))
    assert [row["seeds"] for row in compared["rows"]] == [1, 1, 2]
    assert any(note.startswith("Their code differs") for note in compared["notes"])


def test_other_members_see_a_sweeps_ranking_but_nothing_of_its_command_or_code(as_user, swept, store):
    write("zebra.py")
    commit = commit_all()
    write("zebra.py", text="zebra = 1\n")
    ann, ben = as_user("ann"), as_user("ben")
    sweep = swept(ann)
    first, *_, last = store.sweeps.members(sweep)
    store.command_records.set_libraries(first, {"zebra-internal": "1"})
    store.runs.set_labels(last, "zebra-0.375", [], None, None)
    script_hash = store.command_records.summary(first).script_hash

    paths = ["/runs", "/sweeps", f"/sweeps/{sweep}", f"/diff?a={first}&b={last}", "/runs:search?column=name"]
    paths += [f"/runs/{first}{end}" for end in ("", "/provenance", "/spec?written=true")]
    for path in paths:
        text = ben.get(path).raise_for_status().text
        assert not [each for each in ("zebra", commit[:12], script_hash, '"lr":0.') if each in text], path
    compared = ben.get("/comparison", params={"run": sweep}).json()
    assert [row["seeds"] for row in compared["rows"]] == [2, 2]
    assert compared["rows"][0]["label"].startswith("lr=(private ")
    for end in ("code", "code/tar"):
        assert ben.get(f"/runs/{first}/{end}").status_code == 403
    assert "+zebra = 1" in ann.get(f"/runs/{first}/code").json()["diff"]


def test_a_crashed_commands_code_is_fetched_and_goes_with_its_run(command, cli, store):
    write("zebra.py", "conf/a.yaml", text="old\n")
    commit = commit_all()
    write("zebra.py", text="raise Error\n")
    run = command(exit_code=1)
    assert answer(cli, "show", run)["provenance"]["commit"] == commit
    assert cli("code", run, "--diff").out.endswith("-old\n+raise Error\n")
    assert answer(cli, "code", run, "../back")["files"] == ["conf/a.yaml", "zebra.py"]
    assert Path("../back/zebra.py").read_text() == "raise Error\n"

    write("zebra.py", text="newer work")
    assert "holds another zebra.py" in cli("code", run, ".", code=2).err
    assert Path("zebra.py").read_text() == "newer work"
    cli("rm", run)
    assert store.command_records.summary(run) is None


def test_fetched_code_stays_inside_its_folder(command, cli, tmp_path):
    run = command(code=CodeRecord(packed=CodeFiles({"../escaped.py": b"x"}, {}).pack()))
    cli("code", run, "back", code=1)
    assert list(tmp_path.rglob("escaped.py")) == []


def test_diff_shows_two_commands_code_and_libraries(command, cli):
    write("zebra.py", text="a = 1\n")
    first = command()
    write("zebra.py", text="import extra\na = 1\n")
    write("extra.py", text="b = 2")
    second = command(libraries={"torch": "2.1"})
    found = answer(cli, "diff", first, second)
    assert found["provenance"] == [{"key": "torch", "a": "2.0", "b": "2.1"}]
    assert [(each["path"], each["change"]) for each in found["files"]] == [
        ("extra.py", "added"),
        ("zebra.py", "changed"),
    ]
    assert "+import extra\n a = 1\n" in cli("diff", first, second).out
    assert "Nothing that is recorded differs" in cli("diff", first, first).out


def test_runs_with_own_code_are_labelled_by_name_and_diffed(trained, cli, as_user):
    old = trained("act = 'gelu'\n", "baseline", record={"router_error": 0.5})
    new = trained("act = 'relu'\n", "relu", record={"router_error": 0.25}, optimizer={"lr": 0.0123456789})
    compared = answer(cli, "compare", old, new, "--metric", "router_error")
    assert [(row["label"], row["score"]) for row in compared["rows"]] == [("relu", 0.25), ("baseline", 0.5)]
    code_hash = compared["rows"][0]["settings"]["code"]
    for form in ((), ("--format", "markdown")):
        text = cli("compare", old, new, *form).out
        assert "baseline" in text
        assert code_hash not in text

    found = answer(cli, "diff", old, new)
    assert {each["key"]: each["b"] for each in found["settings"]}["optimizer.lr"] == 0.0123456789
    assert found["files"][0]["patch"].endswith("-act = 'gelu'\n+act = 'relu'\n")
    cli("code", old, "../old")
    assert Path("../old/model.py").read_text() == "act = 'gelu'\n"
    seen = as_user("ben").get("/diff", params={"a": old, "b": new})
    assert seen.json()["files"] == []
    assert "model.py" not in seen.text


def test_a_private_sources_name_cannot_be_found_through_its_metric(api, trained, as_user):
    run = trained("", "mixed", record={"val_loss/corpus.txt": 4})
    ben = as_user("ben")
    totals = [
        each.get("/runs:search", params={"where": "val_loss/corpus.txt=4"}).json()["total"]
        for each in (api, ben)
    ]
    assert totals == [1, 0]
    assert "corpus" not in ben.get("/runs:keys").text
    assert "corpus" not in ben.get("/comparison", params={"run": run, "metric": "x"}).text
    seen = ben.get("/comparison", params={"run": run, "metric": "val_loss/source-1"}).json()
    assert seen["rows"][0]["score"] == 4


@pytest.mark.parametrize(
    ("arguments", "code", "kind", "cause"),
    [
        ("show nothing --json", 2, "not_found", 'no run has the id or name "nothing"'),
        ("ls --json --limit many", 2, "bad_input", "--limit"),
        ("ls --json --bogus", 2, "bad_input", "--bogus"),
        ("submit bad.yaml --json", 2, "bad_input", "bad.yaml:1"),
        ("retry job --json", 1, "failed", "succeeded"),
        ("sweep lr=1,2 --json -- true {rate}", 2, "bad_input", "no axis is named rate"),
        ("sweep lr=1,2 --halving --json -- true {lr}", 2, "bad_input", "--halving is for a spec"),
        ("sweep bad.yaml --json -- true", 2, "bad_input", "not both"),
        ("sweep lr=1,2 --json", 2, "bad_input", "give a spec first"),
        ("sweep bad.yaml --gpus 1 --json", 2, "bad_input", "for a command"),
    ],
)
def test_with_json_a_refusal_is_json(cli, command, arguments, code, kind, cause):
    write("bad.yaml", text="trian: {}")
    command()
    printed = cli(*arguments.split(), code=code)
    refusal = json.loads(printed.out)
    assert refusal["kind"] == kind
    assert cause in refusal["error"]
    assert cause in printed.err
    assert (["trian"] in [each["key"] for each in refusal["problems"]]) == arguments.startswith("submit")


def test_stdout_has_one_document_or_none(cli, command):
    assert answer(cli, "compare", command(), "--metric", "nothing", code=2)["verdict"]["kind"] == "refused"
    assert cli("sweep", "--", "true", "{x}", "--json", code=2).out == ""
