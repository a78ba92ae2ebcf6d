"""Only stored runs and their forks read data by version 1. No user chooses it, or is handed the key."""

import json
from contextlib import closing

import pytest

from raytrain.control.models.exports import open_publication
from raytrain.control.models.forks import Parent, resolve_fork
from raytrain.data.loading.plans import DataPlan, PlannedSource
from raytrain.errors import SpecError
from raytrain.home import Home
from raytrain.spec import Spec, load_spec
from raytrain.spec.traits import keys_of
from raytrain.store import Store
from raytrain.types.status import ClusterView, MachineType
from tests.release.stored import RELEASES, unpacked
from tests.release.test_stored import api_of
from tests.support.samples import tiny_spec

REFUSAL = "preparation: this key is no longer supported"


@pytest.fixture
def old_home(tmp_path):
    """The home of release 0.1.0, whose runs read their data by version 1."""
    return Home(unpacked(RELEASES[0], tmp_path) / "home")


@pytest.fixture
def old_store(old_home):
    store = Store(old_home.store_file)
    store.cluster.set_view(ClusterView(machine_types=[MachineType(4, 0, None, None, 1)]))
    return store


@pytest.fixture
def old_api(old_home, old_store, monkeypatch):
    # Its specs name files by where the home was when it was made.
    monkeypatch.setattr("raytrain.control.runs.submissions.check_local_files", lambda *_: None)
    return api_of(old_home)


def fork_of(api, run):
    spec = api.get(f"/runs/{run}/spec").json()
    spec["checkpoint"]["from"] = run
    spec["train"]["steps"] += 100
    answer = api.post("/runs", json={"spec": spec | {"name": "fork"}})
    assert answer.status_code == 201, answer.text
    return answer.json()


def versions_in(spec):
    return [source.get("preparation") for source in spec["data"]["sources"]]


def test_a_file_with_the_key_is_refused_at_its_line(tmp_path):
    path = tmp_path / "spec.yaml"
    path.write_text("train: {steps: 1}\ndata:\n  sources:\n    - path: a.txt\n      preparation: 2\n")
    with pytest.raises(SpecError, match=rf"spec\.yaml:5: .*{REFUSAL}"):
        load_spec(path)


@pytest.mark.parametrize("route", ["/runs", "/plan", "/plan/spec", "/plan/outlook", "/preview"])
@pytest.mark.parametrize("section", ["sources", "validation", "test"])
def test_the_service_refuses_the_key(api, values, route, section):
    values["data"][section] = [{"path": values["data"]["sources"][0], "preparation": 1}]
    answer = api.post(route, json={"spec": values})
    assert answer.status_code == 400
    assert REFUSAL in answer.text


def test_a_sweep_and_an_evaluation_refuse_the_key(api, values):
    source = {"path": values["data"]["sources"][0], "preparation": 1}
    evaluation = {"models": [{"name": "a/b"}], "tasks": [source]}
    assert REFUSAL in api.post("/evaluations", json={"spec": evaluation}).text
    values["data"]["sources"] = [source]
    sweep = {"name": "sweep", "members": [{"overrides": {}, "spec": values, "written": values}]}
    assert REFUSAL in api.post("/sweeps", json=sweep).text


def test_the_schema_and_the_list_of_keys_leave_it_out():
    assert "preparation" not in json.dumps(Spec.model_json_schema())
    assert not [key for key in keys_of(Spec) if "preparation" in key]


def test_a_rerun_of_an_old_run_reads_by_the_newest_rules_and_says_so(old_api, old_store):
    changes = old_api.get("/runs/whole/changes").json()
    assert [change["kind"] for change in changes if "newest rules" in change["message"]] == ["versions"]
    rerun = old_api.post("/runs", json={"spec": old_api.get("/runs/whole/recipe").json()})
    assert versions_in(old_store.runs.spec(rerun.json()["id"])) == [None]


def test_a_fork_of_an_old_run_keeps_its_rules_and_hands_out_specs_that_are_accepted(old_api, old_store):
    fork = fork_of(old_api, "whole")
    assert versions_in(old_store.runs.spec(fork["id"])) == [1]
    assert versions_in(fork["spec"]) == [None]
    for route in ("spec", "spec?written=true", "recipe"):
        spec = old_api.get(f"/runs/{fork['id']}/{route}").json()
        assert versions_in(old_api.post("/plan/spec", json={"spec": spec}).json()) == [None]
        again = old_api.post("/runs", json={"spec": spec}).json()
        assert versions_in(old_store.runs.spec(again["id"])) == [1]


def test_the_rerun_of_a_fork_reports_no_change_of_rules(old_api, old_store):
    fork = fork_of(old_api, "whole")["id"]
    plan = old_store.runs.data_plan(old_store.runs.resolve("whole"))
    (request,) = old_store.tokens.open_requests()
    old_store.tokens.pin(request, old_store.runs.spec(fork), DataPlan.from_json(plan), {}, [])
    changes = old_api.get(f"/runs/{fork}/changes")
    assert changes.status_code == 200
    assert "newest rules" not in changes.text


def test_a_stored_spec_with_the_key_loads_and_is_published_without_it(old_home, old_store):
    run = old_store.runs.resolve("whole")
    spec = old_store.runs.spec(run)
    spec["data"]["sources"][0]["preparation"] = 1
    old_store.runs.set_spec(run, spec)
    with closing(open_publication(old_home, old_store, run)) as export:
        assert b"preparation" not in export.files["README.md"].read()
        assert versions_in(json.load(export.files["provenance.json"])["spec"]) == [None]


def parent_with(spec, *versions):
    planned = [PlannedSource("old", "key", "recipe", None, 0, False, preparation=each) for each in versions]
    return Parent("run", 10, spec, spec, DataPlan("tokenizer", 256, tuple(planned[:1]), tuple(planned[1:])))


def test_sources_of_one_name_in_two_sections_each_keep_their_own_rules():
    spec = tiny_spec("old", overrides=["data.validation=[other/old]"])
    fork = resolve_fork(spec.model_copy(deep=True), parent_with(spec, 1, 2))
    assert fork.data.sources[0].preparation == 1
    assert fork.data.validation[0].preparation == 2


def test_a_fork_is_told_how_to_use_a_key_that_the_old_rules_lack():
    spec = tiny_spec("old")
    with pytest.raises(SpecError, match="Give the source another name"):
        resolve_fork(tiny_spec({"path": "old", "encoding": "utf-16"}), parent_with(spec, 1))
