"""What raytrain's own processes hold on a node. It is taken out of the readings to find what is foreign."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from raytrain.runtime.scheduler.pool import PooledWorker
from raytrain.spec.cost import CUDA_CONTEXT_BYTES
from raytrain.store.attempts import OpenAttempt


class OwnUsage:
    def __init__(self, attempts: Sequence[OpenAttempt], idle_workers: Sequence[PooledWorker]) -> None:
        self._attempts = attempts
        self._idle_workers = idle_workers

    def pids(self, node: str) -> set[int]:
        """Returns the pids of our workers and commands on the node."""
        pids = {worker.pid for worker in self._idle_workers if worker.node == node and worker.pid}
        for attempt in self._attempts:
            processes = (*attempt.workers, *attempt.helpers)
            pids.update(worker.pid for worker in processes if worker.node == node and worker.pid)
            if attempt.holding and attempt.slots[0].node == node:
                pids.update(pid for pid, _ in attempt.holding.use.processes)
        return pids

    def gpu_limits(self, node: str) -> Counter[int]:
        """Returns the most memory that our processes may hold on each of the node's GPUs."""
        limits = Counter[int]()
        for attempt in self._attempts:
            for slot in {*attempt.slots, *(attempt.next_slots or ())}:
                if slot.node == node and slot.device is not None:
                    limits[slot.device] += slot.gpu_bytes
        for worker in self._idle_workers:
            if worker.node == node and worker.gpu is not None:
                limits[worker.gpu] += CUDA_CONTEXT_BYTES + worker.proof_bytes
        return limits

    def gpu_bytes_past_grants(self) -> Counter[tuple[str, int | None]]:
        """Returns the GPU memory that commands hold beyond their grants, by node and device.

        Nothing caps a command's share of a GPU, so this memory must not be granted to another run.
        """
        excess = Counter[tuple[str, int | None]]()
        for attempt in self._attempts:
            if attempt.holding:
                for slot, held_bytes in zip(attempt.slots, attempt.holding.use.gpu_bytes, strict=False):
                    excess[slot.node, slot.device] += max(0, held_bytes - slot.gpu_bytes)
        return excess

    def worker_memory_grants(self, node: str) -> dict[int, float]:
        """Returns the host memory that each of our workers on the node may hold, by pid."""
        grants = defaultdict[int, float](float)
        for idle_worker in self._idle_workers:
            if idle_worker.node == node and idle_worker.pid:
                grants[idle_worker.pid] = math.inf  # Evicting the worker frees all of its memory.
        for attempt in self._attempts:
            if attempt.holding:
                continue
            for worker in attempt.workers:
                if worker.node == node:
                    grants[worker.pid] += attempt.slots[0].memory_bytes
        return grants

    def command_memory_bytes(self, node: str) -> int:
        """Returns the host memory that commands hold within their grants, as their keepers report it."""
        return sum(
            min(attempt.holding.use.host_bytes, attempt.slots[0].memory_bytes)
            for attempt in self._attempts
            if attempt.holding and attempt.slots[0].node == node
        )
