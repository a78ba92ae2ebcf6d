"""A head and two machines that join it, on separate hosts."""

import hashlib
import shutil
import time

import pytest

from tests.support.hosts import HEAD_ADDRESS, Hosts, needs_hosts
from tests.support.service import ENDLESS, Service, eventually, titled

pytestmark = needs_hosts
# So that a cut is noticed in seconds.
IMPATIENT = {
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "4000",
    "RAY_health_check_failure_threshold": "4",
}
SECRETS = {"HF_TOKEN": "hf_ofthehead", "AWS_SECRET_ACCESS_KEY": "of-the-head"}
SPY = """import os, torch
def loss():
    print("sees", sorted(name for name in os.environ if name in ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY")))
    return lambda logits, targets: torch.nn.functional.cross_entropy(logits, targets, reduction="none")
"""


def states(head):
    return {node["host"]: node["state"] for node in head.json("node", "ls")}


def trained(head, *changes):
    return head.json("submit", head.spec, *changes, "--wait")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, pytestconfig):
    folder, env = tmp_path_factory.mktemp("hosts"), {} if pytestconfig.getoption("cut_seconds") else IMPATIENT
    with Hosts(folder, ["one", "two"]) as hosts:

        def on(name):
            own = {"RAYTRAIN_NODE_CACHE": str(folder / name / "cache"), "TMPDIR": str(folder / name)}
            return Service(folder / name, env=env | own | SECRETS, prefix=hosts.prefix(name))

        with on("head") as head:
            head.cli("up", "--cpus", 0, "--gpus", 0, "--nodes-at", HEAD_ADDRESS)
            command = head.cli("node", "add").stdout.split()[1:]
            nodes = [
                on(name).popen(*command, "--cpus", 1, "--gpus", 0, "--foreground") for name in ("one", "two")
            ]
            eventually(lambda: states(head) == dict.fromkeys(("head", "one", "two"), "ok"), pause=2)
            yield hosts, head, folder
    for node in nodes:
        node.communicate(timeout=30)
    for own in folder.glob("*/home/node.mark"):
        shutil.rmtree(f"/tmp/raytrain-{own.read_text()[:10]}", ignore_errors=True)


def test_what_a_sent_command_wrote_comes_from_another_hosts_disk(cluster):
    _, head, folder = cluster
    script = "hostname > where; head -c 20M /dev/urandom > model; sha256sum model > sum"
    (folder / "head/empty").mkdir()
    in_empty = Service(folder / "head", env=head.env, prefix=(*head.prefix, "env", "--chdir=empty"))
    run = in_empty.json("run", "--anywhere", "--wait", "--", "sh", "-c", script)["id"]
    head.cli("files", run, "got")
    got = folder / "head/got"
    assert (got / "where").read_text() in ("one\n", "two\n")
    assert hashlib.sha256((got / "model").read_bytes()).hexdigest() == (got / "sum").read_text().split()[0]
    eventually(lambda: not list(folder.glob("*/cache/commands/*")))


def test_a_fine_tune_with_own_code_trains_across_both_and_never_sees_a_secret(cluster):
    hosts, head, folder = cluster
    base = trained(head)
    (folder / "head/code").mkdir(), (folder / "head/code/spy.py").write_text(SPY)
    changes = f"model={{from: {base['id']}}}", "data.tokenizer=null", "loss.factory=code/spy.py:loss"
    run = trained(head, *changes, "resources.workers=2", "optimizer.lr=1e-3")
    assert {worker["host"] for worker in run["workers"]} == {"one", "two"}
    assert run["val_loss"] < base["val_loss"]
    assert "sees []" in head.cli("logs", run["id"]).stdout
    nodes = head.json("node", "ls")
    assert len({node["address"] for node in nodes}) == 3
    assert all(node["free_bytes"] and node["versions"] == nodes[0]["versions"] for node in nodes)
    (raylet,) = titled(hosts.processes("head"), "raylet/raylet")
    assert not SECRETS.keys() & raylet.environ().keys()


def test_a_run_leaves_a_host_that_is_cut_off_and_the_host_comes_back_by_itself(cluster, pytestconfig):
    hosts, head, _ = cluster
    run = head.json("submit", head.spec, ENDLESS, "checkpoint.every=10")["id"]
    first = eventually(lambda: (now := head.json("show", run))["step"] > 30 and now, pause=1)
    hosts.set_link(host := first["workers"][0]["host"], "down")
    ends_at = time.monotonic() + pytestconfig.getoption("cut_seconds")
    eventually(lambda: states(head)[host] == "lost", pause=2)
    moved = eventually(
        lambda: (
            len((now := head.json("show", run))["history"]) > 1 and now["history"][1]["first_step"] and now
        ),
        pause=2,
    )
    assert moved["workers"][0]["host"] != host
    head.cli("cancel", run), head.cli("drain", moved["workers"][0]["host"])
    time.sleep(max(0, ends_at - time.monotonic()))
    hosts.set_link(host, "up")
    eventually(lambda: states(head)[host] == "ok", pause=2)
    assert trained(head)["workers"][0]["host"] == host
