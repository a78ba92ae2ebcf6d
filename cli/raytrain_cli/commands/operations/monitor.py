"""`monitor`: the installed Prometheus and Grafana, on loopback behind a password, wired to the service."""

import base64
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit
from urllib.request import Request

import typer

import raytrain
from raytrain.errors import RaytrainError
from raytrain.home import Home
from raytrain.utils.files import write_atomically
from raytrain.utils.http import opener_for
from raytrain_cli.connect import is_remote, started_client
from raytrain_cli.options import Json
from raytrain_cli.output import print_json, say, tell

commands = typer.Typer()
START_SECONDS = 120
USER = "admin"
GET_PROMETHEUS = (
    "`apt install prometheus`, `conda install -c conda-forge prometheus`, or see prometheus.io/download"
)
GET_GRAFANA = "see grafana.com/grafana/download, or run both with cluster/compose.yaml"
Port = Annotated[int | None, typer.Option(min=1, max=65535, help="Its port. Default: a free one.")]


@commands.command()
def monitor(
    prometheus_port: Port = None,
    grafana_port: Port = None,
    password: Annotated[
        bool, typer.Option("--password", help="Only print the password of both, which is made if need be.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run Prometheus and Grafana with raytrain's dashboards and alerts, until Ctrl-C."""
    from filelock import FileLock, Timeout  # slow to import, and every command loads this module

    home = Home.default()
    folder = home.root / "monitor"
    if password:
        secret = _keep_password(home, folder)
        if as_json:
            print_json({"user": USER, "password": secret})
        else:
            say(secret)
        return
    if not shutil.which("prometheus"):
        raise RaytrainError(f"Prometheus is not installed: {GET_PROMETHEUS}\nFor Grafana, {GET_GRAFANA}")
    service = started_client()
    service.status()
    secret = _keep_password(home, folder)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        with FileLock(folder / "lock", timeout=0), ExitStack() as stack:
            _configure(folder, service.url, service.token)
            servers = _Servers(folder, stack, secret)
            prometheus = servers.start_prometheus(prometheus_port)
            _announce(
                {"prometheus": prometheus, "grafana": servers.start_grafana(grafana_port, prometheus)},
                as_json,
            )
            while True:
                time.sleep(1)
                servers.require_alive()
                if not is_remote() and (running := home.running_service()):
                    _point_at(folder, running.url)  # a new service may have a new port
    except Timeout:
        raise RaytrainError("`raytrain monitor` is running already for this home") from None
    except KeyboardInterrupt:
        tell("Stopped. The history stays for the next time.")


def _announce(urls: dict[str, str | None], as_json: bool) -> None:
    if not urls["grafana"]:
        tell(f"Grafana is not installed, so there are no dashboards: {GET_GRAFANA}")
    if as_json:
        print_json(urls)
    else:
        say("\n".join(f"{name.title()} is at {url}" for name, url in urls.items() if url))
    tell(f"Sign in as {USER}, with the password that `raytrain monitor --password` prints.")


def _keep_password(home: Home, folder: Path) -> str:
    """Every account of the machine reaches loopback, so both servers ask for it."""
    import bcrypt

    home.create()
    folder.mkdir(mode=0o700, exist_ok=True)
    if not (folder / "password").exists():
        write_atomically(folder / "password", secrets.token_urlsafe(24).encode(), mode=0o600)
    password = (folder / "password").read_text().strip()
    if not 0 < len(password.encode()) <= 72:
        raise RaytrainError(f"{folder / 'password'} must hold a password of 1 to 72 bytes")
    users = {USER: bcrypt.hashpw(password.encode(), bcrypt.gensalt(10)).decode()}
    write_atomically(folder / "web.yml", json.dumps({"basic_auth_users": users}).encode(), mode=0o600)
    return password


def bundled_dashboards() -> Path:
    package = Path(raytrain.__file__).parent
    in_the_wheel = package / "_bundled/dashboards"
    return in_the_wheel if in_the_wheel.exists() else package.parent / "dashboards"


def _configure(folder: Path, url: str, token: str) -> None:
    shutil.copytree(bundled_dashboards(), folder, dirs_exist_ok=True)
    write_atomically(folder / "token", token.encode(), mode=0o600)
    _point_at(folder, url)


def _point_at(folder: Path, url: str) -> None:
    parts = urlsplit(url)
    labels = {"__scheme__": parts.scheme, "__metrics_path__": f"{parts.path}/metrics", "instance": "raytrain"}
    targets = json.dumps([{"targets": [parts.netloc], "labels": labels}]).encode()
    if (folder / "targets.json").read_bytes() != targets:
        write_atomically(folder / "targets.json", targets)


def _address(port: int | None) -> str:
    try:
        with socket.create_server(("127.0.0.1", port or 0)) as trial:
            return f"127.0.0.1:{trial.getsockname()[1]}"
    except OSError as error:
        raise RaytrainError(f"cannot listen on port {port}: {os.strerror(error.errno or 0)}") from None


def _bundled_plugins(installed: Path) -> Path:
    """From Grafana 13.2, Prometheus is one of them. The .deb moves them from /usr/share to /var."""
    own = installed / "data/plugins-bundled"
    moved = (installed / "../../../var/lib/grafana/plugins-bundled").resolve()
    return moved if not os.path.isdir(own) and os.path.isdir(moved) else own  # noqa: PTH112  (never raises)


def _end_with_its_children(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)


class _Servers:
    def __init__(self, folder: Path, stack: ExitStack, password: str) -> None:
        self._folder = folder
        self._stack = stack
        self._password = password
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start_prometheus(self, port: int | None) -> str:
        address = _address(port)
        options = [
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=history",
            "--web.config.file=web.yml",
            f"--web.listen-address={address}",
        ]
        credentials = base64.b64encode(f"{USER}:{self._password}".encode()).decode()
        probe = Request(f"http://{address}/-/ready", headers={"Authorization": f"Basic {credentials}"})
        return self._start("prometheus", ["prometheus", *options], {}, address, probe)

    def start_grafana(self, port: int | None, prometheus: str) -> str | None:
        program = shutil.which("grafana", path=f"{os.environ.get('PATH', '')}:/usr/sbin")
        if not program:
            return None
        prefix = Path(program).resolve().parents[1]
        address = _address(port)
        own = self._folder / "grafana"
        places = (prefix, prefix / "share/grafana", Path("/usr/share/grafana"))
        installed = next((place for place in places if (place / "conf/defaults.ini").exists()), prefix)
        lines = (own / "settings.env").read_text().splitlines()
        settings = dict(line.split("=", 1) for line in lines if line.startswith("GF_")) | {
            "GF_SERVER_HTTP_PORT": address.partition(":")[2],
            "GF_SECURITY_ADMIN_PASSWORD": self._password,
            "GF_PATHS_PROVISIONING": str(own / "provisioning"),
            "GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH": str(own / "boards/cluster.json"),
            **{f"GF_PATHS_{name.upper()}": str(own / name) for name in ("data", "logs", "plugins")},
            "GF_PATHS_BUNDLED_PLUGINS": str(_bundled_plugins(installed)),
            "RAYTRAIN_PROMETHEUS": prometheus,
            "RAYTRAIN_BOARDS": str(own / "boards"),
        }
        # The .deb's program is a wrapper, which adds a --config that only Grafana's own account can read.
        command = [
            shutil.which("grafana", path=installed / "bin") or program,
            "server",
            f"--homepath={installed}",
        ]
        return self._start("grafana", command, settings, address, Request(f"http://{address}/api/health"))

    def _start(
        self, name: str, command: list[str], settings: dict[str, str], address: str, probe: Request
    ) -> str:
        with (self._folder / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(
                command,
                cwd=self._folder,
                env=os.environ | settings,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        self._processes[name] = self._stack.enter_context(process)
        self._stack.callback(_end_with_its_children, process)
        url = f"http://{address}"
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            self.require_alive()
            try:
                opener_for(url).open(probe, timeout=2).close()
            except OSError:
                time.sleep(0.2)
            else:
                return url
        raise RaytrainError(f"{name} does not answer; its log is {self._folder / name}.log")

    def require_alive(self) -> None:
        for name, process in self._processes.items():
            if process.poll() is not None:
                raise RaytrainError(f"{name} ended; its log is {self._folder / name}.log")
