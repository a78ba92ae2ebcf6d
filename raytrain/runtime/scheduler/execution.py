"""Keeps what Ray runs in step with the store's open attempts."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray

from raytrain.control.assignments import Assignment, Ending, Launch
from raytrain.control.isolation import Isolation
from raytrain.control.kinds import kind_of
from raytrain.control.runs.endings import end_attempt
from raytrain.home import Home
from raytrain.runtime.actors import cause_of_death
from raytrain.runtime.scheduler.gc import TempFiles, group_tag, remove_leaks
from raytrain.runtime.scheduler.pool import PooledWorker, WarmPool
from raytrain.runtime.scheduler.post_mortem import PostMortem
from raytrain.runtime.worker.actor import MAX_SHARING
from raytrain.runtime.worker.custom_code import runtime_env_of
from raytrain.scheduling.snapshot import Start
from raytrain.store import Store
from raytrain.store.attempts import AttemptId, OpenAttempt
from raytrain.types.runs import Outcome, Slot
from raytrain.types.status import Settings

GRACE_SECONDS = 2.0  # for a worker to let go by itself, which keeps it warm
_LEAVES_WORKER_SOUND = (Outcome.FINISHED, Outcome.STOPPED, Outcome.YIELDED, Outcome.CANCELLED, Outcome.FAILED)
_MAY_BE_A_NEIGHBOURS = (Outcome.LOST, Outcome.OUT_OF_MEMORY)


def _leaves_worker_sound(ending: Ending) -> bool:
    """A CUDA error stays with its process."""
    return ending.outcome in _LEAVES_WORKER_SOUND and not (ending.is_step_fault or ending.unusable_gpu)


@dataclass
class _Watched:
    worker: PooledWorker
    assignment: Assignment
    answer: Any
    advances: int = -1
    advanced_at: float = field(default_factory=time.monotonic)
    unwanted_since: float | None = None
    post_mortem: PostMortem | None = None


class Execution:
    def __init__(self, home: Home, store: Store, home_node: str, isolation: Isolation) -> None:
        self._home, self._store, self._home_node, self._isolation = home, store, home_node, isolation
        self.pool, self.temp_files = WarmPool(home_node), TempFiles(home, home_node)
        self._watched: dict[AttemptId, _Watched] = {}

    @property
    def has_workers(self) -> bool:
        return bool(self._watched or self.pool.idle)

    def start(self, start: Start, where: str) -> None:
        launch = self._launch(start.run, start.slots, self._store.views.get(start.run).attempts + 1)
        if launch.code:
            worker = self.pool.for_custom_code(start.slots[0], self._runtime_env(launch.code))
        else:
            worker = self._host_for(launch, start.slots[0]) or self.pool.take(start.slots, launch.affinity)
        try:
            if attempt := self._store.attempts.start(
                start.run, worker.name, start.slots, where, start.borrowed_from, start.was_overdue
            ):
                self._hand_over(self._store.attempts.open(attempt.run)[0], worker)
        finally:
            self._put_back_if_idle(worker)

    def _launch(self, run_id: str, slots: Sequence[Slot], attempt_number: int) -> Launch:
        return kind_of(self._store, run_id).launch(self._store, run_id, slots, attempt_number)

    def _runtime_env(self, code: str) -> dict[str, Any]:
        try:
            return runtime_env_of(self._home, code)
        except OSError:  # the run then fails, since it cannot import its factory
            return {"env_vars": {"RAYTRAIN_MISSING_CODE": code}}

    def _shares(self, launch: Launch) -> bool:
        return launch.may_share_process and self._store.cluster.settings().share_processes

    def _host_for(self, launch: Launch, slot: Slot) -> PooledWorker | None:
        """A busy worker that the attempt can join."""
        for each in self._watched.values() if self._shares(launch) else ():
            other, theirs = each.assignment, each.assignment.slots[0]
            is_there = other.shares_process and (theirs.node, theirs.device) == (slot.node, slot.device)
            if (
                is_there
                and other.launch.affinity == launch.affinity
                and self._load(each.worker) < MAX_SHARING
            ):
                return each.worker
        return None

    def _load(self, worker: PooledWorker) -> int:
        return sum(each.worker.name == worker.name for each in self._watched.values())

    def _put_back_if_idle(self, worker: PooledWorker) -> None:
        if not self._load(worker):
            self.pool.put_back(worker)

    def _hand_over(self, attempt: OpenAttempt, worker: PooledWorker) -> None:
        launch = self._launch(attempt.id.run, attempt.slots, attempt.id.number)
        assignment = Assignment(
            attempt=attempt.id,
            launch=launch,
            slots=attempt.slots,
            home=self._home,
            home_node=self._home_node,
            cache_budget_bytes=self._store.cluster.settings().cache_budget_bytes,
            group_tag=group_tag(self._home, attempt.id),
            shares_process=self._shares(launch),
        )
        worker.has_run_code = bool(launch.code)
        worker.affinities.add(launch.affinity)
        self._watched[attempt.id] = _Watched(worker, assignment, worker.actor.run.remote(assignment))

    def wait_for_an_answer(self, seconds: float) -> bool:
        if not (answers := [each.answer for each in self._watched.values() if not each.post_mortem]):
            time.sleep(seconds)
            return False
        return bool(ray.wait(answers, timeout=seconds)[0])

    def reconcile(self, settings: Settings, step_seconds: Callable[[str], float]) -> None:
        attempts = [attempt for attempt in self._store.attempts.open() if not attempt.holding]
        for stray in self._watched.keys() - {attempt.id for attempt in attempts}:
            ray.kill(self._watched.pop(stray).worker.actor)
        for attempt in attempts:
            with self._isolation.of("following its worker", attempt.id.run):
                if attempt.id not in self._watched:
                    self._adopt(attempt)
                elif ending := self._answer_of(attempt):
                    self._end(attempt, ending, keep_worker=_leaves_worker_sound(ending))
                elif ending := self._grounds_to_kill(attempt, settings.hang_seconds, step_seconds):
                    self._end(attempt, ending, keep_worker=False)

    def remove_leaks(self, attempts: Sequence[OpenAttempt]) -> None:
        trainers = {attempt.actor for attempt in attempts} | {worker.name for worker in self.pool.idle}
        remove_leaks(self._home, trainers, [attempt.id for attempt in attempts])

    def _adopt(self, attempt: OpenAttempt) -> None:
        """An attempt that an earlier scheduler started."""
        if not attempt.is_current:  # `remove_leaks` ends its worker, once no other attempt has that
            self._end(attempt, Ending(Outcome.CANCELLED), keep_worker=False)
            return
        try:
            actor = ray.get_actor(attempt.actor)
        except ValueError:
            self._end(attempt, Ending(Outcome.LOST, "its worker is gone"), keep_worker=False)
        else:
            slot = attempt.slots[0]
            self._hand_over(
                attempt,
                PooledWorker(attempt.actor, actor, slot.node, slot.device if slot.gpu_bytes else None),
            )

    def _answer_of(self, attempt: OpenAttempt) -> Ending | None:
        watched = self._watched[attempt.id]
        if not watched.post_mortem:
            if not ray.wait([watched.answer], timeout=0)[0]:
                return None
            try:
                ending: Ending = ray.get(watched.answer)
            except ray.exceptions.RayError as error:
                ending = Ending(Outcome.LOST, cause_of_death(error))
            if ending.outcome is not Outcome.LOST or ending.is_step_fault or ending.unusable_gpu:
                return ending
            readings = self._store.attempts.readings(attempt.id.run)
            watched.post_mortem = PostMortem(attempt, ending, readings, self._home_node)
        return watched.post_mortem.ending()

    def _grounds_to_kill(
        self, attempt: OpenAttempt, hang_seconds: float, step_seconds: Callable[[str], float]
    ) -> Ending | None:
        watched, now = self._watched[attempt.id], time.monotonic()
        # One that is cancelled, or has taken no step yet, has nothing to save.
        if not attempt.is_current or (attempt.is_yielding and not attempt.has_begun):
            watched.unwanted_since = watched.unwanted_since or now
            if now - watched.unwanted_since > GRACE_SECONDS:
                return Ending(Outcome.YIELDED)
        else:
            watched.unwanted_since = None
        if attempt.advances != watched.advances:
            watched.advances, watched.advanced_at = attempt.advances, now
        limit = hang_seconds if attempt.has_begun else max(hang_seconds, Settings.hang_seconds)
        if (silent := now - watched.advanced_at) > limit and silent > 20 * step_seconds(attempt.id.run):
            is_alone = len(attempt.slots) == 1  # a gang may hang on its network
            return Ending(Outcome.LOST, f"it hung: no progress for {silent:,.0f} s", is_step_fault=is_alone)
        return None

    def _end(self, attempt: OpenAttempt, ending: Ending, *, keep_worker: bool) -> None:
        watched = self._watched.get(attempt.id)
        has_company = watched is not None and self._load(watched.worker) > 1
        if has_company and ending.outcome is Outcome.YIELDED:
            keep_worker = True  # its thread ends at its next report, which is refused
        if (
            watched
            and (has_company or watched.assignment.shares_process)
            and (ending.outcome in _MAY_BE_A_NEIGHBOURS or ending.is_step_fault)
            and not ending.unusable_gpu
        ):
            ending = Ending(
                Outcome.INTERRUPTED, f"it goes on in a process of its own, because {ending.detail}"
            )
        if watched and not keep_worker:
            ray.kill(watched.worker.actor)
        if not keep_worker:
            self.temp_files.note_a_death_on([slot.node for slot in attempt.slots])
        end_attempt(self._home, self._store, attempt.id, ending, time.time())
        self._watched.pop(attempt.id, None)
        if watched and keep_worker:
            watched.worker.pid = attempt.workers[0].pid if attempt.workers else watched.worker.pid
            self._put_back_if_idle(watched.worker)
