"""The service's uploads, through the Hub's real client."""

import threading

import pytest
from huggingface_hub import constants

from raytrain.control import publishing
from tests.support.homes import finish
from tests.support.hub_uploads import TOKEN, HubForUploads
from tests.support.service import eventually


@pytest.fixture
def hub(monkeypatch):
    with HubForUploads() as server:
        for name, value in {
            "ENDPOINT": server.url,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield server
        server.go_on.set()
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
