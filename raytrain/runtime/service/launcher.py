"""`up` and `down`. It imports no Ray: that is the supervisor's, which it starts."""

import fcntl
import ipaddress
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from filelock import FileLock

from raytrain.errors import BadInput, RaytrainError
from raytrain.home import Home, Service
from raytrain.runtime.service import environment, exposure
from raytrain.runtime.service.processes import is_alive, kill_marked, marked
from raytrain.runtime.service.readiness import is_ready

START_SECONDS = 180
START_TRIES = 3  # Ray gives its own processes 30 s to start, and has no setting for that
_TOO_SLOW = re.compile(r"did not start: .*timed out", re.IGNORECASE)
CHECKPOINT_SECONDS = 600  # how long `down` waits for running runs
ARCHIVE_SECONDS = 600  # and then for the archive
END_COMMANDS = signal.SIGUSR2  # to the supervisor: stop, and end commands and leases too
NO_ARCHIVE = "none"
MAX_LOG_BYTES = 10 * 2**20


@dataclass(frozen=True)
class Options:
    cpus: int | None = None
    gpus: int | None = None
    ray_address: str | None = None
    port: int | None = None
    autoscaling_config: str | None = None
    host: str | None = None
    archive: str | None = None  # None: as it last was
    nodes_at: str | None = None  # the address and port at which other machines join the embedded Ray
    allow_http: bool | None = None  # `host` may take tokens from other machines
    allow_public: bool | None = None  # Ray may listen on a public address


def start(
    home: Home, options: Options | None = None, tell: Callable[[str], None] = lambda _: None
) -> tuple[Service, bool]:
    """The running service, and whether this call started it. Without options, embedded as it last was."""
    home.create()
    with FileLock(home.root / "launch.lock"):
        if service := home.running_service():
            _require_same(service, options or Options())
            _wait_until_ready(home, service)
            return service, False
        _open_databases(home)
        last = _clear_remains(home)
        _follow_a_move(home, last)
        if options is None:
            options = Options(**last.options) if last and not last.options["ray_address"] else Options()
        options, tries = _with_archive(home, options, last, tell), 0
        while True:
            service, tries = _spawn(home, options, last), tries + 1
            try:
                _wait_until_ready(home, service)
                return service, True
            except RaytrainError as error:
                _clear_remains(home)
                if last:
                    home.note_service(last)
                else:
                    home.service_file.unlink()
                if tries == START_TRIES or not _TOO_SLOW.search(str(error)):
                    raise
                tell(f"Ray was too slow to start, so it is tried again ({tries + 1} of {START_TRIES}).")


def stop(home: Home, *, end_commands: bool = False) -> bool:
    """Says whether a service was running."""
    if not home.root.is_dir():
        return False
    with FileLock(home.root / "launch.lock"):
        service = home.running_service()
        for supervisor in [p for p in marked(service.mark) if p.pid == service.pid] if service else ():
            with suppress(psutil.NoSuchProcess):
                supervisor.send_signal(END_COMMANDS if end_commands else signal.SIGTERM)
            deadline = time.monotonic() + CHECKPOINT_SECONDS + ARCHIVE_SECONDS + 30
            while is_alive(supervisor) and time.monotonic() < deadline:
                time.sleep(0.05)
        _clear_remains(home)
        return service is not None


def count_commands(home: Home) -> int:
    """Those that run on without the service."""
    from raytrain.store import Store

    return sum(bool(attempt.holding) for attempt in Store(home.store_file).attempts.open())


def stay_with(home: Home) -> None:
    """Stops the service on SIGTERM or Ctrl-C. Raises if it ends otherwise, so that it is restarted."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while home.running_service():
            time.sleep(0.5)
    except KeyboardInterrupt:
        stop(home)
    else:
        raise RaytrainError(f"the service ended. Its log is {home.service_log}")


def _open_databases(home: Home) -> None:
    """One that is damaged or too new is refused here, before anything else in the home is touched."""
    from raytrain.data.cache.index import CacheIndex
    from raytrain.store import Store

    Store(home.store_file), CacheIndex(home.cache)


def _clear_remains(home: Home) -> Service | None:
    last = home.last_service()
    if last and last.root == str(home.root):  # a copy of a home must leave the original's service alone
        kill_marked(last.mark)
        shutil.rmtree(environment.ray_folder(last.mark), ignore_errors=True)
        home.credentials_file.unlink(missing_ok=True)
        deadline = time.monotonic() + 10
        while home.running_service() and time.monotonic() < deadline:  # a killed process drops its lock last
            time.sleep(0.02)
    return last


def _follow_a_move(home: Home, last: Service | None) -> None:
    """Stored specs name their uploads by a path in the home."""
    from raytrain.store import Store

    if last and last.root != str(home.root):
        old_folder = Home(Path(last.root)).bundles
        Store(home.store_file).extracts.rename_folder(f"{old_folder}/", f"{home.bundles}/")


def _with_archive(home: Home, options: Options, last: Service | None, tell: Callable[[str], None]) -> Options:
    """History comes back before anything serves it."""
    shutil.rmtree(home.scratch, ignore_errors=True)
    if wanted := options.archive or (last and last.options["archive"]):
        from raytrain.archive.restoring import connect

        connect(home, None if wanted == NO_ARCHIVE else wanted, tell)
    return replace(options, archive=wanted or None)


def _require_same(service: Service, options: Options) -> None:
    current = service.options | {"port": urlsplit(service.url).port}
    for name, wanted in asdict(options).items():
        if wanted not in (None, current.get(name)) and not name.startswith("allow_"):
            raise RaytrainError(
                f"the service is running already, without --{name.replace('_', '-')} {wanted}. "
                "`raytrain down` stops it, and its runs go on after the next `up`"
            )


def _spawn(home: Home, options: Options, last: Service | None) -> Service:
    if options.ray_address:
        _check_joinable(options)
    elif options.autoscaling_config:
        raise BadInput("--autoscaling-config describes a cluster that exists, so it needs --ray-address")
    elif options.nodes_at:
        _check_listenable(options.nodes_at)
        exposure.check_ray(options.nodes_at, allow_public=bool(options.allow_public))
    exposure.check_api(options.host, allow_http=bool(options.allow_http))
    environment.keep_credentials(home)
    mark = secrets.token_hex(16)
    if home.service_log.exists() and home.service_log.stat().st_size > MAX_LOG_BYTES:
        home.service_log.replace(home.service_log.with_suffix(".old.log"))
    with (
        _listener(options.host or "127.0.0.1", options.port, last) as listener,
        home.service_lock.open("a") as lock,
        home.service_log.open("a") as log,
    ):
        address, port = listener.getsockname()[:2]
        address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        service = Service(url, 0, mark, str(home.root), asdict(options))
        home.note_service(service)
        fcntl.flock(lock, fcntl.LOCK_EX)  # the supervisor inherits it
        supervisor = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "raytrain.runtime.service.supervisor",
                home.root,
                str(listener.fileno()),
            ],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=home.root,
            env=environment.for_service(mark)
            if options.ray_address
            else environment.for_embedded_ray(home, mark, options.nodes_at),
            pass_fds=(listener.fileno(), lock.fileno()),
            start_new_session=True,
        )
    service = replace(service, pid=supervisor.pid)
    home.note_service(service)
    return service


def _check_joinable(options: Options) -> None:
    """`ray.init` would go on trying a dead address for minutes."""
    if options.cpus is not None or options.gpus is not None or options.nodes_at:
        raise BadInput(
            "--cpus, --gpus and --nodes-at are for the embedded cluster, so they cannot go with --ray-address"
        )
    if options.autoscaling_config:
        from raytrain.runtime.cluster.node_types import read_node_types

        read_node_types(Path(options.autoscaling_config))
    if options.ray_address == "auto":
        return
    host, _, port = str(options.ray_address).rpartition(":")
    if "://" in host or not (host and port.isdecimal() and int(port) < 2**16):
        raise BadInput(f'--ray-address takes "auto" or the head\'s HOST:PORT, not "{options.ray_address}"')
    if trouble := why_unreachable(str(options.ray_address)):
        raise RaytrainError(trouble)


def why_unreachable(address: str) -> str | None:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except OSError as error:
        return f"no Ray cluster answers at {address}: {error.strerror or error}"
    return None


def _check_listenable(address: str) -> None:
    host, _, port = address.rpartition(":")
    try:
        if ipaddress.IPv4Address(host).is_unspecified or not 0 < int(port) < 2**16:
            raise ValueError(address)
    except ValueError:
        raise BadInput(
            f'--nodes-at takes a private address of this machine, such as 10.0.0.1:6379, not "{address}"'
        ) from None
    _listener(host, int(port), None).close()


def _listener(host: str, port: int | None, last: Service | None) -> socket.socket:
    listen = partial(socket.create_server, family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    if last and not port:  # the same port again, so that scrapers and waiting clients find the service
        with suppress(OSError):
            return listen((host, urlsplit(last.url).port))
    try:
        return listen((host, port or 0))
    except OSError as error:
        raise RaytrainError(
            f"cannot listen on {f'port {port} of ' * bool(port)}{host}: {error.strerror}"
        ) from None


def _wait_until_ready(home: Home, service: Service) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not is_ready(service):
        if not home.running_service():
            cause = home.service_log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise RaytrainError(f"the service did not start: {cause}\nIts log is {home.service_log}")
        if time.monotonic() > deadline:
            raise RaytrainError(
                f"the service is not ready after {START_SECONDS} s. Its log is {home.service_log}"
            )
        time.sleep(0.1)
