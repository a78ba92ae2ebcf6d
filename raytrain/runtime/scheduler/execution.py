"""Runs attempts on worker actors, and keeps what Ray runs in step with the store's open attempts."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray

from raytrain.control.assignments import Assignment, Ending, Launch
from raytrain.control.fitting.sizes import Sizes
from raytrain.control.isolation import Isolation
from raytrain.control.kinds import kind_of
from raytrain.control.runs.endings import end_attempt
from raytrain.home import Home
from raytrain.runtime.actors import cause_of_death
from raytrain.runtime.scheduler.gc import TempFileCleaner, group_tag, remove_leaks
from raytrain.runtime.scheduler.pool import PooledWorker, WarmPool, real_gpu_of
from raytrain.runtime.scheduler.post_mortem import PostMortem
from raytrain.runtime.scheduler.standbys import Standbys
from raytrain.runtime.worker.actor import MAX_SHARING
from raytrain.runtime.worker.custom_code import runtime_env_of
from raytrain.scheduling.snapshot import Start
from raytrain.store import Store
from raytrain.store.attempts import AttemptId, OpenAttempt
from raytrain.types.runs import Outcome, Slot
from raytrain.types.status import Settings

GRACE_SECONDS = 2.0  # A worker that gives an attempt up within this time is not killed, and so stays warm.
RESIZE_GRACE_SECONDS = 8.0  # the same for a gang that is to shrink, whose ranks are slow to start again
BORROWED_HANG_SECONDS = 300.0  # A gang that only the scheduler asked for is given up sooner.
HANG_STEPS = 20  # A run with slow steps hangs only after the time of this many has passed without progress.
_OUTCOMES_THAT_KEEP_WORKER = (
    Outcome.FINISHED,
    Outcome.STOPPED,
    Outcome.YIELDED,
    Outcome.CANCELLED,
    Outcome.FAILED,
)


def _is_worker_reusable(ending: Ending) -> bool:
    """After a CUDA error, a process cannot use its GPU again."""
    if ending.is_step_fault or ending.unusable_gpu:
        return False
    return ending.outcome in _OUTCOMES_THAT_KEEP_WORKER


def _may_be_caused_by_neighbour(ending: Ending) -> bool:
    """Whether another run in the same process may be to blame for this ending."""
    if ending.unusable_gpu:
        return False
    return ending.outcome in (Outcome.LOST, Outcome.OUT_OF_MEMORY) or ending.is_step_fault


@dataclass
class _RunningAttempt:
    worker: PooledWorker
    assignment: Assignment
    result_ref: Any  # Ray's reference to the `Ending` that the worker returns.
    advances: int = -1
    advanced_at: float = field(default_factory=time.monotonic)
    unwanted_since: float | None = None
    post_mortem: PostMortem | None = None


class WorkerAttempts:
    """The attempts that run on worker actors. `KeeperAttempts` has those of commands and leases."""

    def __init__(self, home: Home, store: Store, home_node: str, isolation: Isolation, sizes: Sizes) -> None:
        self._home = home
        self._store = store
        self._home_node = home_node
        self._isolation = isolation
        self._sizes = sizes
        self._standbys = Standbys(store, sizes)
        self.pool = WarmPool(home_node)
        self.temp_files = TempFileCleaner(home, home_node)
        self._running: dict[AttemptId, _RunningAttempt] = {}

    @property
    def has_workers(self) -> bool:
        return bool(self._running or self.pool.idle)

    def start(self, start: Start, where: str) -> None:
        """Records a new attempt in the store, and then hands it to a worker."""
        launch = self._launch_of(start.run, start.slots)
        worker = self._worker_for(launch, start.slots)
        try:
            attempt_id = self._store.attempts.start(
                start.run,
                actor=worker.name,
                slots=start.slots,
                where=where,
                borrowed_from=start.borrowed_from,
                was_overdue=start.was_overdue,
            )
            if attempt_id:  # The run may have left the queue since the plan was made.
                self._assign(self._store.attempts.open(attempt_id.run)[0], worker)
        finally:
            self._put_back_if_idle(worker)

    def wait_for_any_result(self, timeout: float) -> bool:
        """Returns whether a worker has ended an attempt, or has died."""
        result_refs = [running.result_ref for running in self._running.values() if not running.post_mortem]
        if not result_refs:
            time.sleep(timeout)
            return False
        ready, _ = ray.wait(result_refs, timeout=timeout)
        return bool(ready)

    def reconcile(self, settings: Settings, step_seconds: Callable[[str], float]) -> None:
        attempts = [attempt for attempt in self._store.attempts.open() if not attempt.holding]
        for closed_id in self._running.keys() - {attempt.id for attempt in attempts}:
            ray.kill(self._running.pop(closed_id).worker.actor)
        self._standbys.keep_only(self._running)
        for attempt in attempts:
            with self._isolation.of("following its worker", attempt.id.run):
                if attempt.id in self._running:
                    self._follow(attempt, settings.hang_seconds, step_seconds)
                else:
                    self._adopt(attempt)

    def remove_leaks(self, attempts: Sequence[OpenAttempt]) -> None:
        busy_workers = {attempt.actor for attempt in attempts}
        idle_workers = {worker.name for worker in self.pool.idle}
        remove_leaks(self._home, workers_in_use=busy_workers | idle_workers)

    def _launch_of(self, run_id: str, slots: Sequence[Slot]) -> Launch:
        return kind_of(self._store, run_id).launch(self._store, run_id, slots)

    def _worker_for(self, launch: Launch, slots: tuple[Slot, ...]) -> PooledWorker:
        if launch.code:
            return self.pool.start_for_custom_code(slots[0], self._runtime_env(launch.code))
        return self._busy_worker_to_share(launch, slots[0]) or self.pool.take(slots, launch.affinity)

    def _runtime_env(self, code: str) -> dict[str, Any]:
        try:
            return runtime_env_of(self._home, code)
        except OSError:  # The run then fails on its worker, which cannot import the run's code.
            return {"env_vars": {"RAYTRAIN_MISSING_CODE": code}}

    def _may_share_process(self, launch: Launch) -> bool:
        return launch.may_share_process and self._store.cluster.settings().share_processes

    def _busy_worker_to_share(self, launch: Launch, slot: Slot) -> PooledWorker | None:
        """Finds a worker on the same device that runs similar attempts, and has room for one more."""
        if not self._may_share_process(launch):
            return None
        for running in self._running.values():
            other = running.assignment
            is_on_same_device = other.slots[0].node == slot.node and other.slots[0].device == slot.device
            if (
                other.shares_process
                and is_on_same_device
                and other.launch.affinity == launch.affinity
                and self._attempt_count(running.worker) < MAX_SHARING
            ):
                return running.worker
        return None

    def _attempt_count(self, worker: PooledWorker) -> int:
        return sum(running.worker.name == worker.name for running in self._running.values())

    def _put_back_if_idle(self, worker: PooledWorker) -> None:
        if self._attempt_count(worker) == 0:
            self.pool.put_back(worker)

    def _assignment(self, attempt: AttemptId, worker: PooledWorker, slots: tuple[Slot, ...]) -> Assignment:
        launch = self._launch_of(attempt.run, slots)
        return Assignment(
            attempt=attempt,
            launch=launch,
            slots=slots,
            home=self._home,
            home_node=self._home_node,
            cache_budget_bytes=self._store.cluster.settings().cache_budget_bytes,
            group_tag=group_tag(self._home, worker.name),
            shares_process=self._may_share_process(launch),
        )

    def _assign(self, attempt: OpenAttempt, worker: PooledWorker) -> None:
        """A worker that has the attempt already does not start it again, so this is safe to repeat."""
        assignment = self._assignment(attempt.id, worker, attempt.slots)
        worker.has_run_custom_code = bool(assignment.launch.code)
        worker.affinities.add(assignment.launch.affinity)
        if len(attempt.slots) == 1:
            worker.gpu = real_gpu_of(attempt.slots[0])
        result_ref = worker.actor.run.remote(assignment)
        self._running[attempt.id] = _RunningAttempt(worker, assignment, result_ref)

    def _adopt(self, attempt: OpenAttempt) -> None:
        """Takes over an attempt that an earlier scheduler started."""
        if not attempt.is_current:  # `remove_leaks` kills its worker, once no other attempt uses that.
            self._end(attempt, Ending(Outcome.CANCELLED), keep_worker=False)
            return
        try:
            actor = ray.get_actor(attempt.actor)
        except ValueError:
            self._end(attempt, Ending(Outcome.LOST, "its worker is gone"), keep_worker=False)
        else:
            slot = attempt.slots[0]
            worker = PooledWorker(name=attempt.actor, actor=actor, node=slot.node, gpu=real_gpu_of(slot))
            self._assign(attempt, worker)
            if not attempt.next_slots:  # Its growth may have been called off just before the restart.
                actor.dismiss_standby.remote(attempt.id, None)

    def _follow(
        self, attempt: OpenAttempt, hang_seconds: float, step_seconds: Callable[[str], float]
    ) -> None:
        ending = self._poll_result(attempt)
        if ending:
            self._end(attempt, ending, keep_worker=_is_worker_reusable(ending))
            return
        ending = self._ending_if_unwanted(attempt) or self._ending_if_hung(
            attempt, hang_seconds, step_seconds
        )
        if ending:
            self._end(attempt, ending, keep_worker=False)
            return
        worker = self._running[attempt.id].worker
        self._standbys.follow(attempt, worker.actor, partial(self._assignment, attempt.id, worker))

    def _poll_result(self, attempt: OpenAttempt) -> Ending | None:
        """Returns None while the attempt runs, and while the cause of its worker's death is looked for."""
        running = self._running[attempt.id]
        if not running.post_mortem:
            ready, _ = ray.wait([running.result_ref], timeout=0)
            if not ready:
                return None
            try:
                ending: Ending = ray.get(running.result_ref)
            except ray.exceptions.RayError as error:
                ending = Ending(Outcome.LOST, cause_of_death(error))
            is_explained = ending.outcome is not Outcome.LOST or ending.is_step_fault or ending.unusable_gpu
            if is_explained:
                return ending
            readings = self._store.attempts.readings(attempt.id.run)
            running.post_mortem = PostMortem(attempt, ending, readings, self._home_node)
        return running.post_mortem.ending()

    def _ending_if_unwanted(self, attempt: OpenAttempt) -> Ending | None:
        """An attempt that is cancelled, or must yield before its first step, has no checkpoint to write."""
        running = self._running[attempt.id]
        is_unwanted = not attempt.is_current or (attempt.is_yielding and not attempt.has_begun)
        if not is_unwanted:
            running.unwanted_since = None
            return None
        now = time.monotonic()
        if running.unwanted_since is None:
            running.unwanted_since = now
        if now - running.unwanted_since > (GRACE_SECONDS if attempt.is_leaving else RESIZE_GRACE_SECONDS):
            return Ending(Outcome.YIELDED)
        return None

    def _ending_if_hung(
        self, attempt: OpenAttempt, hang_seconds: float, step_seconds: Callable[[str], float]
    ) -> Ending | None:
        running = self._running[attempt.id]
        now = time.monotonic()
        if attempt.advances != running.advances:
            running.advances = attempt.advances
            running.advanced_at = now
        if not attempt.has_begun:  # Start-up is slow, so it gets at least the default time.
            hang_seconds = max(hang_seconds, Settings.hang_seconds)
        if attempt.borrowed_gpus:
            hang_seconds = min(hang_seconds, BORROWED_HANG_SECONDS)

        stalled_seconds = now - running.advanced_at
        if stalled_seconds > hang_seconds and stalled_seconds > HANG_STEPS * step_seconds(attempt.id.run):
            return Ending(
                Outcome.LOST,
                f"it hung: no progress for {stalled_seconds:,.0f} s",
                is_step_fault=len(attempt.slots) == 1,  # A gang may hang on its network instead.
                has_hung=True,
            )
        return None

    def _end(self, attempt: OpenAttempt, ending: Ending, *, keep_worker: bool) -> None:
        running = self._running.get(attempt.id)
        if running:
            has_neighbours = self._attempt_count(running.worker) > 1
            if has_neighbours and ending.outcome is Outcome.YIELDED:
                keep_worker = True  # The attempt's thread ends at its next report, which is refused.
            is_shared = has_neighbours or running.assignment.shares_process
            if is_shared and _may_be_caused_by_neighbour(ending):
                detail = f"it goes on in a process of its own, because {ending.detail}"
                ending = Ending(Outcome.INTERRUPTED, detail)
        ending = self._sizes.after_a_fault(attempt, ending)

        if not keep_worker:
            if running:
                ray.kill(running.worker.actor)
            self.temp_files.note_killed_worker([slot.node for slot in attempt.slots])
        end_attempt(self._home, self._store, attempt.id, ending, time.time())
        self._running.pop(attempt.id, None)

        worker = running.worker if running and keep_worker else None
        if worker and len(attempt.workers) == 1:
            worker.pid = attempt.workers[0].pid
        elif worker and attempt.helpers:
            worker.pid = attempt.helpers[0].pid
        next_slots = attempt.next_slots if attempt.yield_reason else None
        try:
            if next_slots and ending.outcome is Outcome.YIELDED:
                worker = worker or self._worker_for(self._launch_of(attempt.id.run, next_slots), next_slots)
                self._take_over(attempt, worker)
        finally:
            if worker and self._attempt_count(worker) == 0:
                worker.actor.dismiss_gangs.remote(attempt.id)
                self.pool.put_back(worker)

    def _take_over(self, ended: OpenAttempt, worker: PooledWorker) -> None:
        """A resized run keeps its worker, which has its compiled code and leads the ranks that are ready."""
        attempt_id = self._store.attempts.start_resized(ended, worker.name)
        if attempt_id:
            self._assign(self._store.attempts.open(attempt_id.run)[0], worker)
