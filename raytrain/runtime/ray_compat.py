"""Every private name of Ray's core that raytrain uses. `train_compat` has those of Ray Train."""

from pathlib import Path
from typing import Any

from ray._private import worker
from ray._private.runtime_env.working_dir import upload_working_dir_if_needed
from ray._private.state import state
from ray.autoscaler.v2.sdk import get_cluster_status

__all__ = ["get_cluster_status"]

HEAD_RESOURCE = "node:__internal_head__"


def available_resources() -> dict[str, dict[str, float]]:
    """Returns the resources that nothing has reserved in Ray, by node id."""
    return dict(state.available_resources_per_node())


def draining_nodes() -> set[str]:
    return set(state.get_draining_nodes())


def stop_log_monitor() -> None:
    """For the Ray that this process has started. `ray.init` has no option to leave the monitor out."""
    node: Any = worker.global_worker.node
    node.kill_log_monitor(check_alive=False)


def upload_working_dir(folder: Path, scratch: Path) -> dict[str, Any]:
    """Uploads the folder, and returns a runtime environment that has it as its working directory.

    Ray's public API takes a local `working_dir` only for a job, and not for an actor.
    """
    runtime_env = {"working_dir": str(folder)}
    return dict(upload_working_dir_if_needed(runtime_env, include_gitignore=False, scratch_dir=str(scratch)))
