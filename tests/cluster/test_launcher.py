"""The launcher's files under Ray's real autoscaler and updater. A stand-in takes the place of SSH."""

import subprocess
from unittest.mock import Mock

import pytest
import yaml
from ray.autoscaler._private.autoscaler import StandardAutoscaler
from ray.autoscaler._private.load_metrics import LoadMetrics
from ray.autoscaler._private.providers import _get_node_provider
from ray.autoscaler._private.updater import NodeUpdater
from ray.autoscaler._private.util import prepare_config, with_envs
from ray.autoscaler.tags import (
    TAG_RAY_NODE_KIND,
    TAG_RAY_NODE_STATUS,
    TAG_RAY_RUNTIME_CONFIG,
    TAG_RAY_USER_NODE_TYPE,
)

from tests.cluster.test_files import CLUSTER, documents_of
from tests.support.service import eventually


class FakeSsh:
    """Records each command, and runs none."""

    def __init__(self):
        self.commands = []

    def check_call(self, command, **_):
        self.commands.append(" ".join(command))
        return b""

    check_output = check_call


def ray_start_commands(config, role):
    return [command for command in config[f"{role}_start_ray_commands"] if "ray start" in command]


@pytest.mark.parametrize("workers", [1, 3])
def test_every_one_of_your_own_machines_is_started(workers, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    (tmp_path / "ray").mkdir()
    (config,) = documents_of("own-machines.yaml")
    # `ray up` turns autoscaler v2 on. The config must turn it off again, so that the one below is what runs.
    (start,) = with_envs(ray_start_commands(config, "head"), {"RAY_enable_autoscaler_v2": "1"})
    before_ray_start = start.replace("ulimit -n 65536;", "").partition("ray start")[0]
    script = before_ray_start + "printenv RAY_enable_autoscaler_v2"
    assert subprocess.check_output(["bash", "-c", script]) == b"0\n"

    addresses = [f"127.0.0.{number}" for number in range(2, 2 + workers)]
    ssh = FakeSsh()
    config["provider"] |= {"head_ip": "127.0.0.1", "worker_ips": addresses}
    key = tmp_path / "key"
    key.touch()
    config["auth"]["ssh_private_key"] = str(key)
    config = prepare_config(config | {"file_mounts": {}, "cluster_name": f"test-{workers}"})
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    tags = {
        TAG_RAY_NODE_KIND: "head",
        TAG_RAY_USER_NODE_TYPE: config["head_node_type"],
        TAG_RAY_NODE_STATUS: "up-to-date",
    }
    _get_node_provider(config["provider"], config["cluster_name"]).create_node({}, tags, 1)
    autoscaler = StandardAutoscaler(
        str(tmp_path / "config.yaml"), LoadMetrics(), Mock(), process_runner=ssh, update_interval_s=0
    )

    def started():
        autoscaler.update()
        return sorted(
            address
            for address in addresses
            for command in ssh.commands
            if f"@{address} " in command and "ray start" in command
        )

    eventually(lambda: started() == addresses, 30)


def test_the_key_that_is_copied_to_the_head_is_the_clusters_own():
    assert documents_of("own-machines.yaml")[0]["auth"]["ssh_private_key"] == "~/.ssh/raytrain"


@pytest.mark.parametrize("name", ["aws.yaml", "gcp.yaml"])
def test_a_head_that_was_set_up_before_still_mounts_its_home_first(name):
    (config,) = documents_of(name)
    ran = []
    provider = Mock()
    provider.node_tags.return_value = {TAG_RAY_RUNTIME_CONFIG: "same"}
    provider.is_terminated.return_value = False
    provider.get_command_runner.return_value = Mock(
        run=lambda command, **_: ran.append(command), run_init=lambda **_: False
    )
    setup = config["setup_commands"] + config.get("head_setup_commands", [])
    NodeUpdater(
        node_id="head",
        provider_config={"type": "any"},  # With "aws", the updater would also set CloudWatch up.
        provider=provider,
        auth_config=config["auth"],
        cluster_name="test",
        file_mounts={},
        initialization_commands=[],
        setup_commands=setup,
        ray_start_commands=config["head_start_ray_commands"],
        runtime_hash="same",
        file_mounts_contents_hash=None,
        is_head_node=True,
    ).run()
    assert not any("install-node.sh" in command for command in ran)
    assert "mount-home.sh" in ran[1]
    assert "/etc/fstab" in (CLUSTER / "mount-home.sh").read_text()
    providers_default = name == "aws.yaml"
    assert config["provider"].get("cache_stopped_nodes", providers_default) is False


@pytest.mark.parametrize("name", ["aws.yaml", "gcp.yaml", "own-machines.yaml"])
def test_ray_starts_with_its_usual_limit_of_open_files(name):
    (config,) = documents_of(name)
    for role in ("head", "worker"):
        (start,) = ray_start_commands(config, role)
        assert start.startswith("ulimit -n 65536;")


def test_kuberays_workers_have_the_time_to_checkpoint():
    from ray._private import ray_constants

    (group,) = documents_of("kuberay.yaml")[-1]["spec"]["workerGroupSpecs"]
    pod = group["template"]["spec"]
    (drain,) = [variable for variable in pod["containers"][0]["env"] if "DRAIN" in variable["name"]]
    assert hasattr(ray_constants, drain["name"])
    assert 600 <= int(drain["value"]) < pod["terminationGracePeriodSeconds"]
