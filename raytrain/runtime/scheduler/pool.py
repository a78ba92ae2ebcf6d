"""The pool of idle, warm workers. They hold no grant, so they are evicted when a run needs their room."""

import logging
import secrets
import time
from collections import Counter
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import ray

from raytrain.control.assignments import EarlyProof
from raytrain.runtime import actors
from raytrain.runtime.scheduler.gc import TRAINER_PREFIX
from raytrain.runtime.worker.actor import Trainer
from raytrain.scheduling.snapshot import Node
from raytrain.spec.cost import CUDA_HOST_BYTES, WORKER_BYTES
from raytrain.store.attempts import OpenAttempt
from raytrain.types.runs import Slot

log = logging.getLogger(__name__)

MAX_IDLE_PER_NODE = 8
# On any node but the service's own, an idle worker keeps the autoscaler from removing the node.
REMOTE_WARM_SECONDS = 30.0


@dataclass(eq=False)
class PooledWorker:
    name: str
    actor: Any
    node: str
    gpu: int | None = None  # The worker keeps a CUDA context on this GPU.
    pid: int | None = None
    proof_bytes: int = 0  # of that GPU, which an early proof may hold
    # The affinities of the attempts that it has run. It may still hold compiled code for them.
    affinities: set[str] = field(default_factory=set)
    has_run_custom_code: bool = False  # If so, no other run may have it.
    idle_since: float = field(default_factory=time.monotonic)


def real_gpu_of(slot: Slot) -> int | None:
    """A logical GPU has no memory, and a worker makes no CUDA context on it."""
    return slot.device if slot.gpu_bytes else None


def _ask_for_pid(worker: PooledWorker) -> None:
    """Without it, an idle worker's memory would count as another program's."""

    def record_pid(result: Future[int]) -> None:
        worker.pid = None if result.exception() else result.result()

    worker.actor.pid.remote().future().add_done_callback(record_pid)


class WarmPool:
    def __init__(self, home_node: str) -> None:
        self._home_node = home_node
        self.idle: list[PooledWorker] = []  # in the order in which they became idle

    def take(self, slots: tuple[Slot, ...], affinity: str) -> PooledWorker:
        """Returns the idle worker that would start soonest, or else a new one."""
        node = slots[0].node
        # The worker of a gang only leads it. The ranks are other processes.
        gpu = real_gpu_of(slots[0]) if len(slots) == 1 else None
        candidates = [worker for worker in self.idle if worker.node == node and worker.gpu in (gpu, None)]
        if not candidates:
            return self._start_worker(node, gpu)

        def warmth(worker: PooledWorker) -> tuple[bool, bool, float]:
            return worker.gpu == gpu, affinity in worker.affinities, worker.idle_since

        best = max(candidates, key=warmth)
        self.idle.remove(best)
        best.gpu = gpu
        return best

    def start_for_custom_code(self, slot: Slot, runtime_env: dict[str, Any]) -> PooledWorker:
        worker = self._start_worker(slot.node, real_gpu_of(slot), runtime_env=runtime_env)
        worker.has_run_custom_code = True
        return worker

    def put_back(self, worker: PooledWorker) -> None:
        if worker.has_run_custom_code:
            ray.kill(worker.actor)
            return
        worker.idle_since = time.monotonic()
        self.idle.append(worker)

    def prewarm(self) -> None:
        """Starts an idle worker on the service's node."""
        worker = self._start_worker(self._home_node, gpu=None)
        self.idle.append(worker)
        _ask_for_pid(worker)

    def prove_early(self, proof: EarlyProof) -> None:
        """The worker stays in the pool, so any run can take it or evict it."""
        worker = self.take((proof.slot,), proof.affinity)
        self.put_back(worker)
        _ask_for_pid(worker)
        worker.affinities.add(proof.affinity)
        worker.proof_bytes = proof.slot.gpu_bytes

        def note_end(result: Future[None]) -> None:
            worker.proof_bytes = 0
            error = result.exception()
            if error:  # The run's own attempt will make the proof, and report any real fault.
                log.info("an early proof ended: %s", actors.own_error(error))

        worker.actor.prove_early.remote(proof).future().add_done_callback(note_end)

    def evict_from_gpus(self, slots: Collection[Slot]) -> None:
        """An idle worker's CUDA context holds GPU memory that these slots were just granted."""
        granted_gpus = {(slot.node, slot.device) for slot in slots if slot.gpu_bytes}
        for worker in list(self.idle):
            if (worker.node, worker.gpu) in granted_gpus:
                self._evict(worker)

    def evict_for_memory(self, nodes: Collection[Node], attempts: Collection[OpenAttempt]) -> None:
        """Idle workers may have only the host memory that no run was granted. The newest ones stay."""
        slots = [slot for attempt in attempts for slot in attempt.slots]
        for node in nodes:
            granted_bytes = sum(slot.memory_bytes for slot in slots if slot.node == node.id)
            if node.memory_bytes is None or not granted_bytes:
                continue
            spare_bytes = node.memory_bytes - node.foreign_bytes - granted_bytes
            newest_first = [worker for worker in reversed(self.idle) if worker.node == node.id]
            for worker in newest_first:
                spare_bytes -= WORKER_BYTES
                if worker.gpu is not None:
                    spare_bytes -= CUDA_HOST_BYTES
                if spare_bytes < 0:
                    self._evict(worker)

    def expire(self, warm_seconds: float, usable_nodes: Collection[str]) -> None:
        """Evicts the workers that have been idle too long, are on an unusable node, or are too many."""
        now = time.monotonic()
        seen_per_node = Counter[str]()
        for worker in list(reversed(self.idle)):
            seen_per_node[worker.node] += 1
            max_idle_seconds = warm_seconds
            if worker.node != self._home_node:
                max_idle_seconds = min(warm_seconds, REMOTE_WARM_SECONDS)
            if (
                now - worker.idle_since > max_idle_seconds
                or worker.node not in usable_nodes
                or seen_per_node[worker.node] > MAX_IDLE_PER_NODE
            ):
                self._evict(worker)

    def forget_dead(self) -> None:
        """A run that was handed a dead worker would pay for it with a retry."""
        alive = set(ray.util.list_named_actors())
        self.idle = [worker for worker in self.idle if worker.name in alive]

    def _start_worker(self, node: str, gpu: int | None, **options: Any) -> PooledWorker:
        name = f"{TRAINER_PREFIX}{secrets.token_hex(6)}"
        actor = actors.start(Trainer, name, node, detached=True, **options)
        return PooledWorker(name=name, actor=actor, node=node, gpu=gpu)

    def _evict(self, worker: PooledWorker) -> None:
        self.idle.remove(worker)
        ray.kill(worker.actor)
