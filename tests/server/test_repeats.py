"""The answer to a request is lost, so the client sends it again."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from raytrain import Client
from raytrain.control.runs.keepers import CommandActions
from raytrain.store.requests import Requests
from raytrain.types.status import ClusterView, MachineType, WorkerStatus
from tests.support.relay import Relay, served


@pytest.fixture
def relay(home, store):
    workers = [WorkerStatus("n", "box", "cpu", "", 4, 0, "idle", [], 2**34)]
    store.cluster.set_view(ClusterView(workers, machine_types=[MachineType(4, 0, None, 2**34, 1)]))
    with served(home) as port, Relay(port) as relay:
        yield relay


@pytest.fixture
def client(relay, home):
    return Client(relay.url, home.token)


@pytest.fixture
def run(client):
    spec = {"name": "job", "command": ["true"], "folder": "/", "host": "box", "time": "1h"}
    keeper = {"id": "k", "space": "elsewhere", "process": [1, 1]}
    return client._call(dict, "POST", "/commands", {"spec": spec, "keeper": keeper})["id"]


def test_time_is_added_once_also_by_an_api_that_has_restarted(relay, client, run, home):
    with served(home) as restarted:
        relay.lose_next_answer(lambda: setattr(relay, "target", restarted))
        client.extend(run, "1h")
        assert client.show(run).spec["time"] == 2 * 3600
        client.extend(run, "1h")
        assert client.show(run).spec["time"] == 3 * 3600


def test_a_repeated_removal_is_no_error(relay, client, run):
    client.cancel(run)
    relay.lose_next_answer()
    assert client._call(dict, "DELETE", f"/runs/{run}")["run"] == run


def test_a_repeated_retry_is_no_error(relay, client, values):
    run = client.submit(values).id
    client.cancel(run)
    relay.lose_next_answer()
    assert client.retry(run).state == "preparing"


def test_accounts_tokens_and_invitations_are_made_and_removed_once(relay, client, home):
    def lossily(call, *arguments):
        relay.lose_next_answer()
        return call(*arguments)

    first = lossily(client.add_user, "ann").tokens[0]
    second = lossily(client.issue_token, "ann")
    assert {token.id for token in client.show_user("ann").tokens} == {first.id, second.id}
    stored = b"".join(path.read_bytes() for path in home.root.glob("store.db*"))
    assert second.value.encode() not in stored
    ann = Client(relay.url, second.value)
    assert [token.id for token in lossily(ann.revoke_token, "ann", second.id).tokens] == [first.id]
    assert lossily(client.remove_user, "ann").name == "ann"
    invitation = lossily(client.invite)
    assert [each.id for each in client.invitations()] == [invitation.id]
    assert lossily(client.revoke_invitation, invitation.id) == []


def test_a_change_is_not_made_again_if_the_api_ends_right_after_it(relay, client, run, monkeypatch):
    keep_answer = Requests.keep_answer

    def keep_only_with_the_change(requests, *arguments):
        if requests._db._connection.in_transaction:
            keep_answer(requests, *arguments)

    monkeypatch.setattr(Requests, "keep_answer", keep_only_with_the_change)
    relay.lose_next_answer()
    assert client.extend(run, "1h").id == run
    assert client.show(run).spec["time"] == 2 * 3600
    client.cancel(run)
    relay.lose_next_answer()
    assert client._call(dict, "DELETE", f"/runs/{run}")["run"] == run
    relay.lose_next_answer()
    (token,) = client.add_user("ann").tokens
    assert Client(relay.url, token.value).identity().name == "ann"
    relay.lose_next_answer()
    assert client.remove_user("ann").name == "ann"


def test_a_repeat_waits_for_the_first_request(client, run, monkeypatch):
    extend = CommandActions.extend
    both_sent = threading.Barrier(2)

    def send(_):
        both_sent.wait()
        return client._call(dict, "POST", f"/runs/{run}/extend", {"time": "1h"}, {"Raytrain-Request": "same"})

    monkeypatch.setattr(CommandActions, "extend", lambda *arguments: (time.sleep(0.3), extend(*arguments)))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(send, range(2)))
    assert client.show(run).spec["time"] == 2 * 3600


def test_an_answer_is_repeated_to_nobody_else(api, as_user, nobody):
    request = {"json": {"name": "ann"}, "headers": {"Raytrain-Request": "same"}}
    assert api.post("/users", **request).status_code == 201
    assert as_user("eve").post("/users", **request).status_code == 403
    assert nobody.post("/users", **request).status_code == 401
