"""No port is opened to strangers, and no secret sent in the clear, unless the user has said so."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import bcrypt
import pytest
from authlib.integrations.base_client import OAuth2Mixin
from ruamel.yaml import YAML

from raytrain.control.upkeep import webhook
from raytrain.runtime.service.joining import Ticket
from raytrain.utils.versions import node_versions
from tests.server.conftest import api, cli, home, store, values  # noqa: F401
from tests.support.hosts import needs_hosts

# ruff: noqa: F811
CLUSTER = Path(__file__).parents[2] / "cluster"
PRIVATE, PUBLIC, PUBLIC_V6 = "10.99.0.1", "93.184.0.1", "2a00:1::1"
# The command, up to the moment at which it would start Ray.
UNTIL_RAY = """
import os, subprocess, sys
from raytrain.runtime.service import launcher
from raytrain_cli.main import run
def started(*_, **__):
    print("it would start", file=sys.stderr, flush=True)
    os._exit(0)
subprocess.Popen.__init__ = launcher.why_unreachable = started
run()
"""


def on_a_host_with(addresses, *arguments):
    """What the command says, in a network of its own that has those addresses and no way out."""
    steps = ["ip link set lo up", *(f"ip addr add {address} dev lo" for address in addresses), 'exec "$@"']
    command = ["unshare", "--net", "sh", "-ec", "; ".join(steps), "sh", sys.executable, "-c", UNTIL_RAY]
    return subprocess.run([*command, *arguments], capture_output=True, text=True).stderr


@needs_hosts
@pytest.mark.parametrize(
    ("addresses", "options", "said"),
    [
        ([PRIVATE], ["--host", PRIVATE], f"--host {PRIVATE} --allow-http"),
        ([], ["--host", "0.0.0.0"], "--host 0.0.0.0 --allow-http"),
        ([], ["--host", "0.0.0.0", "--allow-http"], "it would start"),
        ([PUBLIC], ["--host", "localhost"], "it would start"),
        ([PUBLIC], ["--nodes-at", PUBLIC], f"{PUBLIC} is a public address"),
        ([PRIVATE, PUBLIC_V6], ["--nodes-at", PRIVATE], f"has the public address {PUBLIC_V6}"),
        ([PUBLIC], ["--nodes-at", PUBLIC, "--allow-public"], "it would start"),
        ([PRIVATE], ["--nodes-at", PRIVATE], "it would start"),
    ],
)
def test_up_opens_nothing_to_strangers_unasked(addresses, options, said):
    assert said in on_a_host_with(addresses, "up", *options)


@needs_hosts
def test_nor_does_a_start_with_the_options_of_the_last_one(home):
    on_a_host_with([], "up", "--host", "0.0.0.0", "--allow-http")
    assert "it would start" in on_a_host_with([], "open")
    last = json.loads(home.service_file.read_text())
    del last["options"]["allow_http"]  # as an earlier release left it
    home.service_file.write_text(json.dumps(last))
    assert "--allow-http" in on_a_host_with([], "open")


@needs_hosts
@pytest.mark.parametrize(
    ("own", "head", "options", "said"),
    [
        (PRIVATE, PUBLIC, [], f"{PUBLIC} is a public address"),
        (PUBLIC, PRIVATE, [], f"has the public address {PUBLIC}"),
        (PUBLIC, PRIVATE, ["--allow-public"], "it would start"),
    ],
)
def test_nor_does_a_machine_that_joins(own, head, options, said):
    code = Ticket(f"{head}:6379", "token", node_versions()).code
    assert said in on_a_host_with([own], "node", "join", code, "--foreground", *options)


def test_a_webhook_is_not_posted_to_in_the_clear_unasked(api, cli, home, store, values, monkeypatch):
    monkeypatch.setattr(webhook, "opener_for", opener := Mock())
    assert "--allow-http" in cli("settings", "--webhook", "http://chat.test/secret", code=2).err
    assert not home.webhook_file.exists()
    cli("settings", "--webhook", "http://chat.test/secret", "--allow-http")
    for is_allowed in (True, False):  # an earlier release stored such a URL without asking
        store.cluster.change_settings(webhook_allows_http=is_allowed)
        opener.reset_mock()
        cli("cancel", api.post("/runs", json={"spec": values}).json()["id"])
        webhook.send_due_notices(home, store, math.inf)
        assert opener.called == is_allowed


def test_a_provider_whose_endpoint_is_plain_http_is_refused(api, home, monkeypatch):
    endpoints = {"token_endpoint": "http://provider.test/token"}
    monkeypatch.setattr(OAuth2Mixin, "load_server_metadata", lambda _: endpoints)
    client = {"client_id": "id", "client_secret": "secret", "public_url": "https://lab.test/"}
    answer = api.put("/provider", json={"issuer": "https://provider.test"} | client)
    assert "token_endpoint is plain HTTP" in answer.text
    assert not home.client_secret_file.exists()


def test_composes_grafana_and_prometheus_ask_for_the_password_that_monitor_makes(tmp_path):
    services = YAML(typ="safe").load((CLUSTER / "compose.yaml").read_text())["services"]
    grafana, prometheus = services["grafana"], services["prometheus"]
    assert "GF_AUTH_ANONYMOUS_ENABLED=false" in (CLUSTER / grafana["env_file"]).read_text()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(services["password"]["entrypoint"], env=os.environ | {"PATH": path}, check=True)
    (web_config,) = (each.partition("=")[2] for each in prometheus["command"] if "web.config" in each)
    files = {
        mount["target"]: tmp_path / mount["volume"]["subpath"]
        for mount in (*grafana["volumes"], *prometheus["volumes"])
        if isinstance(mount, dict)
    }
    password = files[grafana["environment"]["GF_SECURITY_ADMIN_PASSWORD__FILE"]]
    hashed = json.loads(files[web_config].read_text())["basic_auth_users"]["admin"]
    assert bcrypt.checkpw(password.read_bytes(), hashed.encode())
    assert password.stat().st_mode & 0o077 == 0
