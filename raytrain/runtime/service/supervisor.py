"""The service's one lasting process. It is Ray's driver, and restarts the other processes when they die."""

import logging
import math
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import ray

from raytrain.control.assignments import Ending
from raytrain.control.runs.endings import end_attempt
from raytrain.control.upkeep import health
from raytrain.errors import RaytrainError
from raytrain.home import Home
from raytrain.runtime import actors, ray_compat
from raytrain.runtime.cache_actor import CacheActor
from raytrain.runtime.cluster.autoscaler import Autoscaler
from raytrain.runtime.recorder import Recorder
from raytrain.runtime.scheduler.actor import Scheduler
from raytrain.runtime.scheduler.gc import remove_leaks
from raytrain.runtime.service import environment
from raytrain.runtime.service.launcher import (
    ARCHIVE_SECONDS,
    CHECKPOINT_SECONDS,
    END_COMMANDS_SIGNAL,
    SUPERVISOR_MODULE,
    Options,
)
from raytrain.runtime.service.watchdog import Watchdog
from raytrain.store import Store
from raytrain.store.attempts import OpenAttempt
from raytrain.types.runs import Outcome, YieldCause

log = logging.getLogger(SUPERVISOR_MODULE)  # `__name__` is "__main__" here.

API_MODULE = "raytrain.server.serving"
UPLOADER_MODULE = "raytrain.runtime.uploader"
# Each loop that has a heartbeat runs either in an actor of the same name, or in a subprocess.
ACTOR_OF_LOOP = {health.SCHEDULER: Scheduler, health.RECORDER: Recorder, health.TOKEN_CACHE: CacheActor}
MODULE_OF_LOOP = {health.API: API_MODULE, health.ARCHIVE: UPLOADER_MODULE, health.PUBLISHER: UPLOADER_MODULE}

RESTART_SECONDS = 1.0  # The least time between two starts of the same actor or subprocess.
UPLOADER_EXIT_SECONDS = 15.0
# An embedded Ray has no dashboard to feed, and its idle processes and timers take time from training.
QUIET_RAY = {
    "prestart_worker_first_driver": False,
    "enable_worker_prestart": False,
    "num_workers_soft_limit": 0,
    "idle_worker_killing_time_threshold_ms": 60_000,  # A new process for a task takes over a second.
    "enable_metrics_collection": False,
    "enable_timeline": False,
    "event_stats": False,
    "task_events_report_interval_ms": 0,
    "raylet_report_resources_period_milliseconds": 500,
}
_IMPORT_ERROR = re.compile(r"^(ModuleNotFound|Import)Error: .*", re.MULTILINE)


class _ServingActor(NamedTuple):
    handle: Any
    serve_ref: Any  # Ray's reference to the `serve` call, which ends only when the actor fails.


class Supervisor:
    def __init__(self, home: Home, listener_fd: int) -> None:
        self._home = home
        self._listener_fd = listener_fd
        self._store = Store(home.store_file)
        self._watchdog = Watchdog(home)
        self._stopping = threading.Event()
        self._must_end_commands = False
        self._subprocesses: dict[str, subprocess.Popen[bytes]] = {}  # by module
        self._actors: dict[str, _ServingActor] = {}  # by name
        self._started_at: dict[str, float] = {}  # by module or name

    def run(self, options: Options, mark: str) -> None:
        self._reset_after_last_service()
        self._ensure_api()
        self._init_ray(options, mark)
        for signum in (signal.SIGTERM, signal.SIGINT, END_COMMANDS_SIGNAL):
            signal.signal(signum, self._handle_stop_signal)
        remove_leaks(self._home)
        log.info("started")
        try:
            while not self._stopping.is_set():
                self._supervise_once()
            self._drain()
        finally:
            self._kill_actors()
            Autoscaler(options.autoscaling_config).withdraw_request()
        self._wait_for_archive()
        self._stop_uploader()
        ray.shutdown()
        log.info("stopped")

    def _reset_after_last_service(self) -> None:
        self._interrupt_worker_attempts("the service ended without a checkpoint")
        self._store.cluster.set_view(None)
        self._store.cluster.set_unusable_gpus({})
        self._store.cluster.set_stopping(False)

    def _handle_stop_signal(self, signum: int, _: object) -> None:
        if signum == END_COMMANDS_SIGNAL:
            self._must_end_commands = True
        self._stopping.set()

    def _init_ray(self, options: Options, mark: str) -> None:
        embedded_arguments = {} if options.ray_address else _embedded_ray_arguments(options, mark)
        try:
            ray.init(
                options.ray_address or "local",
                namespace=f"raytrain-{self._home.id}",
                log_to_driver=False,
                **embedded_arguments,
            )
        except Exception as error:
            cause = failed_import_in(environment.ray_folder(mark) / "session_latest" / "logs")
            if cause:
                raise RaytrainError(f"one of Ray's processes cannot start: {cause}") from error
            raise
        if embedded_arguments:
            ray_compat.stop_log_monitor()  # It polls for lines to send to a driver that takes none.
        self._store.cluster.set_ray_address(ray.get_runtime_context().gcs_address)

    def _supervise_once(self) -> None:
        self._kill_stalled_loops()
        self._ensure_api()
        self._ensure_uploader()
        for name in ACTOR_OF_LOOP:
            self._ensure_actor(name)
        time.sleep(0.25)

    def _kill_stalled_loops(self) -> None:
        """The watchdog knows no pid for a loop that stalled while starting, so its handle is used too."""
        for loop in self._watchdog.kill_stalled():
            if loop in self._actors:
                ray.kill(self._actors.pop(loop).handle)
            elif loop in MODULE_OF_LOOP:
                process = self._subprocesses.pop(MODULE_OF_LOOP[loop], None)
                if process:
                    process.kill()

    def _claim_start(self, name: str) -> bool:
        """Returns False if the last start was too recent, so that a crash loop does not occupy a core."""
        if time.monotonic() < self._started_at.get(name, -math.inf) + RESTART_SECONDS:
            return False
        self._started_at[name] = time.monotonic()
        return True

    def _ensure_api(self) -> None:
        self._ensure_subprocess(API_MODULE, self._listener_fd)

    def _ensure_uploader(self) -> None:
        """The uploader is first started when there is an archive, or a model to publish."""
        if (
            UPLOADER_MODULE in self._subprocesses
            or self._store.archiving.state().url
            or self._store.publications.due(math.inf)
        ):
            self._ensure_subprocess(UPLOADER_MODULE)

    def _ensure_subprocess(self, module: str, *inherited_fds: int) -> None:
        process = self._subprocesses.get(module)
        is_running = process is not None and process.poll() is None
        if is_running or not self._claim_start(module):
            return
        has_archive = bool(self._store.archiving.state().url)
        for loop, module_of_loop in MODULE_OF_LOOP.items():
            if module_of_loop == module and (loop != health.ARCHIVE or has_archive):
                self._watchdog.heartbeats[loop].note_starting()
        self._subprocesses[module] = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(self._home.root), *map(str, inherited_fds)],
            stdin=subprocess.PIPE,  # The child exits when this pipe closes.
            pass_fds=inherited_fds,
            env=environment.with_user_home() | environment.credentials_of(self._home),
        )

    def _ensure_actor(self, name: str) -> None:
        if name in self._actors:
            self._remove_actor_if_failed(name)
        if name in self._actors or not self._claim_start(name):
            return
        self._watchdog.heartbeats[name].note_starting()
        try:
            handle = actors.start(ACTOR_OF_LOOP[name], name, actors.this_node(), self._home)
        except ValueError as error:  # Ray has not yet released the dead actor's name.
            log.warning("cannot start the %s yet: %s", name, error)
        else:
            self._actors[name] = _ServingActor(handle, handle.serve.remote())

    def _remove_actor_if_failed(self, name: str) -> None:
        ready, _ = ray.wait([self._actors[name].serve_ref], timeout=0)
        if not ready:
            return
        actor = self._actors.pop(name)
        try:
            ray.get(actor.serve_ref)
        except ray.exceptions.RayError as error:
            log.warning("the %s ended, and starts again: %s", name, error)
        ray.kill(actor.handle)

    def _drain(self) -> None:
        """Lets the running attempts write their checkpoints, and interrupts those that are too slow."""
        store = self._store
        store.cluster.set_stopping(True)  # The scheduler then asks the attempts on workers to yield.
        deadline = time.monotonic() + CHECKPOINT_SECONDS
        awaited_attempts = store.attempts.open if self._must_end_commands else self._worker_attempts
        while (attempts := awaited_attempts()) and time.monotonic() < deadline:
            for attempt in attempts:
                if attempt.holding:
                    store.attempts.ask_to_yield(
                        attempt.id.run, YieldCause.SHUTDOWN, "the service was stopped"
                    )
            self._supervise_once()

        self._kill_actors()
        self._interrupt_worker_attempts("the service stopped before its checkpoint was written")
        view = store.cluster.view()
        if view:
            store.cluster.set_view(replace(view, workers=[], coming=[]))

    def _kill_actors(self) -> None:
        while self._actors:
            name, actor = self._actors.popitem()
            ray.kill(actor.handle)
            self._watchdog.heartbeats[name].note_ended()
        remove_leaks(self._home)

    def _wait_for_archive(self) -> None:
        """Waits until the archive has everything, or until an upload that starts after this call fails."""
        archiving = self._store.archiving
        started_at = time.time()
        while True:
            state = archiving.state()
            if not state.url or not archiving.pending() or time.time() >= started_at + ARCHIVE_SECONDS:
                return
            if state.trouble and state.tried_at > started_at:
                return
            self._kill_stalled_loops()
            self._ensure_uploader()
            time.sleep(0.1)

    def _stop_uploader(self) -> None:
        """Closes the uploader's stdin, at which it releases the archive's lease and exits."""
        uploader = self._subprocesses.get(UPLOADER_MODULE)
        if uploader:
            with suppress(subprocess.TimeoutExpired):
                uploader.communicate(timeout=UPLOADER_EXIT_SECONDS)

    def _worker_attempts(self) -> list[OpenAttempt]:
        """Commands and leases are left out, since they go on without the service."""
        return [attempt for attempt in self._store.attempts.open() if not attempt.holding]

    def _interrupt_worker_attempts(self, reason: str) -> None:
        for attempt in self._worker_attempts():
            ending = Ending(Outcome.INTERRUPTED, reason)
            end_attempt(self._home, self._store, attempt.id, ending, attempt.seen_at)


def _embedded_ray_arguments(options: Options, mark: str) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "num_cpus": options.cpus,
        "num_gpus": options.gpus,
        "include_dashboard": False,
        "object_store_memory": environment.OBJECT_STORE_BYTES,
        "_temp_dir": str(environment.ray_folder(mark)),
        "_system_config": QUIET_RAY,
    }
    if options.nodes_at:
        arguments["_node_ip_address"] = options.nodes_at.rpartition(":")[0]
    return arguments


def failed_import_in(logs: Path) -> str | None:
    """Finds an import error in the logs of Ray's processes. Ray itself says only that its node timed out."""
    for path in sorted([*logs.glob("*agent*"), *logs.glob("raylet.err")]):
        match = _IMPORT_ERROR.search(path.read_text(errors="replace"))
        if match:
            return match[0]
    return None


def main(home: Home, listener_fd: int) -> None:
    environment.log_to(home)
    service = home.last_service()
    assert service
    try:
        Supervisor(home, listener_fd).run(Options(**service.options), service.mark)
    except Exception as error:
        log.exception("the service failed")
        ray.shutdown()
        sys.exit(" ".join(str(error).split()))  # `up` shows only the log's last line.


if __name__ == "__main__":
    main(Home(Path(sys.argv[1])), int(sys.argv[2]))
