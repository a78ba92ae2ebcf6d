"""The environment of the service's processes."""

import logging
import os
import site
from pathlib import Path

from raytrain.handover import SERVICE_MARK
from raytrain.home import Home

MARK = SERVICE_MARK
_USER_HOME = "RAYTRAIN_USER_HOME"
# For a busy machine. At Ray's own niceness of 15, any other program would starve the scheduler and the runs.
PATIENT_RAY = {
    "RAY_agent_register_timeout_ms": "180000",
    "RAY_worker_register_timeout_seconds": "180",
    "RAY_worker_niceness": "0",
}


def for_service(mark: str) -> dict[str, str]:
    return os.environ | {
        MARK: mark,
        "SPT_NOENV": "1",  # or Ray's process titles would overwrite the mark
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    }


def for_embedded_ray(home: Home, mark: str) -> dict[str, str]:
    """Keeps Ray on loopback, behind this home's own token, and away from cloud metadata addresses.

    Ray's head asks those addresses who hosts it, even with usage statistics off, unless it finds
    ~/ray_bootstrap_config.yaml. So it gets a home folder of its own that holds one.
    """
    folder = ray_folder(mark)
    folder.mkdir(mode=0o700)
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    inherited = {name: value for name, value in for_service(mark).items() if name != "RAY_AUTH_TOKEN"}
    return inherited | {
        "HOME": str(folder),
        _USER_HOME: str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        **PATIENT_RAY,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(home.ray_token_file),
    }


def ray_folder(mark: str) -> Path:
    """Not under the home or TMPDIR: the paths of Ray's sockets may have 107 bytes at most."""
    return Path("/tmp", f"raytrain-{mark[:10]}")


def restore_user_home() -> None:
    """Actors and tasks need the user's real one, for Hub and AWS credentials and caches."""
    if _USER_HOME in os.environ:
        os.environ["HOME"] = os.environ[_USER_HOME]


def with_user_home() -> dict[str, str]:
    return os.environ | ({"HOME": os.environ[_USER_HOME]} if _USER_HOME in os.environ else {})


def enter_service_process(home: Home) -> None:
    restore_user_home()
    log_to(home)


def log_to(home: Home) -> None:
    handler = logging.FileHandler(home.service_log)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    log = logging.getLogger("raytrain")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False


def node_folder() -> Path:
    """Where a node other than the service's keeps copies of shards, and checkpoints in transit."""
    import platformdirs

    return Path(os.environ.get("RAYTRAIN_NODE_CACHE") or platformdirs.user_cache_path("raytrain"))
