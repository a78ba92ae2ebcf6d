"""The environment variables, credentials, log and folders of the service's processes."""

import json
import logging
import os
import site
from pathlib import Path

from raytrain.handover import SERVICE_MARK
from raytrain.home import Home

MARK = SERVICE_MARK
OBJECT_STORE_BYTES = 512 * 2**20  # Only shards in transit pass through Ray's object store.
_USER_HOME = "RAYTRAIN_USER_HOME"
_SECRETS = (
    "HF_TOKEN",
    "HUGGING_FACE_HUB_TOKEN",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
)
# These are for a busy machine. There Ray's processes start slowly, and at Ray's default niceness of 15 any
# other program would starve the scheduler and the runs.
PATIENT_RAY = {
    "RAY_agent_register_timeout_ms": "180000",
    "RAY_worker_register_timeout_seconds": "180",
    "RAY_worker_niceness": "0",
}


def for_service(mark: str) -> dict[str, str]:
    """Returns the environment that all of a service's processes inherit."""
    return without_secrets() | {
        MARK: mark,
        "SPT_NOENV": "1",  # Without it, setproctitle overwrites the environment and so the mark.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    }


def for_embedded_ray(home: Home, mark: str, address: str | None = None) -> dict[str, str]:
    """Ray listens only on loopback, unless other machines are to join it at `address`."""
    environment = for_own_ray(home.ray_token_file, mark)
    if address:
        environment["RAY_GCS_SERVER_PORT"] = address.rpartition(":")[2]
    else:
        environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # This keeps Ray on loopback, on Linux too.
    return environment


def for_own_ray(token_file: Path, mark: str) -> dict[str, str]:
    """Returns an environment that keeps Ray behind that token, and away from cloud metadata addresses.

    Ray's head asks those addresses who hosts it, even with usage statistics off, unless it finds
    ~/ray_bootstrap_config.yaml. So this creates a folder with that file, and makes it Ray's HOME.
    """
    folder = ray_folder(mark)
    folder.mkdir(mode=0o700)
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    inherited = {name: value for name, value in for_service(mark).items() if name != "RAY_AUTH_TOKEN"}
    return inherited | {
        "HOME": str(folder),
        _USER_HOME: str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        **PATIENT_RAY,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(token_file),
    }


def without_secrets() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _SECRETS}


def drop_secrets() -> None:
    """Removes secrets from a worker, which needs none and may run a member's code.

    A worker can have inherited them from a `ray start` that raytrain did not run.
    """
    for name in _SECRETS:
        os.environ.pop(name, None)


def save_credentials(home: Home) -> None:
    """Ray's processes inherit the environment of `ray start`, so the service reads these from a file."""
    credentials = {
        name: value for name, value in os.environ.items() if name in _SECRETS or name.startswith("AWS_")
    }
    home.keep_secret(home.credentials_file, json.dumps(credentials))


def credentials_of(home: Home) -> dict[str, str]:
    credentials: dict[str, str] = json.loads(home.credentials_file.read_bytes())
    return credentials


def ray_folder(mark: str) -> Path:
    """Ray's temporary folder. It is not under the home or TMPDIR, as a socket's path has only 107 bytes."""
    return Path("/tmp", f"raytrain-{mark[:10]}")


def restore_user_home() -> None:
    """Actors and tasks need the user's real HOME, for the Hub's and AWS's credentials and caches."""
    if _USER_HOME in os.environ:
        os.environ["HOME"] = os.environ[_USER_HOME]


def with_user_home() -> dict[str, str]:
    """Returns a copy of this process's environment that has the user's real HOME."""
    environment = dict(os.environ)
    if _USER_HOME in environment:
        environment["HOME"] = environment[_USER_HOME]
    return environment


def enter_service_process(home: Home) -> None:
    """Gives one of the service's own actors the user's HOME, the credentials and the service's log."""
    restore_user_home()
    os.environ.update(credentials_of(home))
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
