"""The idle warm workers. They hold nothing in the ledger, so they are never in a run's way."""

import secrets
import time
from collections import Counter
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import ray

from raytrain.runtime import actors
from raytrain.runtime.scheduler.gc import TRAINER_PREFIX
from raytrain.runtime.worker.actor import Trainer
from raytrain.scheduling.snapshot import Node
from raytrain.spec.cost import CUDA_HOST_BYTES, WORKER_BYTES
from raytrain.store.attempts import OpenAttempt
from raytrain.types.runs import Slot

MAX_IDLE_ON_A_NODE = 8
AWAY_WARM_SECONDS = 30.0  # elsewhere than on the service's node, a worker holds off the autoscaler


@dataclass(eq=False)
class PooledWorker:
    name: str
    actor: Any
    node: str
    gpu: int | None = None  # it keeps a CUDA context there
    pid: int | None = None
    affinities: set[str] = field(default_factory=set)  # that it has trained, and may hold compiled code for
    has_run_code: bool = False  # of a spec, so no other run may have it
    idle_since: float = field(default_factory=time.monotonic)


class WarmPool:
    def __init__(self, home_node: str) -> None:
        self._home_node = home_node
        self.idle: list[PooledWorker] = []

    def take(self, slots: tuple[Slot, ...], affinity: str) -> PooledWorker:
        node, gpu = slots[0].node, slots[0].device if len(slots) == 1 and slots[0].gpu_bytes else None
        fitting = [each for each in self.idle if each.node == node and each.gpu in (gpu, None)]
        if not fitting:
            return self._new(node, gpu)
        worker = max(
            fitting, key=lambda each: (each.gpu == gpu, affinity in each.affinities, each.idle_since)
        )
        self.idle.remove(worker)
        worker.gpu = gpu
        return worker

    def for_custom_code(self, slot: Slot, runtime_env: dict[str, Any]) -> PooledWorker:
        worker = self._new(slot.node, slot.device if slot.gpu_bytes else None, runtime_env=runtime_env)
        worker.has_run_code = True
        return worker

    def put_back(self, worker: PooledWorker) -> None:
        if worker.has_run_code:
            ray.kill(worker.actor)
            return
        worker.idle_since = time.monotonic()
        self.idle.append(worker)

    def warm_one(self) -> None:
        self.idle.append(worker := self._new(self._home_node, None))

        def note_pid(answer: Future[int]) -> None:  # so that its memory is known to be ours
            worker.pid = None if answer.exception() else answer.result()

        worker.actor.pid.remote().future().add_done_callback(note_pid)

    def clear_gpus(self, slots: Collection[Slot]) -> None:
        """An idle worker's CUDA context holds memory that a run was just promised."""
        places = {(slot.node, slot.device) for slot in slots if slot.gpu_bytes}
        for worker in [each for each in self.idle if (each.node, each.gpu) in places]:
            self._end(worker)

    def clear_memory(self, nodes: Collection[Node], attempts: Collection[OpenAttempt]) -> None:
        """Idle workers may have only the host memory that no run was granted."""
        for node in (node for node in nodes if node.memory_bytes is not None):
            granted = sum(s.memory_bytes for attempt in attempts for s in attempt.slots if s.node == node.id)
            spare = (node.memory_bytes or 0) - node.foreign_bytes - granted
            for worker in [each for each in self.idle[::-1] if each.node == node.id] if granted else ():
                spare -= WORKER_BYTES + (0 if worker.gpu is None else CUDA_HOST_BYTES)
                if spare < 0:
                    self._end(worker)

    def expire(self, warm_seconds: float, usable_nodes: Collection[str]) -> None:
        now, kept = time.monotonic(), Counter[str]()
        for worker in self.idle[::-1]:
            kept[worker.node] += 1
            limit = warm_seconds if worker.node == self._home_node else min(warm_seconds, AWAY_WARM_SECONDS)
            is_stale = now - worker.idle_since > limit or worker.node not in usable_nodes
            if is_stale or kept[worker.node] > MAX_IDLE_ON_A_NODE:
                self._end(worker)

    def forget_dead(self) -> None:
        """Otherwise a run would be handed one, and pay for it with a retry."""
        alive = set(ray.util.list_named_actors())
        self.idle = [worker for worker in self.idle if worker.name in alive]

    def _new(self, node: str, gpu: int | None, **options: Any) -> PooledWorker:
        name = f"{TRAINER_PREFIX}{secrets.token_hex(6)}"
        return PooledWorker(name, actors.start(Trainer, name, node, detached=True, **options), node, gpu)

    def _end(self, worker: PooledWorker) -> None:
        self.idle.remove(worker)
        ray.kill(worker.actor)
