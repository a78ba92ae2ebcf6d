"""Where one service keeps its state."""

import fcntl
import hashlib
import json
import os
import secrets
import stat
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from raytrain.errors import BadInput
from raytrain.utils.files import make_private_folder, write_atomically

_NETWORK_FILE_SYSTEMS = {
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "ceph", "lustre", "gpfs", "beegfs", "panfs", "wekafs"),
    *("fuse.sshfs", "fuse.glusterfs", "fuse.ceph-fuse", "fuse.juicefs", "fuse.seaweedfs", "fuse.mfs"),
    *("fuse.rclone", "fuse.s3fs", "fuse.gcsfuse", "fuse.blobfuse2"),
}


def _network_file_system_of(path: Path) -> str | None:
    """Its type, such as nfs4, or None on a local disk. The path need not exist yet."""
    import psutil  # It is slow to import, and every command loads this module.

    real_path = path.resolve()
    mounts = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    for folder in (real_path, *real_path.parents):
        if folder in mounts:
            return mounts[folder] if mounts[folder] in _NETWORK_FILE_SYSTEMS else None
    return None


@dataclass(frozen=True)
class Service:
    """A service that was started in a home. `mark` is in the environment of each of its processes."""

    url: str
    pid: int
    mark: str
    root: str
    options: dict[str, Any]


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def default(cls) -> "Home":
        configured = os.environ.get("RAYTRAIN_HOME")
        if configured:
            return cls(Path(configured).expanduser().resolve())
        import platformdirs

        return cls(platformdirs.user_data_path("raytrain"))

    def create(self) -> None:
        self._require_a_local_disk()
        make_private_folder(self.root)
        if self.root.stat().st_mode & stat.S_IXOTH:
            raise BadInput(
                f"every account can look into the home {self.root}, and it is not yours to close. "
                f"Set RAYTRAIN_HOME to a folder of its own, such as {self.root / 'raytrain'}"
            )
        for secret in (self.token_file, self.ray_token_file):
            if not secret.exists():
                write_atomically(secret, secrets.token_hex(32).encode(), mode=0o600, replace=False)

    def _require_a_local_disk(self) -> None:
        """SQLite's write-ahead log is shared through memory, which two machines do not have in common."""
        file_system = _network_file_system_of(self.root)
        if file_system is None:
            return
        if self.store_file.exists():
            remedy = "Run `raytrain down`, move it to a local disk, and set RAYTRAIN_HOME to its new place"
        else:
            remedy = "Set RAYTRAIN_HOME to a folder on a local disk, such as /var/tmp/raytrain-$USER"
        raise BadInput(
            f"the home {self.root} is on a network file system ({file_system}), where SQLite can corrupt "
            f"its store. {remedy}. `raytrain up --archive FOLDER` then keeps a copy of every run on the share"
        )

    def keep_secret(self, path: Path, secret: str) -> None:
        """Secrets are files, so that no copy of the store has one."""
        for folder in (self.root, path.parent):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, secret.encode(), mode=0o600)

    def last_service(self) -> Service | None:
        try:
            return Service(**json.loads(self.service_file.read_bytes()))
        except FileNotFoundError:
            return None

    def note_service(self, service: Service) -> None:
        write_atomically(self.service_file, json.dumps(asdict(service)).encode())

    def running_service(self) -> Service | None:
        """A running service holds a lock, which the system drops however it ends."""
        try:
            with self.service_lock.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return self.last_service()
        except FileNotFoundError:
            pass
        return None

    @property
    def id(self) -> str:
        """Tells this home's actors from those of other homes on the same Ray cluster."""
        return hashlib.sha256(b"id:" + self.ray_token_file.read_bytes()).hexdigest()[:12]

    @property
    def token(self) -> str:
        return self.token_file.read_text().strip()

    @property
    def token_file(self) -> Path:
        return self.root / "token"

    @property
    def ray_token_file(self) -> Path:
        return self.root / "ray-token"

    @property
    def login_file(self) -> Path:
        return self.root / "login.json"

    @property
    def webhook_file(self) -> Path:
        return self.root / "secrets" / "webhook"

    @property
    def client_secret_file(self) -> Path:
        return self.root / "secrets" / "openid-client"

    @property
    def credentials_file(self) -> Path:
        """The Hub's and AWS's variables, while the service runs."""
        return self.root / "secrets" / "environment"

    def hub_token(self, run_id: str, publication_id: str) -> Path:
        return self.root / "secrets" / f"hub-{run_id}{publication_id}"

    def forget_hub_tokens(self, run_id: str) -> None:
        for path in self.root.glob(f"secrets/hub-{run_id}*"):
            path.unlink(missing_ok=True)

    @property
    def scratch(self) -> Path:
        """Emptied at each start."""
        return self.root / "scratch"

    @property
    def uploads(self) -> Path:
        return self.root / "uploads" / "files"

    @property
    def bundles(self) -> Path:
        return self.root / "uploads" / "named"

    @property
    def store_file(self) -> Path:
        return self.root / "store.db"

    @property
    def service_file(self) -> Path:
        return self.root / "service.json"

    @property
    def service_lock(self) -> Path:
        return self.root / "service.lock"

    @property
    def heartbeats(self) -> Path:
        return self.root / "heartbeats"

    @property
    def ballast(self) -> Path:
        return self.root / "ballast"

    @property
    def service_log(self) -> Path:
        return self.root / "service.log"

    @property
    def cache(self) -> Path:
        return self.root / "cache"

    @property
    def tokenizers(self) -> Path:
        """Outside the cache, because a model is useless without its tokenizer."""
        return self.root / "tokenizers"

    @property
    def code(self) -> Path:
        return self.root / "code"

    @property
    def tasks(self) -> Path:
        """What models are scored on, each under its hash."""
        return self.root / "tasks"

    def scored_models(self, run_id: str) -> Path:
        """Links to the models of an evaluation, until it has scored them."""
        return self.runs / run_id / "models"

    @property
    def base_models(self) -> Path:
        return self.root / "models"

    @property
    def runs(self) -> Path:
        return self.root / "runs"

    def checkpoints(self, run_id: str) -> Path:
        return self.runs / run_id / "checkpoints"

    def name_of(self, path: Path) -> str:
        """A path within the home, which is also the file's name in the archive."""
        return str(path.relative_to(self.root))

    def place_for_damaged(self, path: Path) -> Path:
        """A free name in an existing folder. What was a run's own stays with the run, and goes with it."""
        parts = path.relative_to(self.root).parts
        if path.is_relative_to(self.runs):
            place = self.runs.joinpath(parts[1], "damaged", *parts[2:])
        else:
            place = self.root.joinpath("damaged", *parts)
        place.parent.mkdir(parents=True, exist_ok=True)
        number = 1
        while place.exists():
            number += 1
            place = place.with_name(f"{path.name}.{number}")
        return place

    def set_aside(self, path: Path) -> Path | None:
        """Moves a damaged file or folder out of use, if it is there, and returns its new place."""
        return path.rename(self.place_for_damaged(path)) if path.exists() else None

    def outputs(self, run_id: str) -> Path:
        """A run's event files and traces."""
        return self.runs / run_id / "outputs"

    def staging(self, run_id: str, attempt: int | None = None) -> Path:
        """Where an attempt writes checkpoints that are not committed yet."""
        folder = self.runs / run_id / "staging"
        return folder if attempt is None else folder / str(attempt)
