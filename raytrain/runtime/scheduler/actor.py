"""The scheduler actor: reads the store and the cluster, calls `plan`, and carries the plan out.

All that it keeps in memory can be rebuilt, so it may die at any moment.
"""

import math
import time
from collections.abc import Sequence

from ray.exceptions import RayError

from raytrain.control.experiments.sweep_progress import SweepProgress
from raytrain.control.fitting.estimates import Timing
from raytrain.control.fitting.sizes import Sizes
from raytrain.control.isolation import Isolation
from raytrain.control.runs import dependencies
from raytrain.control.runs.snapshots import snapshot_of
from raytrain.control.runs.stop_conditions import StopConditions
from raytrain.control.upkeep.ballast import drop_ballast, keep_ballast
from raytrain.control.upkeep.health import SCHEDULER, Heartbeat
from raytrain.home import Home
from raytrain.runtime import actors
from raytrain.runtime.cluster.autoscaler import Autoscaler
from raytrain.runtime.cluster.machines import ClusterMonitor, Machine
from raytrain.runtime.cluster.view import describe_slots, machine_types_of, worker_statuses
from raytrain.runtime.scheduler.early_proofs import EarlyProofs
from raytrain.runtime.scheduler.execution import WorkerAttempts
from raytrain.runtime.scheduler.keepers import KeeperAttempts
from raytrain.runtime.service.environment import enter_service_process
from raytrain.scheduling.plan import plan
from raytrain.scheduling.snapshot import Plan, Start, Wait
from raytrain.store import Store
from raytrain.store.queue import Scheduled
from raytrain.types.runs import KEPT, YieldCause
from raytrain.types.status import ClusterView, Settings
from raytrain.utils.files import is_disk_full

POLL_SECONDS = 0.05
CYCLE_SECONDS = 1.0  # The time between two cycles while nothing in the store changes.
PERIODIC_SECONDS = 5.0
FIRST_VIEW_SECONDS = 20.0  # The first cluster view waits this long for nodes to report their GPUs and memory.


class Scheduler:
    def __init__(self, home: Home) -> None:
        enter_service_process(home)
        self._home = home
        self._store = Store(home.store_file)
        self._home_node = actors.this_node()
        self._heartbeat = Heartbeat(home, SCHEDULER)
        self._isolation = Isolation(self._store, RayError)

        self._sizes = Sizes(self._store, self._isolation)
        self._workers = WorkerAttempts(home, self._store, self._home_node, self._isolation, self._sizes)
        self._keepers = KeeperAttempts(home, self._store, self._home_node, self._isolation)
        self._early_proofs = EarlyProofs(self._store, self._workers.pool, self._isolation)
        self._cluster = ClusterMonitor(self._home_node)
        self._stop_conditions = StopConditions(self._store, self._isolation)
        self._sweeps = SweepProgress(home, self._store, self._isolation)
        service = home.last_service()
        self._autoscaler = Autoscaler(service.options["autoscaling_config"] if service else None)

        self._reserved: frozenset[str] = frozenset()
        self._elastic_nodes: set[str] = set()  # where a run may grow
        self._store_may_have_waits = True  # An earlier scheduler may have left some.
        self._started_at = time.monotonic()
        self._cleaned_up_at = -math.inf
        self._is_first_cycle = True
        self._last_machines: Sequence[Machine] = ()

    def serve(self) -> None:
        while True:
            self._heartbeat.beat()
            revision = self._store.revision()
            started_at = time.monotonic()
            try:
                self._cycle()
            except Exception as error:
                if not is_disk_full(error):
                    raise
                drop_ballast(self._home)
                time.sleep(CYCLE_SECONDS)
            self._wait_for_next_cycle(revision, started_at)

    def _wait_for_next_cycle(self, revision: int, started_at: float) -> None:
        """Waits until an attempt ends, the store changes, or a cycle is due anyway.

        The waits grow with the time that the last cycle took, so that a long queue does not occupy a core.
        """
        cycle_seconds = time.monotonic() - started_at
        due_at = time.monotonic() + max(CYCLE_SECONDS, 10 * cycle_seconds)
        while time.monotonic() < due_at:
            if self._workers.wait_for_any_result(POLL_SECONDS):
                return
            self._heartbeat.beat()
            if self._store.revision() != revision and time.monotonic() > started_at + 2 * cycle_seconds:
                return

    def _cycle(self) -> None:
        store = self._store
        settings = store.cluster.settings()
        self._workers.reconcile(settings, self._step_seconds)
        self._stop_conditions.enforce()
        self._sweeps.advance()
        dependencies.advance(store)
        if store.cluster.is_stopping():
            self._ask_workers_to_yield()
            self._keepers.reconcile(self._last_machines)
            return

        waiting = store.queue.waiting()
        machines = self._cluster.survey(
            settings=settings,
            attempts=store.attempts.open(),
            idle_workers=self._workers.pool.idle,
            waiting=waiting,
            unusable_gpus=store.cluster.unusable_gpus(),
            elastic_nodes=self._elastic_nodes,
        )
        self._keepers.reconcile(machines)
        self._last_machines = machines

        now = time.time()
        nodes = [machine.node for machine in machines]
        attempts = store.attempts.open()
        elastic = self._sizes.follow(attempts, nodes)
        self._elastic_nodes = {
            slot.node for each in attempts if each.id.run in elastic for slot in each.slots
        }
        decision = plan(snapshot_of(store, waiting, nodes, self._reserved, now, elastic), now)

        self._carry_out(decision, waiting, machines)
        self._publish_waits(decision.waits)
        for attempt in attempts:
            if attempt.id.run in decision.size_reasons:
                store.attempts.set_workers_reason(attempt, decision.size_reasons[attempt.id.run])
        self._publish_cluster_view(machines)
        self._do_housekeeping(settings, machines)
        if not waiting and settings.warm_seconds:
            self._early_proofs.offer(machines)

    def _step_seconds(self, run_id: str) -> float:
        timing = Timing(self._store)
        return timing.step_seconds(timing.on_workers[run_id])

    def _ask_workers_to_yield(self) -> None:
        """Commands and leases are left alone, since they go on without the service."""
        attempts = self._store.attempts
        for attempt in attempts.open():
            if not attempt.holding:
                attempts.ask_to_yield(attempt.id.run, YieldCause.SHUTDOWN, "the service was stopped")

    def _carry_out(self, decision: Plan, waiting: Sequence[Scheduled], machines: Sequence[Machine]) -> None:
        self._reserved = decision.reserved
        for preemption in decision.preemptions:
            self._store.attempts.ask_to_yield(preemption.run, YieldCause.PREEMPT, preemption.reason)
        for resize in decision.resizes:
            self._store.attempts.resize(resize.run, resize.slots, resize.reason)

        pool = self._workers.pool
        if decision.starts:
            pool.forget_dead()
        for start in decision.starts:
            self._heartbeat.beat()
            self._start(start, waiting, machines)
        pool.evict_from_gpus([slot for start in decision.starts for slot in start.slots])
        pool.evict_from_gpus([slot for resize in decision.resizes for slot in resize.slots])
        pool.evict_for_memory([machine.node for machine in machines], self._store.attempts.open())
        self._autoscaler.update(decision.demand, machines)

    def _start(self, start: Start, waiting: Sequence[Scheduled], machines: Sequence[Machine]) -> None:
        with self._isolation.of("starting its worker", start.run):
            if self._store.runs.kind(start.run) in KEPT:
                self._keepers.start(start, machines)
            else:
                self._workers.start(start, describe_slots(start.slots, machines))
        if start.was_overdue:
            owner = next(run.owner for run in waiting if run.id == start.run)
            self._store.users.note_overdue_start(owner, time.time())

    def _publish_waits(self, waits: Sequence[Wait]) -> None:
        """Stores each waiting run's place and reason. A queue that stays empty causes no write."""
        if not waits and not self._store_may_have_waits:
            return
        suffix = "; the autoscaler is adding a node" if self._autoscaler.pending_nodes else ""
        self._store.queue.set_waits(
            [
                (wait.run, wait.place, wait.reason + suffix, wait.expected_start, wait.is_limit)
                for wait in waits
            ]
        )
        self._store_may_have_waits = bool(waits)

    def _publish_cluster_view(self, machines: Sequence[Machine]) -> None:
        stored_view = self._store.cluster.view()
        may_still_wait = stored_view is None and time.monotonic() < self._started_at + FIRST_VIEW_SECONDS
        if may_still_wait and not self._cluster.has_read_all_nodes:
            return
        view = ClusterView(
            workers=worker_statuses(machines, self._store.attempts.open()),
            coming=self._autoscaler.pending_nodes,
            machine_types=machine_types_of(machines, self._autoscaler.launchable),
            nodes=self._cluster.node_statuses(machines),
        )
        if view != stored_view:
            self._store.cluster.set_view(view)

    def _do_housekeeping(self, settings: Settings, machines: Sequence[Machine]) -> None:
        usable_nodes = {machine.node.id for machine in machines if not machine.node.drained}
        self._workers.pool.expire(settings.warm_seconds, usable_nodes)
        if time.monotonic() > self._cleaned_up_at + PERIODIC_SECONDS:
            self._cleaned_up_at = time.monotonic()
            self._clean_up(machines)
        if self._home_node in usable_nodes and self._should_prewarm(settings, machines):
            self._workers.pool.prewarm()
        self._is_first_cycle = False

    def _clean_up(self, machines: Sequence[Machine]) -> None:
        self._workers.remove_leaks(self._store.attempts.open())
        compute_nodes = [machine.node.id for machine in machines if machine.total_cpus or machine.total_gpus]
        self._workers.temp_files.clean(compute_nodes)
        keep_ballast(self._home)

    def _should_prewarm(self, settings: Settings, machines: Sequence[Machine]) -> bool:
        """A worker needs seconds to import torch. They can pass while the first run's data is tokenized."""
        trains_on_home_node = any(
            machine.node.id == self._home_node and (machine.total_cpus or machine.allowed_devices)
            for machine in machines
        )
        if not trains_on_home_node or not settings.warm_seconds or self._workers.has_workers:
            return False
        return self._is_first_cycle or self._store.queue.is_anything_preparing()
