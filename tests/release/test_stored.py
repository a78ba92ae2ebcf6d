"""What a release stored opens whole in this one, and what a later one stored is left alone."""

import json
import sqlite3
from contextlib import closing

import pytest
from fastapi.testclient import TestClient

from raytrain.archive.restoring import connect
from raytrain.errors import NewerFormat
from raytrain.home import Home
from raytrain.runtime.service import launcher
from raytrain.server.app import create_app
from tests.release.stored import RECIPE, RELEASES, TOKEN, answers_of, unpacked
from tests.support.service import Service


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def stored(request, tmp_path):
    return unpacked(request.param, tmp_path)


def api_of(home, token=None):
    home.create()
    headers = {"Authorization": f"Bearer {token or home.token}"}
    return TestClient(create_app(home), "http://test/api/v1", headers=headers)


def answers_then(stored):
    answers = json.loads((stored / "answers.json").read_text())
    answers["/settings"]["share_processes"] = True  # Nobody set it, and 0.1.0 had another default.
    return answers


def cut_to(old, new):
    """Without the fields that have been added since."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: cut_to(old[key], new[key]) for key in old.keys() & new.keys()}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(cut_to, old, new))
    return new


def contents(folder):
    is_passing = ("-shm", "-wal", ".lock", "token")
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.endswith(is_passing))
    return {path: path.read_bytes() for path in files}


def test_there_is_a_fixture():
    assert RELEASES


def test_a_home_says_all_that_it_said(stored):
    expected, api = answers_then(stored), api_of(home := Home(stored / "home"))
    assert cut_to(expected, answers_of(lambda path: api.get(path).content)) == expected
    assert api_of(home, TOKEN).get("/session").json()["name"] == "member"


def test_an_archive_fills_an_empty_home(stored):
    expected, api = answers_then(stored), api_of(home := Home(stored / "empty"))
    connect(home, str(stored / "archive"))
    answers = answers_of(lambda path: api.get(path).content)
    del expected["/cache"]
    for line in (line for path in expected if path.endswith("/logs") for line in expected[path]):
        del line["id"]
    moved = json.dumps(answers).replace(str(home.bundles), "/tmp/raytrain-fixture/home/uploads/named")
    assert cut_to(expected, json.loads(moved)) == expected
    assert api_of(home, TOKEN).get("/session").json()["name"] == "member"


@pytest.mark.long
def test_a_paused_run_goes_on_from_its_checkpoint_and_its_fork_finds_the_cache(stored):
    with Service(stored) as service:
        client = service.up("--archive", stored / "archive").client
        (before,), step = client.cache(), client.resume("paused").step
        whole, resumed = (
            [record["loss"] for record in service.result(run)[0]] for run in ("whole", "paused")
        )
        assert client.show("paused").history[-1].first_step == step > 0
        assert resumed == pytest.approx(whole, abs=2e-3)  # another processor rounds otherwise
        service.finish(service.submit(*RECIPE, "checkpoint.from=whole", "train.steps=601"))
        (after,) = client.cache()
        assert (after.hits, after.shards_built) == (before.hits + 1, before.shards_built)


@pytest.mark.parametrize("path", ["home/store.db", "home/cache/index.db", "archive/raytrain-archive.json"])
def test_up_refuses_a_newer_store_cache_or_archive_untouched(stored, path):
    home = Home(stored / "home")
    if path.endswith(".db"):
        with closing(sqlite3.connect(stored / path)) as database:
            database.execute("PRAGMA user_version = 999")
    else:
        (stored / path).write_text('{"version": 999}')
    before = contents(stored)
    with pytest.raises(NewerFormat, match="format 999"):
        launcher.start(home, launcher.Options(archive=str(stored / "archive")))
    assert contents(stored) == before


@pytest.mark.parametrize("pattern", ["runs/*/checkpoints/*/manifest.json", "tokenizers/*/raytrain.json"])
def test_a_newer_checkpoint_or_tokenizer_is_refused_untouched(stored, pattern):
    home = Home(stored / "home")
    for path in home.root.glob(pattern):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 999}))
    before, api = contents(home.runs) | contents(home.tokenizers), api_of(home)
    assert "newer raytrain" in api.get("/runs/whole/model").json()["error"]
    api.post("/gc", json={"keep_days": 0})
    assert before.items() <= (contents(home.runs) | contents(home.tokenizers)).items()
