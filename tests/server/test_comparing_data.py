"""Comparisons of runs whose data, metrics or lengths differ. Their scores are made up."""

import csv
import hashlib
import json

import pytest

from raytrain.experiments.halving import HALVED
from raytrain.spec import load_spec
from raytrain.store.attempts import Report
from raytrain.store.tokens import PrepareRequest
from raytrain.types.lifecycle import Trigger
from raytrain.types.runs import Outcome, Slot
from raytrain.types.scores import Measured, Score
from raytrain_cli.connect import client
from tests.support.local_cache import cache_of
from tests.support.samples import tiny_values, write_corpus


@pytest.fixture
def files(tmp_path):
    (tmp_path / "train").mkdir()
    names = {"a": "train/a.txt", "b": "train/b.txt", "validation": "val.txt", "test": "test.txt"}
    return {key: write_corpus(tmp_path / name, 20, seed) for seed, (key, name) in enumerate(names.items())}


@pytest.fixture
def trained(api, home, store, files):
    cache = cache_of(home, store)
    values = tiny_values(files["a"].parent)
    values["data"] |= {"validation": [str(files["validation"])], "test": [str(files["test"])]}

    def train(*overrides, loss=3.0, test_loss=4.0, halved_at=None):
        spec = load_spec(values, overrides).spec
        run_id = api.post("/runs", json={"spec": spec.to_json()}).json()["id"]
        pinned = cache.pin(spec)
        request = PrepareRequest(run_id, True, False, 0, 0, None)
        recipes = {recipe.id: recipe for recipe in pinned.recipes}
        store.tokens.pin(request, pinned.spec.to_json(), pinned.plan, recipes, [])
        store.runs.transition(run_id, Trigger.READY, None)
        attempt = store.attempts.start(run_id, "worker", [Slot("node", 1)], "here")
        step = halved_at or spec.last_step
        record = {"step": step, "tokens": 128 * step, "loss": 3.0, "val_loss": loss, "test_loss": test_loss}
        store.attempts.report(attempt, Report(1, step, 1, [record]))
        store.attempts.close(attempt, Outcome.FINISHED, None, 0)
        if halved_at:
            store.runs.transition(run_id, Trigger.END_EARLY, f"{HALVED} at step {step}")
        else:
            store.runs.transition(run_id, Trigger.SUCCEED, None)
        return run_id

    return train


def hash_of(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()[:24]


def sweep_of(store, members, halving=False):
    sweep_id = store.sweeps.create("sweep", "ann", halving, None)
    for run_id, overrides in members.items():
        store.sweeps.add_member(sweep_id, run_id, overrides)
    return sweep_id


def add_score(store, run_id, digest, accuracy):
    score = Score(
        task="quiz", label="quiz", count=4, truncated=0, metrics={"acc": accuracy}, intervals={}, chance={}
    )
    store.scores.add_to_run(run_id, 20, digest, None, Measured(score, b""))


def test_an_edited_validation_file_gives_two_rows_and_is_named(trained, files, store, cli, as_user):
    first = trained(loss=3.25)
    before = hash_of(files["validation"])
    after = hash_of(write_corpus(files["validation"], 20, seed=9))
    second = trained(loss=5.75)
    cause = f"file {files['validation']} differs, with the hash {before} in {first}, {after} in {second}"

    compared = client().compare(first, second)
    assert [(row.score, row.settings) for row in compared.rows] == [
        (3.25, {"data.validation.0.content": before}),
        (5.75, {"data.validation.0.content": after}),
    ]
    assert compared.verdict.kind == "refused"
    assert cause in compared.verdict.message
    assert cause in client().fit(first, second).refusal
    sweep = sweep_of(store, {first: {}, second: {}})
    assert cause in cli("show", sweep).out

    other = as_user("bob")
    seen = other.get("/comparison", params={"run": sweep})
    assert [row["score"] for row in seen.json()["rows"]] == [3.25, 5.75]
    for text in (
        seen.text,
        other.get(f"/sweeps/{sweep}").text,
        other.get("/fit", params={"run": sweep}).text,
    ):
        assert "val.txt" not in text
        assert before not in text


def test_an_edited_test_file_gives_two_rows_that_only_the_validation_ranks(trained, files):
    first = trained(loss=3.5, test_loss=1.0)
    after = hash_of(write_corpus(files["test"], 20, seed=9))
    second = trained(loss=3.0, test_loss=2.0)

    compared = client().compare(first, second, metric=["val_loss", "test_loss"])
    assert [(row.runs, row.scores["test_loss"].score) for row in compared.rows] == [
        ([second], 2),
        ([first], 1),
    ]
    assert f"The test file {files['test']} differs" in compared.notes[0]
    assert "cannot be compared in test loss" in compared.notes[1]
    refused = client().compare(first, second, metric="test_loss")
    assert refused.verdict.kind == "refused"
    assert f"{after} in {second}" in refused.verdict.message
    assert [row.score for row in refused.rows] == [1, 2]


def test_an_edited_file_of_a_training_folder_is_named_with_the_provenances_hash(trained, files):
    first = trained()
    write_corpus(files["b"], 20, seed=9)
    second = trained()
    compared = client().compare(first, second)
    hashes = [client().provenance(run).sources[0].hash[:24] for run in (first, second)]
    assert [row.settings["data.sources.0.content"] for row in compared.rows] == hashes
    assert f"The training source {files['b'].parent} differs in b.txt, with the hash" in compared.notes[0]


def test_seeds_that_were_scored_on_an_edited_task_are_not_one_row(trained, store):
    runs = [trained(f"train.seed={seed}") for seed in range(3)]
    add_score(store, runs[0], "a" * 24, 0.25)
    add_score(store, runs[1], "a" * 24, 0.75)
    assert len(client().compare(*runs).rows) == 1
    add_score(store, runs[2], "b" * 24, 1.0)
    compared = client().compare(*runs, metric="acc")
    assert [(row.runs, row.score) for row in compared.rows] == [(runs[:2], 0.5), (runs[2:], 1.0)]
    assert "different items: the task quiz differs" in compared.verdict.message


def test_a_refusal_names_the_setting_that_chose_other_text(trained):
    plain = trained()
    shared = trained("data.validation=0.1")
    for first, changes, cause in (
        (plain, ["data.validation_bytes=500"], "data.validation_bytes is 1,000,000 in"),
        (plain, ["train.eval_batches=2"], "train.eval_batches is unset in"),
        (plain, ["data.validation=0.1"], "holds out 10% of"),
        (plain, ["data.validation.0.documents=line"], "is the same, but they read it with different keys"),
        (shared, ["data.validation=0.2"], "the share data.validation is 10% in"),
    ):
        assert cause in client().compare(first, trained(*changes)).verdict.message


def test_each_metric_is_a_column_and_the_first_ranks(trained, cli):
    low = trained("optimizer.lr=0.001", loss=3.0, test_loss=6.0)
    high = trained("optimizer.lr=0.002", loss=4.0, test_loss=5.0)
    command = ("compare", low, high, "--metric", "test_loss", "--metric", "val_loss")

    answer = json.loads(cli(*command, "--json").out)
    assert answer["measures"] == ["test_loss", "val_loss"]
    assert [(row["score"], row["scores"]["val_loss"]["score"]) for row in answer["rows"]] == [(5, 4), (6, 3)]
    header, best, *_ = cli(*command).out.splitlines()
    assert header.index("test_loss") < header.index("val_loss")
    assert best.index("5.0000") < best.index("4.0000")
    rows = csv.DictReader(cli(*command, "--format", "csv").out.splitlines())
    assert [(row["mean"], row["val_loss mean"]) for row in rows] == [("5.0", "4.0"), ("6.0", "3.0")]
    assert "| 5.0000 | 4.0000 |" in cli(*command, "--format", "markdown").out
    assert "5.0000 & 4.0000" in cli(*command, "--format", "latex").out
    assert '"nothing" is not known' in cli(*command, "--metric", "nothing", code=2).err
    assert "one --metric" in cli("sweep", "spec.yaml", *command[3:], code=2).err


def test_a_halving_sweeps_verdict_names_its_winner_whatever_ranks_the_rows(trained, store):
    winner = trained("optimizer.lr=0.001", loss=3.0, test_loss=6.0)
    loser = trained("optimizer.lr=0.002", loss=4.0, test_loss=5.0, halved_at=5)
    sweep = sweep_of(store, {loser: {"optimizer.lr": 0.002}, winner: {"optimizer.lr": 0.001}}, halving=True)
    assert client().compare(sweep).verdict.message == (
        "optimizer.lr=0.001 won the halving, and its validation loss is 3.0000. "
        "Halving stopped optimizer.lr=0.002 after 640 tokens."
    )
    assert client().compare(sweep, metric="test_loss").verdict.winner == "optimizer.lr=0.001"


def test_a_sweep_says_that_its_members_are_of_unequal_length(trained, store, cli):
    members = {trained(f"train.steps={steps}", loss=9 / steps): {"train.steps": steps} for steps in (10, 20)}
    sweep = sweep_of(store, members)
    assert "of unequal length: 1,280 to 2,560 tokens" in cli("show", sweep).out
    assert "2,560 tokens for train.steps=20; 1,280" in cli("compare", sweep, "--format", "csv").err


@pytest.mark.parametrize("change", ["data.validation_bytes=500", "train.eval_batches=2"])
def test_halving_is_refused_where_members_would_be_scored_on_other_text(api, values, change):
    members = [{"overrides": {}, "spec": load_spec(values, each).spec.to_json()} for each in ([], [change])]
    answer = api.post("/sweeps/plan", json={"name": "sweep", "halving": True, "members": members})
    assert answer.status_code == 400
    assert change.partition("=")[0] in answer.text
