"""Labels, searches and drafts, through the API and the commands."""

import csv
import json
import time

import pytest

from raytrain.spec import load_spec
from raytrain.types.runs import HubRepo

HOSTILE = "=1+1'; DROP TABLE runs; -- *[é"


@pytest.fixture
def runs(api, store, values):
    changes = {
        "a": ["optimizer.lr=1e-2", "tags=[base, paper]", "project=one", "train.micro_batch_size=2"],
        "b": ["optimizer.lr=1e-3", "tags=[base]", "note=Überfit?", "model.config.rope_theta=500"],
        "c": ["optimizer.lr=3e-3", "project=o*", "checkpoint.best=false"],
    }
    specs = (load_spec(values | {"name": name}, each).spec.to_json() for name, each in changes.items())
    ids = [api.post("/runs", json={"spec": spec}).json()["id"] for spec in specs]
    for run, loss in zip(ids, (2.0, 3.0), strict=False):
        store._db.write("UPDATE runs SET val_loss = ? WHERE id = ?", loss, run)
        store.curves.add(
            run, [{"step": 1, "val_loss": loss, "val_bpb": loss / 2}, {"step": 2, "accuracy": 1 / loss}]
        )
    return ids


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ([], "cba"),
        (["--where", "optimizer.lr>1e-3"], "ca"),
        (["--where", "train.micro_batch_size>1"], "a"),  # `auto` is no number
        (["--where", "train.micro_batch_size=auto", "--where", "checkpoint.best=true"], "b"),
        (["--where", "val_loss!=2"], "cb"),
        (["--where", "val_loss=null"], "c"),
        (["--where", "val_bpb<1.2"], "a"),
        (["--where", "parameters>10k", "--where", "model.config.rope_theta=500"], "b"),
        (["--where", "data.sources.0.path=*corpus.txt", "--sort", "optimizer.lr"], "bca"),
        (["--sort", "-val_loss"], "bac"),
        (["--sort", "accuracy", "--limit", "1"], "b"),
        (["--tag", "base", "--tag", "paper"], "a"),
        (["--project", "o*"], "c"),
        (["--search", "überFIT"], "b"),
        (["--since", "1h", "--until", time.strftime("%Y-%m-%d", time.localtime(time.time() + 3600))], "cba"),
        (["--until", "2020-01-01"], ""),
        (["--where", f"name={HOSTILE}"], ""),
    ],
)
def test_ls_filters_and_sorts(runs, cli, options, names):
    assert "".join(run["name"] for run in json.loads(cli("ls", *options, "--json").out)) == names


def test_ls_shows_the_columns_that_it_is_given_or_went_by(runs, cli):
    rows = list(
        csv.reader(cli("ls", "--columns", "optimizer.lr,tags,checkpoint.best", "--csv").out.splitlines())
    )
    assert rows[0] == ["id", "name", "optimizer.lr", "tags", "checkpoint.best"]
    assert rows[3] == [runs[0], "a", "0.01", "base, paper", "True"]
    assert cli("ls", "--where", "optimizer.lr>5e-3").out.split("\n")[0].split()[-3:] == [
        "project",
        "tags",
        "optimizer.lr",
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--where", "lr_>1"], "Did you mean"),
        (["--sort", "batch_size"], 'Did you mean "train.batch_size"'),
        (["--columns", "model.config.a')--"], "is no column"),
        (["--where", "optimizer.lr"], "a condition is"),
        (["--where", "optimizer.lr>big"], "takes a number"),
        (["--since", "last week"], "takes a date"),
    ],
)
def test_a_bad_search_is_refused_with_its_cause(runs, cli, options, cause):
    assert cause in cli("ls", *options, code=2).err


def test_labels_change_stay_text_and_are_the_owners_to_change(runs, cli, api, as_user, nobody, store):
    for arguments in (
        ("tag", "a", "b", HOSTILE),
        ("tag", "a", "base", "--remove"),
        ("note", "a", HOSTILE),
        ("project", "a", ""),
    ):
        cli(*arguments)
    cli("rename", "a", HOSTILE)
    run = json.loads(cli("show", HOSTILE, "--json").out)
    assert (run["id"], run["tags"], run["note"], run["project"]) == (
        runs[0],
        ["paper", HOSTILE],
        HOSTILE,
        None,
    )
    (row,) = csv.DictReader(
        cli("ls", "--tag", HOSTILE, "--name", HOSTILE, "--columns", "note", "--csv").out.splitlines()
    )
    assert row["name"] == row["note"] == f"'{HOSTILE}"
    assert (
        "nothing" in cli("tag", "b", "nothing", "late", code=2).err
        and "late" not in store.views.get(runs[1]).tags
    )
    assert as_user("eve").patch(f"/runs/{runs[0]}", json={"note": "mine"}).status_code == 403
    assert api.patch(f"/runs/{runs[0]}", json={"add_tags": list(map(str, range(50)))}).status_code == 400

    store.publications.note_published(runs[0], HubRepo("https://huggingface.co/lab/secret", True, 20))
    api.patch("/settings", json={"public_queue": True})
    assert [(each["note"], each["hub_url"]) for each in nobody.get("/runs").json()] == [(None, None)] * 3


def test_pasted_yaml_becomes_members_and_a_fault_names_its_line(api):
    text = "name: x\ndata: {sources: [a.txt]}\ntrain:\n  steps: 10\n"
    members = api.post("/specs", json={"text": text, "vary": ["optimizer.lr=1e-3,1e-2"], "seeds": 2}).json()
    assert [(m["spec"]["optimizer"]["lr"], m["spec"]["train"]["seed"]) for m in members] == [
        (1e-3, 0),
        (1e-3, 1),
        (1e-2, 0),
        (1e-2, 1),
    ]
    assert members[3]["spec"]["name"] == "x-lr=0.01,seed=1"
    assert (
        api.post("/specs", json={"text": text + "  stepz: 1"})
        .json()["error"]
        .startswith("line:5: unknown key")
    )
