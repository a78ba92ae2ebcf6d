"""The archive in a folder, and housekeeping, with no Ray."""

import io
import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from raytrain.archive.object_store import ObjectStore
from raytrain.archive.restoring import connect
from raytrain.control.models.weights import Weights
from raytrain.errors import Outage, RaytrainError
from tests.support.homes import finish, model_of, save, start
from tests.support.samples import tiny_values


def story(api, run):
    lines = [line["text"] for line in api.get(f"/runs/{run}/logs").json()]
    return api.get(f"/runs/{run}").json(), api.get(f"/runs/{run}/metrics").json(), lines


def test_history_and_accounts_come_back_and_weights_on_demand(
    api, home, store, submit, send, restore, as_user
):
    runs = [finish(home, store, submit(checkpoint={"at": [1]}), (1, 10, 20)) for _ in range(3)]
    ann = as_user("ann")
    api.patch("/settings", json={"public_queue": True, "webhook": "https://hooks.example.org/secret"})
    assert api.get("/status").json()["storage"]["pending_runs"] == 3
    send()
    new_home, new_store, new = restore()
    assert [story(new, run) for run in runs] == [story(api, run) for run in runs]
    assert new.get("/runs").json() == api.get("/runs").json() and not list(
        new_home.root.rglob("*.safetensors")
    )
    assert new.get(f"/runs/{runs[0]}/checkpoints").json()["steps"] == [1, 20]
    assert model_of(new, runs[0], step=1) == model_of(api, runs[0], step=1)
    assert len(list(new_home.root.rglob("*.safetensors"))) == 1
    assert new.get("/session", headers=ann.headers).json()["name"] == "ann"
    assert new_store.cluster.settings().public_queue and new_store.cluster.settings().webhook is None
    assert [new.get("/status").json()["storage"][key] for key in ("restored_runs", "pending_runs")] == [3, 0]


def test_an_unfinished_run_comes_back_with_its_uploads_in_another_place(
    home, store, as_user, upload, send, restore
):
    ann = as_user("ann")
    run = ann.post("/runs", json={"spec": tiny_values(upload(ann, {"é/text.txt": b"words"}))}).json()["id"]
    attempt = start(home, store, run)
    for step in (5, 10, 15):
        save(home, store, attempt, step)
        send()
    new_home, new_store, new = restore()
    restored = new.get(f"/runs/{run}").json()
    assert restored["state"] == "preparing" and restored["history"][0]["outcome"] == "interrupted"
    Weights(new_home, new_store).prepare(run)
    source = new_home.root / restored["spec"]["data"]["sources"][0]["path"]
    assert source.is_relative_to(new_home.root) and (source / "é/text.txt").read_text() == "words"
    assert [path.parent.name for path in new_home.root.rglob("optimizer.safetensors")] == ["step-00000015"]


def test_whenever_an_upload_breaks_off_the_entry_before_it_holds(
    home, store, submit, send, restore, archive, monkeypatch
):
    attempt, put = start(home, store, run := submit()), ObjectStore.put
    save(home, store, attempt, 5)
    send()
    save(home, store, attempt, 10)
    seen = []
    for allowed in range(20):
        calls = iter(range(allowed, -1, -1))

        def failing(objects, path, content, calls=calls):
            if not next(calls):
                put(objects, path, io.BytesIO(content.read(7)))  # as S3 may, it keeps what had arrived
                raise Outage("gone")
            return put(objects, path, content)

        with monkeypatch.context() as patch:
            patch.setattr(ObjectStore, "put", failing)
            send()
        copy = shutil.copytree(archive, archive.with_name(f"copy-{allowed}"))  # This home keeps its lease.
        seen.append(model_of(restore(copy)[2], run)["model.safetensors"].decode().rpartition(" ")[2])
        if not store.archiving.pending():
            break
        assert store.archiving.state().trouble == "gone"
    assert seen == ["5"] * (len(seen) - 1) + ["10"] and len(seen) > 3 and not store.archiving.state().trouble


@pytest.mark.parametrize("victim", ["entry-1.json", "store-1.db.gz", "model.safetensors"])
@pytest.mark.parametrize("harm", [lambda data: data[:-3], lambda data: data[:-4] + b"x" + data[-3:]])
def test_a_damaged_entry_is_reported_and_the_rest_restored(
    api, home, store, submit, send, restore, archive, victim, harm
):
    bad, good = (finish(home, store, submit()) for _ in range(2))
    send()
    (path,) = (archive / "runs" / bad).rglob(victim)
    path.write_bytes(harm(path.read_bytes()))
    new = restore()[2]
    assert model_of(new, good) == model_of(api, good)
    told = new.get("/status").json()["storage"]["damaged"] or [new.get(f"/runs/{bad}/model").json()["error"]]
    assert len(told) == 1 and bad in told[0] and new.get(f"/runs/{bad}/model").status_code in (404, 409)


def test_an_archive_of_a_newer_version_is_refused_untouched(archive, restore):
    (archive / "raytrain-archive.json").write_text(json.dumps({"version": 99}))
    before = {path: path.read_bytes() for path in archive.iterdir()}
    with pytest.raises(RaytrainError, match="newer raytrain"):
        restore()
    assert {path: path.read_bytes() for path in archive.iterdir()} == before


def test_a_home_follows_its_moved_archive_and_refuses_another(
    api, home, store, submit, send, restore, archive
):
    run = finish(home, store, submit())
    send()
    new_home, _, new = restore()
    with pytest.raises(RaytrainError, match="not this home's archive"):
        connect(new_home, str(archive.with_name("other")))
    connect(new_home, str(archive.rename(archive.with_name("moved"))))
    assert model_of(new, run) == model_of(api, run)
    finish(home, store, submit())
    send()
    assert "is gone" in api.get("/status").json()["storage"]["warning"] and not archive.exists()


def test_a_removed_run_leaves_the_disk_and_the_archive_and_what_it_shared_stays(
    api, home, store, submit, send, restore, archive
):
    gone, kept, running = finish(home, store, submit()), finish(home, store, submit()), submit()
    send()
    assert "cancel it first" in api.delete(f"/runs/{running}").json()["error"]
    assert api.delete(f"/runs/{gone}", params={"dry_run": True}).json()["bytes"] > 0 and model_of(api, gone)
    api.delete(f"/runs/{gone}")
    send()
    assert not (home.runs / gone).exists() and not (archive / "runs" / gone).exists()
    new = restore()[2]
    assert {run["id"] for run in new.get("/runs").json()} == {kept, running} and "tokenizer.json" in model_of(
        new, kept
    )


def test_gc_keeps_every_model_and_frees_only_what_is_old_and_safe(api, home, store, submit, send, archive):
    run = finish(home, store, submit(checkpoint={"at": [1]}), (1, 10, 20))
    model = model_of(api, run)

    def collect(**body):
        return [each["what"] for each in api.post("/gc", json=body).json()]

    assert collect() == []
    for dry_run in (True, False):
        assert collect(keep_days=0, dry_run=dry_run) == ["the older checkpoint of step 10"]
    send()
    shutil.rmtree(archive / "runs" / run / "checkpoints/step-00000001")
    assert collect(keep_days=0) == ["the checkpoint of step 20, which stays in the archive"]
    assert [path.parent.name for path in home.root.rglob("model.safetensors")] == ["step-00000001"]
    assert model_of(api, run) == model


def test_a_members_gc_frees_their_own_unused_uploads(home, store, as_user, upload):
    ann, ben = as_user("ann"), as_user("ben")
    used = upload(ann, {"used.txt": b"in use"})
    ann.post("/runs", json={"spec": tiny_values(used)})
    for member in (ann, ben):
        upload(member, {"shared.txt": b"both have it", "own.txt": member.headers["Authorization"].encode()})
    assert len(ann.post("/gc", json={"keep_days": 0}).json()) == 3
    assert [len(store.uploads.files(name)) for name in ("ann", "ben")] == [1, 2]
    assert len(list(home.uploads.iterdir())) == 3 and all(path.exists() for path in home.bundles.glob("*/*"))


def test_gc_lists_the_archive_while_others_can_write_to_the_store(
    api, home, store, submit, send, monkeypatch
):
    finish(home, store, submit())
    send()
    listing, listed = ObjectStore.listing, []

    def listing_beside_a_writer(objects, folder):
        with closing(sqlite3.connect(home.store_file, timeout=0)) as writer:
            writer.execute("BEGIN IMMEDIATE")
        listed.append(folder)
        return listing(objects, folder)

    monkeypatch.setattr(ObjectStore, "listing", listing_beside_a_writer)
    removed = api.post("/gc", json={"keep_days": 0}).json()
    assert listed and any("stays in the archive" in each["what"] for each in removed)
    assert not list(home.root.glob(".raytrain*"))
