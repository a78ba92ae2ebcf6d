"""The environment of the service's processes."""

import json
import logging
import os
import site
from pathlib import Path

from raytrain.handover import SERVICE_MARK
from raytrain.home import Home

MARK = SERVICE_MARK
OBJECT_STORE_BYTES = 512 * 2**20  # only shards in flight pass through it
_USER_HOME = "RAYTRAIN_USER_HOME"
_SECRETS = (
    "HF_TOKEN",
    "HUGGING_FACE_HUB_TOKEN",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
)
# For a busy machine. At Ray's own niceness of 15, any other program would starve the scheduler and the runs.
PATIENT_RAY = {
    "RAY_agent_register_timeout_ms": "180000",
    "RAY_worker_register_timeout_seconds": "180",
    "RAY_worker_niceness": "0",
}


def for_service(mark: str) -> dict[str, str]:
    return without_secrets() | {
        MARK: mark,
        "SPT_NOENV": "1",  # or Ray's process titles would overwrite the mark
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    }


def for_embedded_ray(home: Home, mark: str, address: str | None = None) -> dict[str, str]:
    """On loopback, unless other machines are to join it at that address."""
    return for_own_ray(home.ray_token_file, mark) | (
        {"RAY_GCS_SERVER_PORT": address.rpartition(":")[2]}
        if address
        else {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    )


def for_own_ray(token_file: Path, mark: str) -> dict[str, str]:
    """Keeps Ray behind that token, and away from cloud metadata addresses.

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
        **PATIENT_RAY,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(token_file),
    }


def without_secrets() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _SECRETS}


def drop_secrets() -> None:
    """A worker needs none, and may run a member's code. Somebody else's `ray start` may have had them."""
    for name in _SECRETS:
        os.environ.pop(name, None)


def keep_credentials(home: Home) -> None:
    """Ray's processes have the environment of `ray start`, so the service's own take these from a file."""
    found = {name: value for name, value in os.environ.items() if name in _SECRETS or name.startswith("AWS_")}
    home.keep_secret(home.credentials_file, json.dumps(found))


def credentials_of(home: Home) -> dict[str, str]:
    credentials: dict[str, str] = json.loads(home.credentials_file.read_bytes())
    return credentials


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
