"""The service's one lasting process. It is Ray's driver, and keeps the API and the actors alive."""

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
from typing import Any

import ray

from raytrain.control.assignments import Ending
from raytrain.control.runs.endings import end_attempt
from raytrain.control.upkeep import health
from raytrain.errors import RaytrainError
from raytrain.home import Home
from raytrain.runtime import actors
from raytrain.runtime.cache_actor import CacheActor
from raytrain.runtime.cluster.autoscaler import Autoscaler
from raytrain.runtime.recorder import Recorder
from raytrain.runtime.scheduler.actor import Scheduler
from raytrain.runtime.scheduler.gc import remove_leaks
from raytrain.runtime.service import environment
from raytrain.runtime.service.launcher import ARCHIVE_SECONDS, CHECKPOINT_SECONDS, END_COMMANDS, Options
from raytrain.runtime.service.watchdog import Watchdog
from raytrain.store import Store
from raytrain.store.attempts import OpenAttempt
from raytrain.types.runs import Outcome, YieldCause

log = logging.getLogger("raytrain.runtime.service.supervisor")

ACTORS = {health.SCHEDULER: Scheduler, health.RECORDER: Recorder, health.TOKEN_CACHE: CacheActor}
API, UPLOADER = "raytrain.server.serving", "raytrain.runtime.uploader"
PROGRAMS = {health.API: API, health.ARCHIVE: UPLOADER, health.PUBLISHER: UPLOADER}
RESTART_SECONDS = 1.0
UPLOADER_EXIT_SECONDS = 15.0
# An embedded Ray has no dashboard to feed, and its idle processes and timers take time from training.
QUIET_RAY = {
    "prestart_worker_first_driver": False,
    "enable_worker_prestart": False,
    "num_workers_soft_limit": 0,
    "idle_worker_killing_time_threshold_ms": 5000,
    "enable_metrics_collection": False,
    "enable_timeline": False,
    "event_stats": False,
    "task_events_report_interval_ms": 0,
    "raylet_report_resources_period_milliseconds": 500,
}


class Supervisor:
    def __init__(self, home: Home, listener: int) -> None:
        self._home, self._listener, self._store = home, listener, Store(home.store_file)
        self._stopping, self._watchdog = threading.Event(), Watchdog(home)
        self._ends_commands = False
        self._programs: dict[str, subprocess.Popen[bytes]] = {}
        self._serving: dict[str, tuple[Any, Any]] = {}  # each actor, and the call that lasts as long as it
        self._started_at: dict[str, float] = {}

    def run(self, options: Options, mark: str) -> None:
        self._interrupt_open_attempts("the service ended without a checkpoint")
        self._store.cluster.set_view(None)
        self._store.cluster.set_unusable_gpus({})
        self._store.cluster.set_stopping(False)
        self._keep_api()
        self._connect(options, mark)
        for number in (signal.SIGTERM, signal.SIGINT, END_COMMANDS):
            signal.signal(number, self._stop)
        remove_leaks(self._home)
        log.info("started")
        try:
            while not self._stopping.is_set():
                self._keep_alive()
            self._wind_down()
        finally:
            self._end_actors()
            Autoscaler(options.autoscaling_config).withdraw()
        self._let_the_archive_catch_up()
        self._end_uploader()
        ray.shutdown()
        log.info("stopped")

    def _stop(self, number: int, _: object) -> None:
        self._ends_commands |= number == END_COMMANDS
        self._stopping.set()

    def _connect(self, options: Options, mark: str) -> None:
        embedded: dict[str, Any] = {
            "num_cpus": options.cpus,
            "num_gpus": options.gpus,
            "include_dashboard": False,
            "object_store_memory": environment.OBJECT_STORE_BYTES,
            "_temp_dir": str(environment.ray_folder(mark)),
            "_system_config": QUIET_RAY,
        }
        if options.nodes_at:
            embedded["_node_ip_address"] = options.nodes_at.rpartition(":")[0]
        try:
            ray.init(
                options.ray_address or "local",
                namespace=f"raytrain-{self._home.id}",
                log_to_driver=False,
                **({} if options.ray_address else embedded),
            )
        except Exception as error:
            if cause := failed_import_in(environment.ray_folder(mark) / "session_latest" / "logs"):
                raise RaytrainError(f"one of Ray's processes cannot start: {cause}") from error
            raise
        self._store.cluster.set_ray_address(ray.get_runtime_context().gcs_address)

    def _end_stalled_loops(self) -> None:
        """The watchdog knows no process of a loop that stalled while it started."""
        for loop in self._watchdog.kill_stalled():
            if loop in self._serving:
                ray.kill(self._serving.pop(loop)[0])
            elif program := self._programs.pop(PROGRAMS.get(loop, ""), None):
                program.kill()

    def _keep_alive(self) -> None:
        self._end_stalled_loops()
        self._keep_api()
        self._keep_uploader()
        for name in ACTORS:
            self._keep_actor(name)
        time.sleep(0.25)

    def _keep_uploader(self) -> None:
        if (
            UPLOADER in self._programs
            or self._store.archiving.state().url
            or self._store.publications.due(math.inf)
        ):
            self._keep_program(UPLOADER)

    def _may_start(self, name: str) -> bool:
        if time.monotonic() < self._started_at.get(name, -RESTART_SECONDS) + RESTART_SECONDS:
            return False
        self._started_at[name] = time.monotonic()
        return True

    def _keep_api(self) -> None:
        self._keep_program(API, self._listener)

    def _keep_program(self, module: str, *descriptors: int) -> None:
        is_up = module in self._programs and self._programs[module].poll() is None
        if not is_up and self._may_start(module):
            has_archive = self._store.archiving.state().url
            for loop, owner in PROGRAMS.items():
                if owner == module and (loop != health.ARCHIVE or has_archive):
                    self._watchdog.heartbeats[loop].note_starting()
            command = [sys.executable, "-P", "-m", module, str(self._home.root), *map(str, descriptors)]
            self._programs[module] = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                pass_fds=descriptors,
                env=environment.with_user_home() | environment.credentials_of(self._home),
            )

    def _keep_actor(self, name: str) -> None:
        if name in self._serving and ray.wait([self._serving[name][1]], timeout=0)[0]:
            actor, call = self._serving.pop(name)
            try:
                ray.get(call)
            except ray.exceptions.RayError as error:
                log.warning("the %s ended, and starts again: %s", name, error)
            ray.kill(actor)
        if name not in self._serving and self._may_start(name):
            self._watchdog.heartbeats[name].note_starting()
            try:
                actor = actors.start(ACTORS[name], name, actors.this_node(), self._home)
            except ValueError as error:  # Ray has not yet let go of the name
                log.warning("cannot start the %s yet: %s", name, error)
            else:
                self._serving[name] = actor, actor.serve.remote()

    def _wind_down(self) -> None:
        self._store.cluster.set_stopping(True)
        deadline = time.monotonic() + CHECKPOINT_SECONDS
        awaited = self._store.attempts.open if self._ends_commands else self._on_workers
        while (attempts := awaited()) and time.monotonic() < deadline:
            for attempt in (each for each in attempts if each.holding):
                self._store.attempts.ask_to_yield(
                    attempt.id.run, YieldCause.SHUTDOWN, "the service was stopped"
                )
            self._keep_alive()
        self._end_actors()
        self._interrupt_open_attempts("the service stopped before its checkpoint was written")
        if view := self._store.cluster.view():
            self._store.cluster.set_view(replace(view, workers=[], coming=[]))

    def _end_actors(self) -> None:
        while self._serving:
            name, (actor, _) = self._serving.popitem()
            ray.kill(actor)
            self._watchdog.heartbeats[name].note_ended()
        remove_leaks(self._home)

    def _let_the_archive_catch_up(self) -> None:
        """Until it has everything, or a try that began from now on has failed."""
        archiving, since = self._store.archiving, time.time()
        while (
            (state := archiving.state()).url and archiving.pending() and time.time() < since + ARCHIVE_SECONDS
        ):
            if state.trouble and state.tried_at > since:
                return
            self._end_stalled_loops()
            self._keep_uploader()
            time.sleep(0.1)

    def _end_uploader(self) -> None:
        """Once its pipe is closed, it gives the archive's lease back and exits."""
        if uploader := self._programs.get(UPLOADER):
            with suppress(subprocess.TimeoutExpired):
                uploader.communicate(timeout=UPLOADER_EXIT_SECONDS)

    def _on_workers(self) -> list[OpenAttempt]:
        """Commands and leases go on without the service."""
        return [attempt for attempt in self._store.attempts.open() if not attempt.holding]

    def _interrupt_open_attempts(self, why: str) -> None:
        for attempt in self._on_workers():
            end_attempt(
                self._home, self._store, attempt.id, Ending(Outcome.INTERRUPTED, why), attempt.seen_at
            )


def failed_import_in(logs: Path) -> str | None:
    """Of such a fault, Ray says only that its node timed out."""
    for path in sorted([*logs.glob("*agent*"), *logs.glob("raylet.err")]):
        if found := re.search(
            r"^(ModuleNotFound|Import)Error: .*", path.read_text(errors="replace"), re.MULTILINE
        ):
            return found[0]
    return None


def main(home: Home, listener: int) -> None:
    environment.log_to(home)
    service = home.last_service()
    assert service
    try:
        Supervisor(home, listener).run(Options(**service.options), service.mark)
    except Exception as error:
        log.exception("the service failed")
        ray.shutdown()
        sys.exit(" ".join(str(error).split()))  # `up` shows the log's last line


if __name__ == "__main__":
    main(Home(Path(sys.argv[1])), int(sys.argv[2]))
