"""One home at a time writes to an archive, and none undoes what another has written."""

import fcntl
import json
import shutil
import threading
import time
from contextlib import contextmanager

import pytest

from raytrain.archive.restoring import connect
from raytrain.archive.sending import Sender
from raytrain.errors import RaytrainError
from raytrain.home import Home, Service
from raytrain.store import Store
from tests.support.homes import finish, model_of, pause, save, start


def send_from(home, archive):
    store = Store(home.store_file)
    store.cluster.set_stopping(True)
    Sender(home, store, str(archive)).send_all_that_is_due()
    return store.archiving.state().trouble


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*") if path.is_file()}


@contextmanager
def running(home):
    """What a service leaves in its home while it runs."""
    home.note_service(Service("http://127.0.0.1:1", 1, "mark", str(home.root), {}))
    with home.service_lock.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@pytest.fixture
def paused(home, store, submit, send):
    runs = [pause(home, store, submit()) for _ in range(2)]
    send()
    return runs


@pytest.fixture
def finished_elsewhere(paused, restore, archive):
    """A second home finishes the paused runs, and leaves their models to the archive alone."""
    other_home, other_store, other = restore()
    for run in paused:
        other.post(f"/runs/{run}/resume")
        finish(other_home, other_store, run, [20])
    send_from(other_home, archive)
    models = {run: model_of(other, run) for run in paused}
    other.post("/gc", json={"keep_days": 0})
    assert not list(other_home.root.rglob("*.safetensors"))
    return models


def as_an_older_release_left_it(store):
    for table in ("archived_entries", "archive_writes"):
        store._db.write(f"DELETE FROM {table}")


def test_an_old_home_takes_in_what_a_newer_one_finished(api, home, finished_elsewhere, archive, restore):
    connect(home, str(archive))
    first, second = finished_elsewhere
    api.patch(f"/runs/{first}", json={"add_tags": ["seen"]})
    api.post(f"/runs/{second}/cancel")
    assert send_from(home, archive) is None
    for client in (restore()[2], api):
        assert {run: model_of(client, run) for run in finished_elsewhere} == finished_elsewhere
        assert [run["state"] for run in client.get("/runs").json()] == ["succeeded"] * 2
        assert client.get(f"/runs/{first}").json()["tags"] == ["seen"]


@pytest.mark.parametrize("is_of_an_older_release", [False, True])
def test_it_says_which_runs_it_took_in(home, store, finished_elsewhere, archive, is_of_an_older_release):
    if is_of_an_older_release:
        as_an_older_release_left_it(store)
    said = []
    connect(home, str(archive), said.append)
    connect(home, str(archive), said.append)
    assert len(said) == 1
    assert all(run in said[0] for run in finished_elsewhere)


def test_an_upgraded_home_knows_its_own_entries(api, home, store, paused, archive):
    as_an_older_release_left_it(store)
    api.post(f"/runs/{paused[0]}/cancel")
    api.post(f"/runs/{paused[1]}/cancel")
    api.delete(f"/runs/{paused[1]}")
    said = []
    connect(home, str(archive), said.append)
    assert said == []
    assert send_from(home, archive) is None
    assert [path.name for path in archive.glob("runs/*/entry-*")] == ["entry-2.json"]


def test_a_backup_takes_in_what_its_original_did_later(api, home, store, paused, send, archive, tmp_path):
    with store.transaction():  # No write is under way while it is copied.
        backup = Home(shutil.copytree(home.root, tmp_path / "backup"))
    api.post(f"/runs/{paused[0]}/resume")
    finish(home, store, paused[0], [20])
    send()
    connect(backup, str(archive))
    Store(backup.store_file).archiving.note_change(paused[0])
    send_from(backup, archive)
    assert Store(backup.store_file).runs.state(paused[0]) == "succeeded"
    assert list(archive.glob(f"runs/{paused[0]}/checkpoints/*20/model.safetensors"))


def test_a_home_that_was_replaced_while_it_ran_writes_nothing_and_says_why(
    api, home, finished_elsewhere, archive
):
    before = files_in(archive)
    first, second = finished_elsewhere
    api.post(f"/runs/{first}/cancel")
    api.delete(f"/runs/{first}")
    api.patch(f"/runs/{second}", json={"add_tags": ["seen"]})
    trouble = send_from(home, archive)
    assert files_in(archive) == before
    assert "`raytrain down` and `up` take them in" in trouble
    assert first in trouble


@pytest.mark.parametrize("is_of_an_older_release", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda api, run: api.post(f"/runs/{run}/cancel"),
        lambda api, run: api.patch(f"/runs/{run}", json={"note": "only here"}),
    ],
)
def test_a_run_that_both_homes_changed_is_refused_with_a_remedy_that_works(
    api, home, store, finished_elsewhere, archive, change, is_of_an_older_release
):
    if is_of_an_older_release:
        as_an_older_release_left_it(store)
    first, second = finished_elsewhere
    change(api, first)
    before = files_in(archive / "runs")
    with pytest.raises(RaytrainError, match=f"and so has this one: {first}\\. Nothing was changed"):
        connect(home, str(archive))
    assert api.get(f"/runs/{second}").json()["state"] == "paused"
    api.post(f"/runs/{first}/cancel")
    api.delete(f"/runs/{first}")
    connect(home, str(archive))
    send_from(home, archive)
    assert files_in(archive / "runs") == before
    assert {run: model_of(api, run) for run in finished_elsewhere} == finished_elsewhere


def test_a_killed_homes_later_checkpoint_does_not_outrank_what_was_taken_in(
    api, home, store, submit, send, restore, archive
):
    attempt = start(home, store, run := submit())
    save(home, store, attempt, 5)
    send()
    save(home, store, attempt, 15)
    other_home, other_store, _ = restore()
    finish(other_home, other_store, run, [8])
    send_from(other_home, archive)
    connect(home, str(archive))
    assert model_of(api, run)["model.safetensors"].endswith(b"at 8")
    assert list(home.runs.glob("*/damaged/checkpoints/step-00000015/model.safetensors"))


@pytest.mark.parametrize("has_changed_too", [False, True])
def test_a_token_that_either_home_revoked_stays_revoked(
    api, home, as_user, send, restore, archive, has_changed_too
):
    members = {name: as_user(name) for name in ("ann", "ben", "cam")}
    send()
    other_home, _, other = restore()
    other.delete("/users/ann/tokens/all")
    token = other.post("/users", json={"name": "dee"}).json()["tokens"][0]["value"]
    send_from(other_home, archive)
    if has_changed_too:
        api.delete("/users/ben")
        members["eve"] = as_user("eve")
    connect(home, str(archive))
    signed_in = {name for name, member in members.items() if member.get("/usage").status_code == 200}
    assert signed_in == ({"cam", "eve"} if has_changed_too else {"ben", "cam"})
    assert api.get("/session", headers={"Authorization": f"Bearer {token}"}).json()["name"] == "dee"


def test_a_run_that_another_home_removed_is_kept_and_sent_again(
    api, home, store, submit, send, restore, archive
):
    run = finish(home, store, submit())
    send()
    other_home, _, other = restore()
    other.delete(f"/runs/{run}")
    send_from(other_home, archive)
    said = []
    connect(home, str(archive), said.append)
    assert f"The archive no longer has these runs of this home, so they are sent again: {run}." in said
    send_from(home, archive)
    assert model_of(restore()[2], run) == model_of(api, run)


def test_a_second_home_is_refused_while_the_first_ones_service_runs(home, archive, restore):
    with running(home), pytest.raises(RaytrainError, match=f"in use by the service of {home.root} on "):
        restore()
    restore()


def test_a_holder_on_another_machine_is_waited_for_and_replaced_only_if_it_is_silent(
    archive, restore, monkeypatch
):
    from raytrain.archive import lease

    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)
    path = archive / lease.LEASE_FILE
    theirs = json.loads(path.read_text()) | {"id": "theirs", "machine": "another", "hostname": "gpu-2"}
    is_done = threading.Event()

    def renew():
        path.with_name("next").write_text(json.dumps(theirs | {"renewed_at": time.time()}))
        path.with_name("next").replace(path)

    def keep_renewing():
        while not is_done.wait(0.02):
            renew()

    renew()
    (renewing := threading.Thread(target=keep_renewing)).start()
    try:
        with pytest.raises(RaytrainError, match=r"in use by the service of .* on gpu-2"):
            restore()
    finally:
        is_done.set()
        renewing.join()
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.2)
    path.write_text(json.dumps(theirs | {"renewed_at": time.time() + 3600}))  # Its clock is ahead.
    new_home = restore()[0]
    assert json.loads(path.read_text())["home"] == str(new_home.root)


def test_an_older_release_is_kept_out_of_an_archive_that_has_a_lease(archive, restore):
    marker = archive / "raytrain-archive.json"
    older = json.loads(marker.read_text()) | {"version": 1}
    marker.write_text(json.dumps(older))
    restore()
    assert json.loads(marker.read_text()) == older | {"version": 2}


def test_a_damaged_marker_cuts_no_home_off_from_its_archive(api, home, store, submit, send, archive):
    run = finish(home, store, submit())
    send()
    api.post("/gc", json={"keep_days": 0})
    (archive / "raytrain-archive.json").write_text("")
    connect(home, str(archive))
    later = finish(home, store, submit())
    assert send_from(home, archive) is None
    assert {path.name for path in archive.glob("runs/*")} == {run, later}
    assert model_of(api, run)["model.safetensors"].endswith(b"at 20")
