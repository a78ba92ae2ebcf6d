"""Publishing, by the service and by a client, through the Hub's real client."""

import io
import json
import sqlite3
import subprocess
import sys
import threading
import zipfile
from contextlib import closing

import pytest
from huggingface_hub import constants

from raytrain import Client, RaytrainError
from raytrain.control.models import publishing
from raytrain.store import Store
from raytrain.store.migrations import MIGRATIONS
from tests.support.homes import finish
from tests.support.hub_uploads import TOKEN, HubForUploads
from tests.support.service import eventually
from tests.support.serving import served


def wait_for_uploads(but=()):
    for thread in set(threading.enumerate()) - set(but):
        if "_publish" in thread.name:
            thread.join(30)


@pytest.fixture
def hub(monkeypatch):
    with HubForUploads() as server:
        for name, value in {
            "ENDPOINT": server.url,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server
        server.go_on.set()
        # An upload that lost its Hub would close the session that the Hub's client shares with the next test.
        wait_for_uploads()
        server.shutdown()


@pytest.fixture
def publish(api, home, store, values, hub):
    publisher = publishing.Publisher(home, store)

    def order(repo, run=None, owner="ann", until=None, **more):
        run = run or finish(
            home, store, api.post("/runs", json={"spec": values, "owner": owner}).json()["id"]
        )
        api.post(
            f"/runs/{run}/publication", json={"repo": repo, "hub_token": TOKEN} | more
        ).raise_for_status()
        is_met = until or (lambda now: repo in hub.stalled if "slow" in repo else repo in (now.hub_url or ""))
        eventually(lambda: publisher.advance() or is_met(store.views.get(run)), 30, 0.02)
        return run

    return order


def test_a_second_order_takes_the_place_of_one_that_is_under_way(publish, home, store, hub):
    before = set(threading.enumerate())
    run = publish("ann/slow-typo")
    (first,) = [each for each in set(threading.enumerate()) - before if "_publish" in each.name]
    publish("ann/right", run, private=True)
    hub.go_on.set(), first.join(30)
    assert list(hub.files) == ["ann/right"] and hub.private["ann/right"]
    assert (store.views.get(run).publishing, store.views.get(run).hub_url) == (None, f"{hub.url}/ann/right")
    eventually(lambda: not list(home.root.glob("secrets/hub-*")), 5)


def test_uploads_that_hang_hold_up_nobody_else(publish, hub):
    for number in range(publishing.MAX_FOR_AN_OWNER):
        publish(f"ann/slow-{number}")
    publish("ann/waits", until=lambda _: True)
    publish("ben/model", owner="ben")
    assert list(hub.files) == ["ben/model"]


def test_one_that_outlasts_its_time_is_tried_again(publish, monkeypatch):
    monkeypatch.setattr(publishing, "seconds_to_send", lambda _: 0)
    publish("ann/slow", until=lambda run: run.publishing == "trying again after: the upload hung")


def test_the_link_says_which_step_is_there(publish, store):
    assert store.views.get(publish("ann/model")).hub_step == 20


@pytest.fixture
def run(api, home, store, values):
    return finish(home, store, api.post("/runs", json={"spec": values}).json()["id"])


def carry_out(home, store):
    """Uploads whatever is due, to its end."""
    before = set(threading.enumerate())
    publishing.Publisher(home, store).advance()
    wait_for_uploads(but=before)


@pytest.fixture(params=["the service", "a client"])
def ask(request, api, home, store, hub):
    """Publishes a run in either way, and returns when that is over."""
    if request.param == "a client":
        client = Client(served(home), home.token)

        def by_a_client(run, repo, **choices):
            try:
                client.publish(run, repo, **choices)
            except RaytrainError as error:
                return str(error)

        return by_a_client

    def by_the_service(run, repo, **choices):
        answer = api.post(f"/runs/{run}/publication", json={"repo": repo, "hub_token": TOKEN} | choices)
        carry_out(home, store)
        return answer.json().get("error") or store.views.get(run).publishing

    return by_the_service


def places(api, run):
    """The run's link and the other repositories, each with whether it is private."""
    (shown,) = (each for each in api.get("/runs").json() if each["id"] == run)
    link = {"url": shown["hub_url"], "private": shown.get("hub_private")}
    return [
        (each["url"].rpartition("/")[2], each["private"])
        for each in (link, *shown.get("hub_others", ()))
        if each["url"]
    ]


def test_a_model_is_private_unless_it_is_asked_to_be_public(ask, api, run, hub):
    ask(run, "ann/usual")
    assert hub.private == {"ann/usual": True}
    ask(run, "ann/open", private=False)
    assert hub.private == {"ann/usual": True, "ann/open": False}
    assert places(api, run) == [("open", False), ("usual", True)]


@pytest.mark.parametrize(
    ("flags", "said"), [((), "private"), (["--private"], "private"), (["--public"], "public")]
)
def test_the_command_publishes_in_private_and_its_views_say_which(cli, run, hub, flags, said):
    printed = cli("publish", run, "ann/model", *flags).out
    assert hub.private["ann/model"] == (said == "private")
    assert f"in {said}, at {hub.url}/ann/model" in printed
    assert f"{hub.url}/ann/model ({said})" in cli("show", run).out
    assert json.loads(cli("ls", "--json").out)[0]["hub_private"] == (said == "private")


@pytest.mark.parametrize(
    ("written", "sent", "is_private"),
    [({}, {}, True), ({"private": False}, {"private": False}, False), ({}, {"private": False}, True)],
    ids=["left out", "public", "filled in by a client"],
)
def test_a_spec_publishes_in_public_only_if_its_user_wrote_so(
    api, home, store, values, hub, written, sent, is_private
):
    body = {
        "spec": values | {"publish": {"repo": "ann/auto"} | sent},
        "written": values | {"publish": {"repo": "ann/auto"} | written},
    }
    finish(home, store, api.post("/runs", json=body | {"hub_token": TOKEN}).json()["id"])
    carry_out(home, store)
    assert hub.private == {"ann/auto": is_private}


@pytest.mark.parametrize("last", [True, False])
def test_the_last_request_decides_who_sees_a_repository(ask, api, run, hub, last):
    ask(run, "ann/model", private=not last)
    hub.public_commits.clear()
    assert ask(run, "ann/model", private=last) is None
    assert hub.private["ann/model"] == last
    assert places(api, run) == [("model", last)]
    assert not hub.public_commits


def test_each_run_in_a_repository_has_the_hubs_last_word_on_it(ask, api, home, store, values, run):
    second = finish(home, store, api.post("/runs", json={"spec": values}).json()["id"])
    ask(run, "ann/model", private=True)
    ask(second, "ann/model", private=False)
    assert places(api, run) == [("model", False)]


def test_a_repository_that_cannot_be_made_private_gets_nothing_and_is_shown_as_public(ask, api, run, hub):
    ask(run, "ann/model", private=False)
    hub.public_commits.clear()
    hub.before["settings"] = lambda: 403
    assert "did not take" in ask(run, "ann/model", private=True)
    assert places(api, run) == [("model", False)]
    assert not hub.public_commits


def test_a_private_repository_with_other_files_is_not_made_public(ask, run, hub):
    hub.private["ann/lab"] = True
    hub.files["ann/lab"] = {"patients.csv": b""}
    assert "would become public: patients.csv" in ask(run, "ann/lab", private=False)
    assert hub.private["ann/lab"]


def test_a_wrong_name_that_is_corrected_during_the_commit_stays_named(ask, api, cli, run, hub):
    hub.before["commit"] = lambda: ask(run, "ann/right", private=True)
    ask(run, "ann/wrong", private=False)
    assert set(hub.files) == {"ann/right", "ann/wrong"}
    assert places(api, run)[0][0] == "right"
    assert places(api, run) == [("right", True), ("wrong", False)]
    ask(run, "ann/right")
    assert f"{hub.url}/ann/wrong (public)" in cli("show", run).out


@pytest.mark.long
@pytest.mark.parametrize("moment", ["preupload", "commit", "settings"])
@pytest.mark.parametrize("last", [True, False])
def test_a_request_that_is_overtaken_does_not_undo_the_later_one(ask, api, run, hub, moment, last):
    ask(run, "ann/model", private=last)
    hub.before[moment] = lambda: ask(run, "ann/model", private=last)
    ask(run, "ann/model", private=not last)
    assert not hub.before
    assert hub.private["ann/model"] == last
    assert places(api, run) == [("model", last)]


def test_a_commit_that_gets_no_answer_leaves_its_repository_named(ask, cli, run, hub):
    hub.before["commit"] = lambda: 422
    ask(run, "ann/model", private=False)
    assert "ann/model (public; files were sent" in " ".join(cli("show", run).out.split())


def test_a_client_calls_off_what_the_service_was_to_upload(api, home, store, cli, run, hub):
    api.post(f"/runs/{run}/publication", json={"repo": "ann/wrong", "private": False, "hub_token": TOKEN})
    hub.before["preupload"] = lambda: carry_out(home, store)
    cli("publish", run, "ann/right", "--private")
    assert list(hub.files) == ["ann/right"]
    assert not list(home.root.glob("secrets/hub-*"))


CODE = {
    "model.py": "import helper\ndef build(_):\n    from blocks.moe import WIDTH\n    return WIDTH\n",
    "helper.py": "",
    "blocks/__init__.py": "",
    "blocks/moe.py": "from . import sizes\nWIDTH = sizes.WIDTH\n",
    "blocks/sizes.py": "WIDTH = 7\n",
    "blocks/draft.py": "",
    "secrets.py": "KEY = 'planted'\n",
}
IMPORTED = {"model.py", "helper.py", "blocks/__init__.py", "blocks/moe.py", "blocks/sizes.py"}


@pytest.fixture
def with_code(api, home, store, values, tmp_path):
    def finished(code):
        (tmp_path / "code/blocks").mkdir(parents=True)
        for name, text in code.items():
            (tmp_path / "code" / name).write_text(text)
        values["model"]["factory"] = f"{tmp_path}/code/model.py:build"
        return finish(home, store, api.post("/runs", json={"spec": values}).json()["id"])

    return finished


def modules_in(hub, repo):
    return set(zipfile.ZipFile(io.BytesIO(hub.files[repo]["code.zip"])).namelist())


def test_only_what_a_factory_imports_is_published_and_that_builds_the_model(
    ask, with_code, api, hub, tmp_path, caplog
):
    run = with_code(CODE)
    ask(run, "ann/model")
    assert modules_in(hub, "ann/model") == IMPORTED
    assert "blocks/draft.py, secrets.py" in caplog.text + api.get(f"/runs/{run}/logs").text
    (tmp_path / "code.zip").write_bytes(hub.files["ann/model"]["code.zip"])
    script = f"import sys; sys.path.insert(0, '{tmp_path}/code.zip'); import model; print(model.build(0))"
    assert subprocess.check_output([sys.executable, "-I", "-c", script], text=True) == "7\n"
    ask(run, "ann/model", include=["blocks/draft.py"])
    assert modules_in(hub, "ann/model") == IMPORTED | {"blocks/draft.py"}
    assert "has no typo.py" in ask(run, "ann/model", include=["typo.py"])


def test_an_import_that_cannot_be_followed_is_refused_until_its_module_is_named(ask, with_code, hub):
    run = with_code(CODE | {"model.py": "import os\n__import__(os.environ['KIND'])\n"})
    assert "model.py:2 imports a module by a computed name" in ask(run, "ann/model")
    assert not hub.private
    ask(run, "ann/model", include=["helper.py"])
    assert modules_in(hub, "ann/model") == {"model.py", "helper.py"}


def test_an_order_of_an_earlier_release_is_public_only_if_its_user_wrote_so(store, api, values, tmp_path):
    runs = {}
    for name, written in (("default", {}), ("public", {"private": False})):
        body = {"spec": values | {"publish": {"repo": f"ann/{name}"} | written}, "hub_token": TOKEN}
        runs[name] = api.post("/runs", json=body).json()["id"]
    for url in ("https://hub.example/ann/wrong", "https://hub.example/ann/right"):
        store.history.add_event(runs["default"], "publish", url)
    with closing(sqlite3.connect(tmp_path / "old.db", isolation_level=None)) as old:
        old.executescript(f"{';'.join(MIGRATIONS[:2])}; PRAGMA user_version = 2")
        old.execute("ATTACH ? AS new", [str(tmp_path / "home/store.db")])
        for table in ("runs", "publications", "events"):
            columns = ", ".join(row[1] for row in old.execute(f"PRAGMA main.table_info({table})"))
            old.execute(f"INSERT INTO main.{table} SELECT {columns} FROM new.{table}")
        old.execute("UPDATE main.publications SET private = 0")
        for column in ("spec", "submitted"):
            old.execute(
                f"UPDATE main.runs SET {column} = json_set({column}, '$.publish.private', json('false'))"
            )
        old.execute("UPDATE main.runs SET hub_url = ? WHERE id = ?", (url, runs["default"]))
    upgraded = Store(tmp_path / "old.db")
    assert upgraded.runs.submitted_spec(runs["default"])["publish"] == {"repo": "ann/default"}
    assert upgraded.runs.submitted_spec(runs["public"])["publish"]["private"] is False
    default, public = map(upgraded.views.get, runs.values())
    assert (default.hub_request.private, public.hub_request.private) == (True, False)
    assert default.hub_link.visibility == "visibility unknown"
    assert [each.url for each in default.hub_others] == ["https://hub.example/ann/wrong"]
