"""Finds out whether a lost worker crashed, or was killed by the kernel's OOM killer.

The kernel only counts its OOM kills. So the count on each node is compared with the one that the attempt's
ranks last reported.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import ray

from raytrain.control.assignments import Ending
from raytrain.metrics import Record
from raytrain.runtime import actors
from raytrain.runtime.worker.crashes import crash_of
from raytrain.store.attempts import OpenAttempt
from raytrain.types.runs import Outcome, Worker
from raytrain.utils import formatting as fmt
from raytrain.utils.memory import oom_kills

NODE_TIMEOUT_SECONDS = 10.0


class _NodeEvidence(NamedTuple):
    oom_kills: int
    crash: str | None  # how one of the attempt's processes crashed there


def _examine_this_node(pids: list[int]) -> _NodeEvidence:
    kills = oom_kills()
    for pid in pids:
        crash = crash_of(pid)
        if crash:
            return _NodeEvidence(kills, crash)
    return _NodeEvidence(kills, crash=None)


class PostMortem:
    """It asks the attempt's nodes without waiting for them, so that a dead node holds up no other run."""

    def __init__(
        self, attempt: OpenAttempt, lost: Ending, readings: Mapping[int, Record], home_node: str
    ) -> None:
        self._lost = lost
        self._home_node = home_node
        self._deadline = time.monotonic() + NODE_TIMEOUT_SECONDS
        self._last_readings: list[tuple[Worker, Record]] = [
            (worker, readings[rank])
            for rank, worker in enumerate(attempt.workers)
            if rank in readings and readings[rank].get("oom_kills") is not None
        ]
        remote_nodes = {worker.node for worker, _ in self._last_readings} - {home_node}
        self._evidence_refs = {
            node: actors.start_task(node, _examine_this_node, self._pids_on(node)) for node in remote_nodes
        }

    def ending(self) -> Ending | None:
        """Returns the attempt's ending with its cause, or None while a node has yet to answer."""
        evidence = self._gather_evidence()
        if evidence is None:
            return None
        for worker, reading in self._last_readings:
            if worker.node in evidence and evidence[worker.node].oom_kills > (reading["oom_kills"] or 0):
                held = fmt.gibibytes(reading.get("memory_bytes") or 0)
                detail = f"{worker.host} ran out of memory and killed its worker, which last held {held}"
                return Ending(Outcome.OUT_OF_MEMORY, detail, was_killed_for_memory=True)
        if self._lost.detail == actors.LOW_ON_MEMORY:
            return Ending(Outcome.OUT_OF_MEMORY, actors.LOW_ON_MEMORY, was_killed_for_memory=True)
        for found in evidence.values():
            if found.crash:
                return Ending(Outcome.LOST, f"its worker crashed: {found.crash}", is_step_fault=True)
        return self._lost

    def _gather_evidence(self) -> dict[str, _NodeEvidence] | None:
        refs = list(self._evidence_refs.values())
        ready: list[Any] = []
        if refs:
            ready, _ = ray.wait(refs, num_returns=len(refs), timeout=0)
        if len(ready) < len(refs) and time.monotonic() < self._deadline:
            return None

        evidence = {self._home_node: _examine_this_node(self._pids_on(self._home_node))}
        for node, ref in self._evidence_refs.items():
            if ref in ready:
                with suppress(ray.exceptions.RayError):  # The node is gone.
                    evidence[node] = ray.get(ref)
        return evidence

    def _pids_on(self, node: str) -> list[int]:
        return [worker.pid for worker, _ in self._last_readings if worker.node == node]
