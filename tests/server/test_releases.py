"""A client and a service of different releases."""

import json
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

from raytrain import Client, NotFound, __version__
from tests.support.relay import Relay, served


@pytest.fixture
def relay(home, store):
    with served(home) as port, Relay(port) as relay:
        yield relay


def pose_as(relay, version, *, has_labels):
    def change(headers, content):
        headers = {name: value for name, value in headers.items() if not name.startswith("raytrain-")}
        labels = {"raytrain-version": version} if has_labels else {}
        return headers | labels, content.replace(__version__.encode(), version.encode())

    relay.change = change


def test_the_same_release_costs_no_request_and_no_word(relay, home, caplog):
    Client(relay.url, home.token).usage()
    assert relay.seen == ["GET /usage"]
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("version", "has_labels", "is_own", "remedy"),
    [
        ("0.1.9", False, True, "`raytrain down` and `raytrain up`"),
        ("0.1.9", False, False, "Ask its admin to upgrade"),
        ("0.10.0", True, True, "Install raytrain 0.10.0 here"),
    ],
)
def test_another_release_is_named_once_and_in_each_error(
    relay, home, api, caplog, version, has_labels, is_own, remedy
):
    token = home.token if is_own else api.post("/users", json={"name": "ann"}).json()["tokens"][0]["value"]
    pose_as(relay, version, has_labels=has_labels)
    client = Client(relay.url, token)
    with pytest.raises(NotFound) as raised:
        client.show("nothing")
    assert f"is raytrain {version}, and this client is {__version__}" in str(raised.value)
    assert remedy in str(raised.value)
    client.usage()
    client.usage()
    assert [remedy in message for message in caplog.messages] == [True]


def test_a_client_that_names_no_release_is_served_and_told_of_it_in_errors(relay, home, api):
    def get(path):
        return urlopen(
            Request(f"{relay.url}/api/v1{path}", headers={"Authorization": f"Bearer {home.token}"})
        )

    assert json.load(get("/runs")) == []
    with pytest.raises(HTTPError) as raised:
        get("/runs/nothing")
    assert raised.value.code == 404
    assert f"install raytrain {__version__}" in json.load(raised.value)["error"]
    assert "install raytrain" not in api.get("/runs/nothing").text
