"""Every private name of Ray's core that raytrain uses. `train_compat` has those of Ray Train."""

from pathlib import Path
from typing import Any

from ray._private.runtime_env.working_dir import upload_working_dir_if_needed
from ray._private.state import state
from ray.autoscaler.v2.sdk import get_cluster_status

__all__ = ["get_cluster_status"]

HEAD_RESOURCE = "node:__internal_head__"


def available_resources() -> dict[str, dict[str, float]]:
    """By node."""
    return dict(state.available_resources_per_node())


def draining_nodes() -> set[str]:
    return set(state.get_draining_nodes())


def upload_working_dir(folder: Path, scratch: Path) -> dict[str, Any]:
    """A runtime environment with that folder. Ray takes a local one only from a job, not for an actor."""
    wanted = {"working_dir": str(folder)}
    return dict(upload_working_dir_if_needed(wanted, include_gitignore=False, scratch_dir=str(scratch)))
