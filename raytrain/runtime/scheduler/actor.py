"""The scheduler actor: reads the store and the cluster, calls `plan`, and carries the plan out.

All that it keeps in memory can be rebuilt, so it may die at any moment.
"""

import logging
import math
import time
from collections.abc import Sequence

from ray.exceptions import RayError

from raytrain.control.experiments.sweep_progress import SweepProgress
from raytrain.control.fitting.estimates import Timing
from raytrain.control.isolation import Isolation
from raytrain.control.runs import dependencies
from raytrain.control.runs.snapshots import snapshot_of
from raytrain.control.runs.stop_conditions import StopConditions
from raytrain.control.upkeep.ballast import drop_ballast, keep_ballast
from raytrain.control.upkeep.health import SCHEDULER, Heartbeat
from raytrain.home import Home
from raytrain.runtime import actors
from raytrain.runtime.cluster.autoscaler import Autoscaler
from raytrain.runtime.cluster.machines import Machine, Machines
from raytrain.runtime.cluster.view import describe, machine_types_of, workers_of
from raytrain.runtime.scheduler.execution import Execution
from raytrain.runtime.scheduler.keepers import KeptAttempts
from raytrain.runtime.service.environment import enter_service_process
from raytrain.scheduling.plan import plan
from raytrain.scheduling.snapshot import Plan, Wait
from raytrain.store import Store
from raytrain.store.queue import Scheduled
from raytrain.types.runs import KEPT, YieldCause
from raytrain.types.status import ClusterView, Settings
from raytrain.utils.files import is_disk_full

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
CYCLE_SECONDS = 1.0  # when nothing in the store changes
PERIODIC_SECONDS = 5.0
FIRST_VIEW_SECONDS = 20.0  # how long the first view waits for nodes that do not tell their GPUs or memory


class Scheduler:
    def __init__(self, home: Home) -> None:
        enter_service_process(home)
        self._home, self._store, self._node = home, Store(home.store_file), actors.this_node()
        self._heartbeat, self._isolation = Heartbeat(home, SCHEDULER), Isolation(self._store, RayError)
        self._execution = Execution(home, self._store, self._node, self._isolation)
        self._kept = KeptAttempts(home, self._store, self._node, self._isolation)
        self._machines, self._limits = Machines(self._node), StopConditions(self._store, self._isolation)
        self._sweeps = SweepProgress(home, self._store, self._isolation)
        service = home.last_service()
        self._autoscaler = Autoscaler(service.options["autoscaling_config"] if service else None)
        self._reserved: frozenset[str] = frozenset()
        self._waits: list[Wait] | None = None
        self._born_at, self._periodic_at = time.monotonic(), -math.inf
        self._wants_warm_worker = True
        self._last_machines: Sequence[Machine] = ()

    def serve(self) -> None:
        while True:
            self._heartbeat.beat()
            revision, began = self._store.revision(), time.monotonic()
            try:
                self._cycle()
            except Exception as error:
                if not is_disk_full(error):
                    raise
                drop_ballast(self._home)
                time.sleep(CYCLE_SECONDS)
            took = time.monotonic() - began
            due = time.monotonic() + max(CYCLE_SECONDS, 10 * took)
            while time.monotonic() < due and not self._execution.wait_for_an_answer(POLL_SECONDS):
                self._heartbeat.beat()
                if self._store.revision() != revision and time.monotonic() > began + 2 * took:
                    break

    def _cycle(self) -> None:
        store, execution, settings = self._store, self._execution, self._store.cluster.settings()
        execution.reconcile(settings, self._step_seconds)
        self._limits.enforce()
        self._sweeps.advance()
        dependencies.advance(store)
        if store.cluster.is_stopping():
            for attempt in (each for each in store.attempts.open() if not each.holding):
                store.attempts.ask_to_yield(attempt.id.run, YieldCause.SHUTDOWN, "the service was stopped")
            self._kept.reconcile(self._last_machines)
            return
        waiting = store.queue.waiting()
        machines = self._machines.survey(
            settings, store.attempts.open(), execution.pool.idle, waiting, store.cluster.unusable_gpus()
        )
        self._kept.reconcile(machines)
        self._last_machines = machines
        now = time.time()
        decided = plan(
            snapshot_of(store, waiting, [each.node for each in machines], self._reserved, now), now
        )
        self._carry_out(decided, waiting, machines)
        self._publish(decided, machines)
        self._run_periodic_tasks(settings, machines)

    def _step_seconds(self, run_id: str) -> float:
        timing = Timing(self._store)
        return timing.step_seconds(timing.on_workers[run_id])

    def _carry_out(self, decided: Plan, waiting: Sequence[Scheduled], machines: Sequence[Machine]) -> None:
        self._reserved = decided.reserved
        for preemption in decided.preemptions:
            self._store.attempts.ask_to_yield(preemption.run, YieldCause.PREEMPT, preemption.reason)
        if decided.starts:
            self._execution.pool.forget_dead()
        for start in decided.starts:
            self._heartbeat.beat()
            with self._isolation.of("starting its worker", start.run):
                if self._store.runs.kind(start.run) in KEPT:
                    self._kept.start(start, machines)
                else:
                    self._execution.start(start, describe(start.slots, machines))
            if start.was_overdue:
                owner = next(run.owner for run in waiting if run.id == start.run)
                self._store.users.note_overdue_start(owner, time.time())
        self._execution.pool.clear_gpus([slot for start in decided.starts for slot in start.slots])
        self._execution.pool.clear_memory([each.node for each in machines], self._store.attempts.open())
        self._autoscaler.steer(decided.demand, machines)

    def _publish(self, decided: Plan, machines: Sequence[Machine]) -> None:
        if decided.waits or self._waits != []:
            self._store.queue.set_waits(self._told(decided.waits))
            self._waits = decided.waits
        before = self._store.cluster.view()
        is_early = before is None and time.monotonic() < self._born_at + FIRST_VIEW_SECONDS
        if self._machines.has_read_all or not is_early:
            workers = workers_of(machines, self._store.attempts.open())
            view = ClusterView(
                workers,
                self._autoscaler.coming,
                machine_types_of(machines, self._autoscaler.launchable),
                self._machines.statuses(machines),
            )
            if view != before:
                self._store.cluster.set_view(view)

    def _told(self, waits: Sequence[Wait]) -> list[tuple[str, int, str, float | None]]:
        hope = "; the autoscaler is adding a node" if self._autoscaler.coming else ""
        return [(wait.run, wait.place, wait.reason + hope, wait.expected_start) for wait in waits]

    def _run_periodic_tasks(self, settings: Settings, machines: Sequence[Machine]) -> None:
        execution, usable = self._execution, {each.node.id for each in machines if not each.node.drained}
        execution.pool.expire(settings.warm_seconds, usable)
        if time.monotonic() > self._periodic_at + PERIODIC_SECONDS:
            self._periodic_at = time.monotonic()
            execution.remove_leaks(self._store.attempts.open())
            execution.temp_files.clear(
                [each.node.id for each in machines if each.total_cpus or each.total_gpus]
            )
            keep_ballast(self._home)
        # Loading torch takes seconds, which pass while the first run's tokens are made.
        trains_here = any(m.node.id == self._node and (m.total_cpus or m.allowed) for m in machines)
        may_warm = (
            trains_here and self._node in usable and settings.warm_seconds and not execution.has_workers
        )
        if may_warm and (self._wants_warm_worker or self._store.queue.is_anything_preparing()):
            execution.pool.warm_one()
        self._wants_warm_worker = False
