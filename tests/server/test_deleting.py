"""`gc`, `rm` and the archive delete a copy only when a sound one stays, or when the user meant just that."""

import io
import shutil
import sys
from pathlib import Path

import pytest

from raytrain.archive.object_store import ObjectStore
from raytrain.control.runs import dependencies
from raytrain.control.upkeep.gc import Collector
from raytrain.home import Home, Service
from raytrain.runtime.service import launcher
from raytrain.store import Store
from tests.support.homes import HARMS, finish, flip_a_byte, model_of, save, start
from tests.support.samples import tiny_values

WEIGHTS = "checkpoints/step-00000020/model.safetensors"


@pytest.fixture
def run(home, store, submit):
    return finish(home, store, submit())


@pytest.fixture
def collect(api):
    return lambda: [each["what"] for each in api.post("/gc", json={"keep_days": 0}).json()]


@pytest.fixture
def sweep(api, home, store, values):
    members = [
        {"overrides": {"train.seed": n}, "spec": values | {"train": {"steps": 20, "seed": n}}} for n in (0, 1)
    ]
    answer = api.post("/sweeps", json={"name": "seeds", "members": members})
    assert answer.status_code == 201, answer.text
    return [finish(home, store, member["id"]) for member in answer.json()["runs"]]


def ids_in(api):
    return {run["id"] for run in api.get("/runs").json()}


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "manifest.json"])
def test_gc_keeps_the_older_checkpoint_while_the_newest_is_damaged(api, home, run, collect, name):
    flip_a_byte((home.runs / run / WEIGHTS).with_name(name))
    assert collect() == []
    assert model_of(api, run, step=10)["model.safetensors"].endswith(b"at 10")


def test_gc_keeps_every_checkpoint_while_the_last_is_missing(home, store, submit, collect):
    run = finish(home, store, submit(checkpoint={"keep": 3}), (5, 10, 20))
    shutil.rmtree((home.runs / run / WEIGHTS).parent)
    assert collect() == []


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("pattern", [WEIGHTS, "checkpoints/*20/manifest.json", "entry-*", "store-*"])
def test_gc_keeps_the_homes_copy_while_the_archives_is_damaged_and_that_is_sent_again(
    api, run, send, archive, collect, restore, harm, pattern
):
    model = model_of(api, run)
    send()
    (path,) = (archive / "runs" / run).glob(pattern)
    harm(path)
    assert collect() == ["the older checkpoint of step 10"]
    assert model_of(api, run) == model
    send()
    assert collect() == ["the checkpoint of step 20, which stays in the archive"]
    assert model_of(restore()[2], run) == model


def test_gc_keeps_a_model_whose_archived_copy_is_damaged_even_by_a_byte(api, run, send, archive, collect):
    model = model_of(api, run)
    send()
    flip_a_byte(archive / "runs" / run / WEIGHTS)
    collect()
    assert model_of(api, run) == model


@pytest.mark.parametrize(
    "harm",
    [
        lambda folder: shutil.rmtree(folder),
        lambda folder: (folder / "manifest.json").write_text("{"),
        lambda folder: (folder / "model.safetensors").write_text("other bytes"),
    ],
)
def test_damage_in_the_home_never_reaches_the_archives_copy(api, home, store, run, send, restore, harm):
    model = model_of(api, run)
    send()
    harm((home.runs / run / WEIGHTS).parent)
    api.patch(f"/runs/{run}", json={"add_tags": ["seen"]})
    for _ in range(2):  # A repair is an event, which the second time sends.
        send()
    assert not store.archiving.pending()
    assert model_of(restore()[2], run) == model


def test_the_archive_keeps_an_older_checkpoint_until_a_newer_one_is_there_whole(
    home, store, submit, send, archive
):
    attempt = start(home, store, run := submit(checkpoint={"keep": 1}))
    save(home, store, attempt, 10)
    send()
    save(home, store, attempt, 20)
    flip_a_byte(home.runs / run / WEIGHTS)
    send()
    assert [path.parent.name for path in archive.rglob("model.safetensors")] == ["step-00000010"]
    assert "is not whole in the archive" in store.history.events(run)[-1].message
    save(home, store, attempt, 30)
    send()
    assert [path.name for path in archive.glob("runs/*/checkpoints/*")] == ["step-00000030"]


def test_an_upload_that_the_archive_garbles_replaces_nothing(home, store, submit, send, restore, monkeypatch):
    attempt = start(home, store, run := submit())
    save(home, store, attempt, 10)
    send()
    save(home, store, attempt, 20)
    put = ObjectStore.put

    def garbling(objects, path, content):
        stored = put(objects, path, content)
        if path.endswith("model.safetensors"):
            put(objects, path, io.BytesIO(b"x" * stored.size))
        return stored

    monkeypatch.setattr(ObjectStore, "put", garbling)
    send()
    assert model_of(restore()[2], run)["model.safetensors"].endswith(b"at 10")
    assert "does not match its checksum" in store.archiving.state().trouble


def test_the_archive_loses_no_file_that_this_home_did_not_write(api, run, send, archive):
    send()
    (notes := archive / "runs" / run / "notes.txt").write_text("somebody's own")
    api.delete(f"/runs/{run}")
    send()
    assert list((archive / "runs").rglob("*.*")) == [notes]


def test_rm_takes_no_start_of_an_id_that_could_be_a_word(api, home, store, submit, cli, monkeypatch):
    runs = []
    for run_id in ("e35df64c", "decade12"):
        monkeypatch.setattr(type(store.runs), "new_id", lambda _, run_id=run_id: run_id)
        runs.append(finish(home, store, submit(name=f"run {run_id}")))
    for word in ("e3", "e35df", "decade"):
        assert "at least 6 characters with a digit" in cli("rm", word, code=2).err
        assert api.delete(f"/runs/{word}").status_code == 404
    assert ids_in(api) == set(runs)
    assert "e35df64c (run e35df64c)" in cli("rm", "e35df6").out
    cli("rm", "run decade12")
    assert ids_in(api) == set()


def test_rm_takes_no_name_that_several_runs_have(api, home, store, submit, cli):
    runs = {finish(home, store, submit()) for _ in range(2)}
    refusal = cli("rm", "tiny", code=2).err
    assert all(run in refusal for run in runs)
    assert ids_in(api) == runs


def test_a_members_rm_means_their_own_run_of_that_name(api, home, store, run, values, as_user, upload):
    ann = as_user("ann")
    spec = values | {"data": {"sources": [upload(ann, {"a.txt": b"words"})], "tokenizer": "bytes"}}
    own = finish(home, store, ann.post("/runs", json={"spec": spec}).json()["id"])
    assert ann.post("/plan/removal", json={"runs": [run]}).status_code == 403
    assert [each["run"] for each in ann.post("/plan/removal", json={"runs": ["tiny"]}).json()] == [own]


def test_rm_of_a_sweep_names_its_runs_and_needs_a_yes(api, sweep, cli):
    refusal = cli("rm", "seeds", code=2).err
    assert all(member in refusal for member in sweep)
    assert "that removes 2 runs for good: add --yes" in refusal
    assert ids_in(api) == set(sweep)
    cli("rm", "seeds", "--yes")
    assert ids_in(api) == set()


@pytest.mark.parametrize(("answer", "code"), [("y", 0), ("n", 1), ("", 1)])
def test_rm_of_an_archived_run_asks_at_a_terminal(api, run, send, cli, monkeypatch, answer, code):
    send()
    terminal = io.StringIO(f"{answer}\n")
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", terminal)
    asked = cli("rm", run, code=code).err
    assert f"{run} (tiny): the run, with its model and its history, here and in the archive" in asked
    assert ids_in(api) == ({run} if code else set())


def test_a_run_still_starts_when_one_that_it_follows_has_succeeded_and_been_removed(
    api, home, store, submit, values
):
    first, second = submit(), submit()
    follower = api.post("/runs", json={"spec": values, "after": [first, second]}).json()["id"]
    finish(home, store, first)
    api.delete(f"/runs/{first}")
    dependencies.advance(store)
    assert api.get(f"/runs/{follower}").json()["state"] == "preparing"
    assert follower in store.dependencies.blocked()
    api.post(f"/runs/{follower}/cancel")
    finish(home, store, second)
    api.delete(f"/runs/{second}")
    assert api.post(f"/runs/{follower}/retry").json()["state"] == "preparing"
    assert [order.id for order in store.tokens.open_requests()] == [follower]


def test_a_run_fails_when_one_that_it_follows_is_removed_without_having_succeeded(api, store, submit, values):
    first = submit()
    follower = api.post("/runs", json={"spec": values, "after": [first]}).json()["id"]
    api.post(f"/runs/{first}/cancel")
    api.delete(f"/runs/{first}")
    dependencies.advance(store)
    assert api.get(f"/runs/{follower}").json()["reason"] == f"it waited for run {first}, which was removed"


def test_a_moved_home_keeps_and_finds_the_uploads_of_its_waiting_runs(
    home, store, as_user, upload, tmp_path, monkeypatch
):
    ann = as_user("ann")
    run = ann.post("/runs", json={"spec": tiny_values(upload(ann, {"a.txt": b"words"}))}).json()["id"]
    home.note_service(Service("http://127.0.0.1:1", 1, "mark", str(home.root), vars(launcher.Options())))
    with store.transaction():  # No write is under way while it is copied.
        moved = Home(shutil.copytree(home.root, tmp_path / "moved", symlinks=True))
    shutil.rmtree(home.root)
    moved_store = Store(moved.store_file)
    assert Collector(moved, moved_store, 0, None).collect(dry_run=False) == []
    monkeypatch.setattr(launcher, "_spawn", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        launcher.start(moved)
    source = Path(moved_store.runs.spec(run)["data"]["sources"][0]["path"])
    assert (source / "a.txt").read_text() == "words"
