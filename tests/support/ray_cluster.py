"""Ray clusters of several nodes, on loopback alone, for a service to join."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from raytrain.runtime.service.environment import MARK, PATIENT_RAY
from raytrain.runtime.service.processes import kill_marked, marked
from tests.support.ports import free_port
from tests.support.service import NO_REAL_GPUS, titled

_ADD_NODE = """
import sys, time
from ray._private.node import Node
from ray._private.parameter import RayParams
node = Node(
    RayParams(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", num_cpus=int(sys.argv[2]),
        min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0, object_store_memory=2**28),
    head=False, shutdown_at_exit=False, spawn_reaper=False,
)
print(node.node_id, flush=True)
"""
_FAKE = "ray.autoscaler._private.fake_multi_node.node_provider"
_QUICK_HEALTH_CHECKS = {
    "health_check_period_ms": 1000,
    "health_check_timeout_ms": 10000,
    "health_check_failure_threshold": 3,
    "gcs_rpc_server_reconnect_timeout_s": 10,  # A driver that has lost its head occupies a core this long.
}
# Idle workers and timers would take the cores from the runs.
_QUIET = {
    "prestart_worker_first_driver": False,
    "enable_worker_prestart": False,
    "idle_worker_killing_time_threshold_ms": 60_000,  # Or each task may need a new process.
    "enable_metrics_collection": False,
    "enable_timeline": False,
    "event_stats": False,
    "task_events_report_interval_ms": 0,
    "raylet_report_resources_period_milliseconds": 500,
}


class RayCluster:
    def __init__(self, env=None):
        self.folder, self._mark = Path(tempfile.mkdtemp(prefix="rt-", dir="/tmp")), secrets.token_hex(16)
        self.address = f"127.0.0.1:{free_port()}"
        (self.folder / "ray_bootstrap_config.yaml").write_text(
            "{}"
        )  # or the head asks cloud metadata addresses
        (self.folder / "token").write_text(secrets.token_hex(32))
        self.driver_env = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self.folder / "token"),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_TMPDIR": str(self.folder),
        }
        self._env = os.environ | self.driver_env | NO_REAL_GPUS | PATIENT_RAY | (env or {})
        self._env |= {
            "HOME": str(self.folder),
            MARK: self._mark,
            "SPT_NOENV": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAYTRAIN_NODE_CACHE": str(self.folder / "node-cache"),
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill_marked(self._mark)
        shutil.rmtree(self.folder, ignore_errors=True)

    def run(self, *command, env=None):
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            done = subprocess.run(command, env=self._env | (env or {}), stdout=out, stderr=err, timeout=120)
            out.seek(0), err.seek(0)
            assert done.returncode == 0, out.read() + err.read()
            return out.read().strip()

    def start_head(self, cpus, *options, env=None):
        # Ray's launcher removes a dead head's note, which beside surviving nodes looks like a live head.
        (self.folder / "ray/ray_current_cluster").unlink(missing_ok=True)
        self.run(
            *(
                Path(sys.executable).with_name("ray"),
                "start",
                "--head",
                f"--port={self.address.partition(':')[2]}",
            ),
            *(
                f"--num-cpus={cpus}",
                "--num-gpus=0",
                "--include-dashboard=false",
                f"--object-store-memory={200 * 2**20}",
            ),
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
            *(f"--system-config={json.dumps(_QUICK_HEALTH_CHECKS | _QUIET)}", *options),
            env=env,
        )

    def add_node(self, cpus, cache, prefix=()):
        """Returns its id."""
        return self.run(
            *prefix,
            sys.executable,
            "-c",
            _ADD_NODE,
            self.address,
            str(cpus),
            env={"RAYTRAIN_NODE_CACHE": str(cache)},
        )

    def start_autoscaling_head(self, node_resources, max_nodes):
        """Ray's real autoscaler, with its provider that starts nodes on this machine."""
        head_id = self.run(sys.executable, "-c", f"from {_FAKE} import FAKE_HEAD_NODE_ID as i; print(i)")
        flags = (
            "use_node_id_as_ip",
            "disable_node_updaters",
            "disable_launch_config_check",
            "launch_multiple",
        )
        provider = {"type": "external", "module": f"{_FAKE}.FakeMultiNodeProvider", "head_node_id": head_id}
        config = {
            "cluster_name": "test",
            "max_workers": max_nodes,
            "idle_timeout_minutes": 0.1,
            "upscaling_speed": 1.0,
            "provider": provider | dict.fromkeys(flags, True) | {"gcs_address": self.address},
            "head_node_type": "ray.head.default",
            "available_node_types": {
                "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
                "trainer": {
                    "resources": node_resources,
                    "node_config": {},
                    "min_workers": 0,
                    "max_workers": max_nodes,
                },
            },
            "auth": {},
            "docker": {},
            "file_mounts": {},
            "cluster_synced_files": [],
            **{f"{name}_commands": [] for name in ("initialization", "setup", "head_setup", "worker_setup")},
            **{f"{name}_start_ray_commands": [] for name in ("head", "worker")},
        }
        (self.folder / "autoscaler.yaml").write_text(json.dumps(config))
        env = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        env |= dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), head_id)
        self.start_head(0, f"--autoscaling-config={self.folder / 'autoscaler.yaml'}", env=env)

    def processes(self, title):
        return titled(marked(self._mark), title)
