"""Members who sign themselves up, and names that are no members."""

import getpass
import json
import socket
import time
from unittest.mock import Mock

import pytest

from raytrain import BadInput, Client
from raytrain.control.accounts import members as accounts
from raytrain.errors import Forbidden, RaytrainError
from raytrain.server.auth import openid
from raytrain.server.auth.openid import OpenId
from raytrain.store import Store
from raytrain.store.archiving import ACCOUNTS
from raytrain.types.users import Provider, UserPolicy
from tests.support.homes import finish
from tests.support.samples import tiny_values
from tests.support.serving import served

BUILTIN = tiny_values({"builtin": "python-stdlib"})


def joins(nobody, code, name):
    return nobody.post("/session/invitation", json={"code": code, "name": name})


def test_an_invitation_makes_so_many_accounts_with_its_limits(api, home, nobody):
    made = api.post("/invitations", json={"uses": 2, "limits": {"max_parameters": "1k"}}).json()
    assert made["code"].encode() not in b"".join(path.read_bytes() for path in home.root.glob("store.db*"))
    first = joins(nobody, made["code"], "ann").json()
    assert nobody.get("/session", headers={"Raytrain-Key": first["value"]}).json()["name"] == "ann"
    refused = nobody.post(
        "/runs", json={"spec": BUILTIN}, headers={"Authorization": f"Bearer {first['token']}"}
    )
    assert "ann's limit max-parameters is 1,000" in refused.json()["error"]
    assert [(each["uses_left"], each["code"]) for each in api.get("/invitations").json()] == [(1, None)]
    assert [joins(nobody, made["code"], name).status_code for name in ("ben", "cleo")] == [201, 403]
    (user, _) = api.get("/users").json()
    assert (user["role"], user["policy"]["max_priority"], user["policy"]["may_run_code"]) == (
        "member",
        "normal",
        False,
    )
    assert api.post("/invitations", json={"limits": {"may_run_code": True}}).status_code == 400


def test_one_that_is_late_taken_back_or_made_up_makes_none(api, nobody, monkeypatch):
    late, gone = (api.post("/invitations", json={"seconds": each}).json() for each in ("1h", "1d"))
    api.delete(f"/invitations/{gone['id']}")
    monkeypatch.setattr(time, "time", lambda: late["expires_at"] + 1)
    assert {joins(nobody, code, "ann").status_code for code in (late["code"], gone["code"], "x")} == {403}
    assert api.get("/users").json() == api.get("/invitations").json() == []


def test_no_name_that_has_been_somebodys_can_be_taken_and_a_try_costs_no_use(api, as_user, nobody):
    as_user("ann"), as_user("gone"), api.delete("/users/gone")
    api.post("/runs", json={"spec": BUILTIN, "owner": "lab"})
    code = api.post("/invitations", json={}).json()["code"]
    for name in ("ann", "ANN", "ａｎｎ", "gone", "lab", "anonymous"):
        assert joins(nobody, code, name).json()["error"] == f"the name {name} is taken"
    assert joins(nobody, code, "ben").status_code == 201


def name_of(store, claims, admitted=("anyone",), invitation="", issuer="https://one.example"):
    provider = Provider(issuer, "id", "https://lab.example/", list(admitted), UserPolicy(max_queued=3))
    return store.credentials.holder(accounts.sign_in(store, provider, claims, invitation)).name


@pytest.mark.parametrize("spell", [str.lower, str.upper])
def test_the_name_of_the_services_own_account_is_taken_before_it_has_a_run(
    api, store, nobody, monkeypatch, spell
):
    monkeypatch.setattr(getpass, "getuser", lambda: "dana")
    monkeypatch.setenv("RAYTRAIN_USER", "chief")
    code = api.post("/invitations", json={}).json()["code"]
    for name in map(spell, ("dana", "chief")):
        assert joins(nobody, code, name).status_code == 400
        assert name_of(store, {"sub": name, "preferred_username": name}) == f"{name}-2"


def test_so_is_the_name_of_whoever_invites(cli, store, nobody, monkeypatch):
    monkeypatch.setenv("RAYTRAIN_USER", "dana")
    code = json.loads(cli("invite", "--json").out)["code"]
    monkeypatch.delenv("RAYTRAIN_USER")  # the service has an environment of its own
    assert joins(nobody, code, "Dana").status_code == 400


def test_a_newcomer_does_not_get_the_runs_of_an_admin_who_has_their_name_later(
    api, home, nobody, monkeypatch
):
    joins(nobody, api.post("/invitations", json={}).json()["code"], "dana")
    monkeypatch.setenv("RAYTRAIN_USER", "dana")
    admin = Client(served(home), home.token)
    with pytest.raises(BadInput, match="a member has joined as dana"):
        admin.submit(BUILTIN)
    assert admin.submit(BUILTIN, owner="dana").owner == "dana"


def test_the_admin_adds_no_name_that_differs_from_another_only_in_case(api, as_user):
    as_user("alice")
    api.post("/runs", json={"spec": BUILTIN, "owner": "lab"})
    for name in ("Alice", "ａｌｉｃｅ", "LAB"):
        assert api.post("/users", json={"name": name}).status_code == 400
    assert api.post("/users", json={"name": "lab"}).status_code == 201


def test_an_identity_is_its_subject_and_never_its_name(api, store, as_user):
    as_user("chief", "admin")
    assert name_of(store, {"sub": "1", "preferred_username": "Chief"}) == "Chief-2"
    assert name_of(store, {"sub": "2", "preferred_username": "Chief-2"}) == "Chief-2-2"
    assert name_of(store, {"sub": "1", "name": "<b> x"}, issuer="https://two.example") == "b-x"
    api.delete("/users/Chief-2/tokens/all")
    assert name_of(store, {"sub": "1", "preferred_username": "renamed"}, admitted=()) == "Chief-2"
    assert store.users.account("Chief-2").policy.max_queued == 3


@pytest.mark.parametrize(
    ("claims", "is_admitted"),
    [
        ({"email": "Ann@Lab.example", "email_verified": True}, True),
        ({"email": "ann@lab.example", "email_verified": "true"}, True),
        ({"email": "ann@lab.example", "email_verified": "false"}, False),
        ({"email": "ann@lab.example"}, False),
        ({"email": "ann@lab.example.net", "email_verified": True}, False),
        ({"orgs": [{"preferred_username": "Our-Lab"}]}, True),
        ({"orgs": [{"name": "our-lab", "preferred_username": "other"}]}, False),
    ],
)
def test_the_admin_says_who_may_join(store, claims, is_admitted):
    rules, claims = ("email:*@lab.example", "org:our-lab"), claims | {"sub": "1"}
    if not is_admitted:
        with pytest.raises(Forbidden, match="may not join"):
            name_of(store, claims, rules)
    code = "" if is_admitted else store.invitations.issue(1, 60, UserPolicy(max_queued=9)).code
    assert store.users.account(name_of(store, claims, rules, code)).policy.max_queued == (
        3 if is_admitted else 9
    )


def test_a_removed_member_neither_joins_again_nor_reaches_a_namesake(api, store, as_user):
    api.delete(f"/users/{name_of(store, claims := {'sub': '1', 'preferred_username': 'ann'})}")
    as_user("ann")
    with pytest.raises(Forbidden, match="was removed"):
        name_of(store, claims)


def test_invitations_and_identities_are_archived(store, tmp_path):
    name, code = name_of(store, {"sub": "1"}), store.invitations.issue(1, 60, UserPolicy()).code
    store.extracts.write(ACCOUNTS, tmp_path / "accounts.db")
    other = Store(tmp_path / "other.db")
    other.extracts.take_in(
        ACCOUNTS, tmp_path / "accounts.db", old_folder="a", new_folder="b", replaces=False, changed_since=None
    )
    assert name_of(other, {"sub": "1"}, admitted=()) == name and other.invitations.use(code)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"issuer": "http://provider.example"}, "needs https"),
        ({"admitted": ["lab.example"]}, "expected anyone"),
        ({}, "signing in through http://127.0.0.1:9 failed"),
    ],
)
def test_a_provider_that_cannot_work_is_refused(api, home, change, problem):
    body = {
        "issuer": "http://127.0.0.1:9",
        "client_id": "a",
        "client_secret": "b",
        "public_url": "https://lab.example",
    }
    assert problem in api.put("/provider", json=body | change).json()["error"]
    assert not home.client_secret_file.exists() and api.get("/session").json()["provider"] is None


def test_a_mistyped_name_and_a_removed_member_take_no_share(api, home, store, as_user):
    def shares():
        return {each["user"]: each["fair_share"] for each in api.get("/usage").json()}

    as_user("ann"), as_user("gone")
    for owner in ("gone", "no account"):
        finish(home, store, api.post("/runs", json={"spec": BUILTIN, "owner": owner}).json()["id"])
        api.patch(f"/users/{owner}", json={"weight": 3})
    api.patch("/users/a/nn", json={"weight": 5}), api.delete("/users/gone")
    assert shares() == {"ann": 0.25, "no account": 0.75, "a/nn": 0, "gone": 0}
    assert [api.delete("/users/a/nn").status_code for _ in range(2)] == [200, 404] and "a/nn" not in shares()
    size = sum(path.stat().st_size for path in home.runs.rglob("*") if path.is_file())
    assert sum(api.get("/usage/storage", params={"user": name}).json() for name in shares()) == size


def test_a_visitor_reads_no_more_history_than_the_queue_shows(api, home, store, nobody):
    runs = [api.post("/runs", json={"spec": BUILTIN, "owner": "ann"}).json()["id"] for _ in range(13)]
    for run in runs[1:]:
        api.post(f"/runs/{run}/cancel")
    api.patch("/settings", json={"public_queue": True})
    seen = {each["id"] for each in nobody.get("/runs", params={"owner": "ann", "name": "*"}).json()}
    assert seen == {runs[0], *runs[3:]}


def test_user_information_counts_only_for_the_subject_that_signed_in(home, monkeypatch):
    def claims_with(userinfo):
        client = Mock(server_metadata={"userinfo_endpoint": "set"})
        client.create_authorization_url = lambda _, state, **__: {"url": state}
        client.fetch_access_token.return_value, client.parse_id_token.return_value = {}, {"sub": "1"}
        client.userinfo.return_value = userinfo
        monkeypatch.setattr(openid := OpenId(home), "_own_client", lambda _: client)
        provider = Provider("https://provider.example", "id", "https://lab.example/", [], UserPolicy())
        state, secret = openid.begin(provider)
        return openid.finish(provider, secret, state, "code")

    assert claims_with({"sub": "1", "email": "a@lab.example"})["email"] == "a@lab.example"
    with pytest.raises(RaytrainError, match="somebody else"):
        claims_with({"sub": "2", "email": "a@lab.example"})


def test_an_invitation_takes_each_limit_as_user_set_does(api, cli):
    limits = {"weight": 2, "max-gpus": 0.5, "max-running": 2, "max-queued": 3, "max-priority": "low"}
    limits |= {"max-parameters": "5M", "max-tokens": "2B", "max-storage": "20GB", "max-time": "12h"}
    invited = cli("invite", *(f"--limit={name}={value}" for name, value in limits.items()), "--json")
    changed = cli("user", "set", "ann", *(f"--{name}={value}" for name, value in limits.items()), "--json")
    policy = json.loads(invited.out)["policy"]
    assert policy == json.loads(changed.out) and None not in policy.values()
    assert (policy["max_storage_bytes"], policy["max_time_seconds"]) == (20 * 10**9, 12 * 3600)
    assert f"the names are {', '.join(limits)}\n" in cli("invite", "--limit", "may-run-code=1", code=2).err


@pytest.mark.parametrize(
    ("issuer", "rule", "scope"),
    [
        ("https://huggingface.co", "org:lab", "openid profile read-memberships"),
        ("https://huggingface.co", "email:*@lab.example", "openid profile email"),
        ("https://one.example", "org:lab", "openid profile"),
    ],
)
def test_the_provider_is_asked_for_what_the_rules_need(home, monkeypatch, issuer, rule, scope):
    client = Mock(server_metadata={}, create_authorization_url=lambda _, scope, **__: {"url": scope})
    monkeypatch.setattr(OpenId, "_own_client", lambda *_: client)
    assert (
        OpenId(home).begin(Provider(issuer, "id", "https://lab.example/", [rule], UserPolicy()))[0] == scope
    )


def test_a_provider_that_hangs_or_is_down_is_reported_in_plain_words(api, monkeypatch):
    monkeypatch.setattr(openid, "TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        issuer = f"http://127.0.0.1:{silent.getsockname()[1]}"
        provider = {"issuer": issuer, "client_id": "a", "client_secret": "b", "public_url": issuer}
        assert (
            api.put("/provider", json=provider).json()["error"].endswith("failed: it does not answer in time")
        )
    assert "failed: it cannot be reached" in api.put("/provider", json=provider).json()["error"]


def test_login_takes_an_address_from_the_page_and_an_invitation_lists_its_weight(cli, home, store):
    url = served(home)
    assert f"Signed in to {url} as" in cli("login", f"{url}/#/runs?tag=a", "--token", home.token).out
    cli("invite", "--limit", "weight=3")
    assert "weight 3" in cli("invite", "--list").out
