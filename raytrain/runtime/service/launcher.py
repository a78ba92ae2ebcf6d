"""`raytrain up` and `raytrain down`. Only the supervisor that is started here imports Ray."""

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
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from filelock import FileLock

from raytrain.errors import BadInput, RaytrainError
from raytrain.home import Home, Service
from raytrain.runtime.service import environment, exposure
from raytrain.runtime.service.processes import is_alive, kill_marked, marked
from raytrain.runtime.service.readiness import is_ready

SUPERVISOR_MODULE = "raytrain.runtime.service.supervisor"
START_SECONDS = 180
START_TRIES = 3  # Ray gives its own processes 30 s to start, and has no setting for that.
CHECKPOINT_SECONDS = 600  # `down` waits this long for running runs to write their checkpoints,
ARCHIVE_SECONDS = 600  # and then this long for the archive.
END_COMMANDS_SIGNAL = signal.SIGUSR2  # It stops the supervisor as SIGTERM does, and ends commands and leases.
NO_ARCHIVE = "none"
MAX_LOG_BYTES = 10 * 2**20
_RAY_TIMED_OUT = re.compile(r"did not start: .*timed out", re.IGNORECASE)
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Options:
    """The options of `raytrain up`. They are stored in the home, where the supervisor reads them."""

    cpus: int | None = None
    gpus: int | None = None
    ray_address: str | None = None
    port: int | None = None
    autoscaling_config: str | None = None
    host: str | None = None
    archive: str | None = None  # None keeps the archive of the last start.
    nodes_at: str | None = None  # The address and port at which other machines join the embedded Ray.
    allow_http: bool | None = None  # Whether `host` may take tokens from other machines.
    allow_public: bool | None = None  # Whether Ray may listen on a public address.


def start(
    home: Home, options: Options | None = None, tell: Callable[[str], None] = lambda _: None
) -> tuple[Service, bool]:
    """Returns the running service, and whether this call started it."""
    home.create()
    with FileLock(home.root / "launch.lock"):
        service = home.running_service()
        if service:
            _require_same_options(service, options or Options())
            _wait_until_ready(home, service)
            return service, False

        _check_databases(home)
        last = _clean_up_last_service(home)
        _update_paths_if_moved(home, last)
        if options is None:
            options = _default_options(last)
        shutil.rmtree(home.scratch, ignore_errors=True)
        options = _connect_archive(home, options, last, tell)
        return _start_with_retries(home, options, last, tell), True


def stop(home: Home, *, end_commands: bool = False) -> bool:
    """Returns whether a service was running."""
    if not home.root.is_dir():
        return False
    with FileLock(home.root / "launch.lock"):
        service = home.running_service()
        if service:
            _stop_supervisor(service, END_COMMANDS_SIGNAL if end_commands else signal.SIGTERM)
        _clean_up_last_service(home)
        return service is not None


def count_commands(home: Home) -> int:
    """Counts the commands and leases, which run on without the service."""
    from raytrain.store import Store

    return sum(1 for attempt in Store(home.store_file).attempts.open() if attempt.holding)


def run_in_foreground(home: Home) -> None:
    """Stays in the foreground, and stops the service on SIGTERM or Ctrl-C.

    It raises if the service ends in any other way, so that a service manager restarts it.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while home.running_service():
            time.sleep(0.5)
    except KeyboardInterrupt:
        stop(home)
    else:
        raise RaytrainError(f"the service ended. Its log is {home.service_log}")


def why_unreachable(address: str) -> str | None:
    """Returns why no connection can be made to a Ray head at this HOST:PORT, or None if one can."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except OSError as error:
        return f"no Ray cluster answers at {address}: {error.strerror or error}"
    return None


def last_line_of(log: Path) -> str:
    return log.read_text(errors="replace").strip().rpartition("\n")[2]


def _stop_supervisor(service: Service, signum: signal.Signals) -> None:
    # The mark proves that the pid still belongs to the supervisor.
    supervisor = next((process for process in marked(service.mark) if process.pid == service.pid), None)
    if supervisor is None:
        return
    with suppress(psutil.NoSuchProcess):
        supervisor.send_signal(signum)
    deadline = time.monotonic() + CHECKPOINT_SECONDS + ARCHIVE_SECONDS + 30
    while is_alive(supervisor) and time.monotonic() < deadline:
        time.sleep(0.05)


def _require_same_options(service: Service, options: Options) -> None:
    current = service.options | {"port": urlsplit(service.url).port}
    for name, wanted in asdict(options).items():
        if wanted not in (None, current.get(name)) and not name.startswith("allow_"):
            flag = "--" + name.replace("_", "-")
            raise RaytrainError(
                f"the service is running already, without {flag} {wanted}. "
                "`raytrain down` stops it, and its runs go on after the next `up`"
            )


def _check_databases(home: Home) -> None:
    """Opening a database refuses one that is damaged or too new, before anything else in the home changes."""
    from raytrain.data.cache.index import CacheIndex
    from raytrain.store import Store

    Store(home.store_file)
    CacheIndex(home.cache)


def _clean_up_last_service(home: Home) -> Service | None:
    """Kills what is left of the service that was last started in this home, and returns its record."""
    last = home.last_service()
    if last and last.root == str(home.root):  # A copy of a home must leave the original's service alone.
        kill_marked(last.mark)
        shutil.rmtree(environment.ray_folder(last.mark), ignore_errors=True)
        home.credentials_file.unlink(missing_ok=True)
        # A killed process may hold the service's lock a moment longer.
        deadline = time.monotonic() + 10
        while home.running_service() and time.monotonic() < deadline:
            time.sleep(0.02)
    return last


def _update_paths_if_moved(home: Home, last: Service | None) -> None:
    """Stored specs name their uploads by an absolute path in the home."""
    from raytrain.store import Store

    if last and last.root != str(home.root):
        old_folder = Home(Path(last.root)).bundles
        Store(home.store_file).extracts.rename_folder(f"{old_folder}/", f"{home.bundles}/")


def _default_options(last: Service | None) -> Options:
    """A start without options uses an embedded Ray, with the last options if those were for one too."""
    if last and not last.options["ray_address"]:
        return Options(**last.options)
    return Options()


def _connect_archive(
    home: Home, options: Options, last: Service | None, tell: Callable[[str], None]
) -> Options:
    """Restores the archive's history before the API serves any. Returns the options with that archive."""
    archive = options.archive
    if not archive and last:
        archive = last.options["archive"]
    if archive:
        from raytrain.archive.restoring import connect

        connect(home, None if archive == NO_ARCHIVE else archive, tell)
    return replace(options, archive=archive or None)


def _start_with_retries(
    home: Home, options: Options, last: Service | None, tell: Callable[[str], None]
) -> Service:
    tries = 0
    while True:
        service = _spawn(home, options, last)
        tries += 1
        try:
            _wait_until_ready(home, service)
            return service
        except RaytrainError as error:
            _undo_failed_start(home, last)
            if tries == START_TRIES or not _RAY_TIMED_OUT.search(str(error)):
                raise
            tell(f"Ray was too slow to start, so it is tried again ({tries + 1} of {START_TRIES}).")


def _undo_failed_start(home: Home, last: Service | None) -> None:
    """Puts the last service's record back, so that the next start does not reuse options that failed."""
    _clean_up_last_service(home)
    if last:
        home.note_service(last)
    else:
        home.service_file.unlink()


def _spawn(home: Home, options: Options, last: Service | None) -> Service:
    """Starts the supervisor, which inherits the API's listening socket and the service's lock."""
    _check_options(options)
    environment.save_credentials(home)
    mark = secrets.token_hex(16)
    _rotate_log(home)
    with (
        _listen(options.host or "127.0.0.1", options.port, last) as listener,
        home.service_lock.open("a") as lock,
        home.service_log.open("a") as log,
    ):
        # The mark is recorded first, so that the processes can be found even if this one is killed.
        service = Service(
            url=_url_of(listener), pid=0, mark=mark, root=str(home.root), options=asdict(options)
        )
        home.note_service(service)
        fcntl.flock(lock, fcntl.LOCK_EX)
        supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", SUPERVISOR_MODULE, home.root, str(listener.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=home.root,
            env=_supervisor_environment(home, options, mark),
            pass_fds=(listener.fileno(), lock.fileno()),
            start_new_session=True,
        )
    service = replace(service, pid=supervisor.pid)
    home.note_service(service)
    return service


def _supervisor_environment(home: Home, options: Options, mark: str) -> dict[str, str]:
    if options.ray_address:
        return environment.for_service(mark)
    return environment.for_embedded_ray(home, mark, options.nodes_at)


def _rotate_log(home: Home) -> None:
    if home.service_log.exists() and home.service_log.stat().st_size > MAX_LOG_BYTES:
        home.service_log.replace(home.service_log.with_suffix(".old.log"))


def _check_options(options: Options) -> None:
    if options.ray_address:
        _check_options_for_existing_cluster(options)
        _check_ray_address(options.ray_address)
    elif options.autoscaling_config:
        raise BadInput("--autoscaling-config describes a cluster that exists, so it needs --ray-address")
    elif options.nodes_at:
        _check_nodes_at(options.nodes_at)
        exposure.check_ray(options.nodes_at, allow_public=bool(options.allow_public))
    exposure.check_api(options.host, allow_http=bool(options.allow_http))


def _check_options_for_existing_cluster(options: Options) -> None:
    if options.cpus is not None or options.gpus is not None or options.nodes_at:
        raise BadInput(
            "--cpus, --gpus and --nodes-at are for the embedded cluster, so they cannot go with --ray-address"
        )
    if options.autoscaling_config:
        from raytrain.runtime.cluster.node_types import read_node_types

        read_node_types(Path(options.autoscaling_config))


def _check_ray_address(address: str) -> None:
    """`ray.init` would go on trying a dead address for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    is_port = port.isdecimal() and int(port) < 2**16
    if not host or "://" in host or not is_port:
        raise BadInput(f'--ray-address takes "auto" or the head\'s HOST:PORT, not "{address}"')
    reason = why_unreachable(address)
    if reason:
        raise RaytrainError(reason)


def _check_nodes_at(address: str) -> None:
    host, _, port = address.rpartition(":")
    try:
        is_valid = not ipaddress.IPv4Address(host).is_unspecified and 0 < int(port) < 2**16
    except ValueError:
        is_valid = False
    if not is_valid:
        raise BadInput(
            f'--nodes-at takes a private address of this machine, such as 10.0.0.1:6379, not "{address}"'
        )
    _listen(host, int(port), last=None).close()  # This fails if the address is another's, or is in use.


def _listen(host: str, port: int | None, last: Service | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if last and not port:
        # The last port is tried first, so that Prometheus and waiting clients find the service again.
        with suppress(OSError):
            return socket.create_server((host, urlsplit(last.url).port), family=family)
    try:
        return socket.create_server((host, port or 0), family=family)
    except OSError as error:
        place = f"port {port} of {host}" if port else host
        raise RaytrainError(f"cannot listen on {place}: {error.strerror}") from None


def _url_of(listener: socket.socket) -> str:
    """Returns the URL at which this machine reaches the socket."""
    address, port = listener.getsockname()[:2]
    address = _LOOPBACK_OF_WILDCARD.get(address, address)
    if ":" in address:
        address = f"[{address}]"
    return f"http://{address}:{port}"


def _wait_until_ready(home: Home, service: Service) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not is_ready(service):
        if not home.running_service():
            cause = last_line_of(home.service_log)
            raise RaytrainError(f"the service did not start: {cause}\nIts log is {home.service_log}")
        if time.monotonic() > deadline:
            raise RaytrainError(
                f"the service is not ready after {START_SECONDS} s. Its log is {home.service_log}"
            )
        time.sleep(0.1)
