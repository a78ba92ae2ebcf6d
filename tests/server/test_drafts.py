"""Copies, reruns, forks and their sweeps: the service's rules, as every client gets them."""

import pytest

from raytrain import BadInput, Client
from raytrain.spec import parse_spec
from raytrain.training.optim.schedules import learning_rate
from tests.support.homes import finish, finish_with_its_data
from tests.support.samples import write_corpus
from tests.support.serving import served

LONGER = "train.steps=40"


@pytest.fixture
def client(home, store):
    return Client(served(home), home.token)


@pytest.fixture
def parent(client, home, store, values):
    return finish(home, store, client.submit(values, ["optimizer.lr=0.01", "tags=[old]"]).id)


def rates(spec):
    return spec["optimizer"]["lr"], spec["schedule"]["min_lr"]


@pytest.mark.parametrize("key", ["min_lr", "decay_to"])
def test_a_floor_above_the_peak_is_refused(api, values, key):
    spec = values | {"optimizer": {"lr": 1e-4}, "schedule": {key: 1e-3}}
    refusal = api.post("/runs", json={"spec": spec}).json()
    assert f"schedule.{key}: 0.001 is above optimizer.lr, 0.0001" in refusal.get("error", "")


def test_no_fork_trains_above_the_rate_that_was_asked_for(client, parent):
    sweep = client.sweep_from(parent, ["optimizer.lr=1e-4,1e-5"], [LONGER], start_as="fork", at=10)
    forks = [
        client.fork(parent, [LONGER, "optimizer.lr=1e-4"]),
        *map(client.show, [run.id for run in sweep.runs]),
    ]
    assert [rates(fork.spec) for fork in forks] == [(1e-4, 1e-5), (1e-4, 1e-5), (1e-5, 1e-6)]
    assert [fork.parent_step for fork in forks] == [20, 10, 10]
    for spec in (parse_spec(fork.spec) for fork in forks):
        assert max(learning_rate(spec, step) for step in range(1, 41)) == spec.optimizer.lr


def test_a_floor_that_the_user_gives_stays_even_if_it_is_the_old_one(client, parent, values):
    given = ["optimizer.lr=0.002", "schedule.min_lr=0.001"]
    assert rates(client.fork(parent, [LONGER, *given]).spec) == (0.002, 0.001)
    written = client.submit(values, given).id
    assert rates(client.rerun(written, ["optimizer.lr=0.004"]).spec) == (0.004, 0.001)
    with pytest.raises(BadInput, match="is above optimizer"):
        client.rerun(written, ["optimizer.lr=1e-4"])


def test_a_forks_rerun_goes_on_from_its_parent_and_its_copy_from_the_start(
    as_user, home, store, values, upload
):
    ann = as_user("ann")
    values["data"]["sources"] = [f"{upload(ann, {'a.txt': 'Some text.'})}/a.txt"]
    parent = finish(home, store, ann.post("/runs", json={"spec": values}).json()["id"])

    def start(run, start_as, *changes, user=ann):
        return user.post("/drafts", json={"run": run, "start_as": start_as, "changes": changes}).json()

    fork = start(parent, "fork", LONGER)["run"]["id"]
    rerun, copy = (start(fork, start_as, "optimizer.lr=1e-5")["run"] for start_as in ("rerun", "copy"))
    assert (rerun["parent"], rerun["step"], rates(rerun["spec"])) == (parent, 20, (1e-5, 1e-6))
    assert (copy["parent"], copy["step"], rates(copy["spec"])) == (None, 0, (1e-5, 1e-6))

    ben = as_user("ben")
    assert "only from their own" in start(parent, "fork", LONGER, user=ben)["error"]
    assert "are ann's own" in start(parent, "copy", user=ben)["error"]


def test_a_fork_has_its_parents_present_tags_and_none_of_its_note(client, parent):
    client.label(parent, add_tags=["new"], remove_tags=["old"], note="About the parent")
    fork = client.fork(parent, [LONGER])
    assert (fork.name, fork.tags, fork.note) == ("tiny-fork", ["new"], None)


def test_changed_data_is_refused_for_every_copy_rerun_and_sweep(api, home, store, submit, values, tmp_path):
    run = finish_with_its_data(home, store, submit())
    write_corpus(tmp_path / "corpus.txt", 10, seed=1)
    for draft in ({"start_as": "copy"}, {"start_as": "rerun"}, {"seeds": 2}):
        refusal = api.post("/drafts", json={"run": run} | draft)
        assert "corpus.txt has changed" in refusal.json()["error"]
        assert api.post("/drafts", json={"run": run, "allow_changed_data": True} | draft).status_code == 201


def test_only_the_files_that_a_change_names_are_taken_from_the_clients_machine(
    client, parent, values, tmp_path, monkeypatch
):
    for seed, name in enumerate(("a", "b"), start=1):
        (tmp_path / name).mkdir()
        write_corpus(tmp_path / name / "data.txt", 10, seed)
    monkeypatch.chdir(tmp_path)
    before = client.show(parent).spec["data"]["sources"]
    sweep = client.sweep_from(parent, ["data.validation=[a/data.txt],[b/data.txt]"])
    for run, name in zip(sweep.runs, ("a", "b"), strict=True):
        data = client.show(run.id).spec["data"]
        assert data["sources"] == before
        assert (tmp_path / data["validation"][0]["path"]).read_text() == (
            tmp_path / name / "data.txt"
        ).read_text()


@pytest.mark.parametrize(
    ("draft", "cause"),
    [
        ({"text": "data: {sources: [a.txt]}\ntrain: {steps: 1}", "run": None}, "does not have a.txt"),
        ({"text": "name: x"}, "either a spec's `text` or a `run`"),
        ({"at": 10}, "only a fork goes on from a step"),
        ({"start_as": "fork", "at": 7}, "no checkpoint of step 7; it has 10, 20"),
        ({"changes": ["optimizer.rl=1"]}, 'override "optimizer.rl=1": unknown key'),
        ({"changes": ["name= "]}, "only white space"),
    ],
)
def test_a_bad_draft_names_its_fault_and_queues_nothing(api, parent, draft, cause):
    assert cause in api.post("/drafts", json={"run": parent} | draft).json()["error"]
    assert len(api.get("/runs").json()) == 1
