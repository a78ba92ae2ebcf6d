"""Where one service keeps its state."""

import fcntl
import hashlib
import json
import os
import secrets
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from raytrain.utils.files import write_atomically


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
        if configured := os.environ.get("RAYTRAIN_HOME"):
            return cls(Path(configured).expanduser().resolve())
        import platformdirs

        return cls(platformdirs.user_data_path("raytrain"))

    def create(self) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for secret in (self.token_file, self.ray_token_file):
            if not secret.exists():
                write_atomically(secret, secrets.token_hex(32).encode(), mode=0o600, replace=False)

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

    def outputs(self, run_id: str) -> Path:
        """A run's event files and traces."""
        return self.runs / run_id / "outputs"

    def staging(self, run_id: str, attempt: int | None = None) -> Path:
        """Where an attempt writes checkpoints that are not committed yet."""
        folder = self.runs / run_id / "staging"
        return folder if attempt is None else folder / str(attempt)
