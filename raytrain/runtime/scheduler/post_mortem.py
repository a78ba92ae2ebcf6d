"""Finds out whether a lost worker crashed, or was killed for memory. The kernel only counts such kills."""

import time
from collections.abc import Mapping
from contextlib import suppress

import ray

from raytrain.control.assignments import Ending
from raytrain.metrics import Record
from raytrain.runtime import actors
from raytrain.runtime.worker.crashes import crash_of
from raytrain.store.attempts import OpenAttempt
from raytrain.types.runs import Outcome
from raytrain.utils import formatting as fmt
from raytrain.utils.memory import oom_kills

ANSWER_SECONDS = 10.0


def _examine(pids: list[int]) -> tuple[int, str | None]:
    """This node's kills for memory, and how one of those processes crashed."""
    return oom_kills(), next(filter(None, map(crash_of, pids)), None)


class PostMortem:
    """It holds the count on each node against that in the last readings of the attempt's ranks."""

    def __init__(self, attempt: OpenAttempt, lost: Ending, readings: Mapping[int, Record], here: str) -> None:
        self._lost, self._deadline = lost, time.monotonic() + ANSWER_SECONDS
        ranks = [(worker, readings[rank]) for rank, worker in enumerate(attempt.workers) if rank in readings]
        self._ranks = [(worker, last) for worker, last in ranks if last.get("oom_kills") is not None]
        self._here = here
        self._asked = {
            node: actors.start_task(node, _examine, self._pids(node))
            for node in {w.node for w, _ in self._ranks} - {here}
        }

    def _pids(self, node: str) -> list[int]:
        return [worker.pid for worker, _ in self._ranks if worker.node == node]

    def ending(self) -> Ending | None:
        """None while a node has yet to answer."""
        asked = list(self._asked.values())
        answered = ray.wait(asked, num_returns=len(asked), timeout=0)[0] if asked else []
        if len(answered) < len(asked) and time.monotonic() < self._deadline:
            return None
        found = {self._here: _examine(self._pids(self._here))}
        for node in (node for node, answer in self._asked.items() if answer in answered):
            with suppress(ray.exceptions.RayError):  # the node is gone
                found[node] = ray.get(self._asked[node])
        for worker, last in self._ranks:
            if worker.node in found and found[worker.node][0] > (last["oom_kills"] or 0):
                held = fmt.gibibytes(last.get("memory_bytes") or 0)
                detail = f"{worker.host} ran out of memory and killed its worker, which last held {held}"
                return Ending(Outcome.OUT_OF_MEMORY, detail, was_killed_for_memory=True)
        if self._lost.detail == actors.LOW_ON_MEMORY:
            return Ending(Outcome.OUT_OF_MEMORY, actors.LOW_ON_MEMORY, was_killed_for_memory=True)
        if crash := next((crash for _, crash in found.values() if crash), None):
            return Ending(Outcome.LOST, f"its worker crashed: {crash}", is_step_fault=True)
        return self._lost
