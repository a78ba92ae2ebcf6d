"""The warm actor. It keeps torch and compiled code loaded from one attempt to the next."""

import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from raytrain.control.assignments import Assignment, EarlyProof, Ending, Part
from raytrain.control.upkeep import health
from raytrain.runtime import actors
from raytrain.runtime.worker.gang import Gangs
from raytrain.runtime.worker.process import load_torch, prepare_for_torch, run_part
from raytrain.store.attempts import AttemptId
from raytrain.types.runs import Slot

if TYPE_CHECKING:  # Its libraries must not be loaded before `prepare_for_torch` has set the environment.
    from raytrain.runtime.recorder import Recorder

MAX_SHARING = 16  # runs in one process
PING_SECONDS = 10


class Trainer:
    def __init__(self) -> None:
        prepare_for_torch()
        # Runs that have the process alone take one thread, because torch keeps a pool for each caller.
        self._thread = ThreadPoolExecutor(1)
        self._sharing_threads = ThreadPoolExecutor(MAX_SHARING)
        self._loaded = self._thread.submit(load_torch)
        self._lock = threading.Lock()
        self._endings: dict[AttemptId, Future[Ending]] = {}
        self._gangs = Gangs()
        threading.Thread(target=_exit_with_the_service, daemon=True).start()

    def run(self, assignment: Assignment) -> Ending:
        """A restarted scheduler asks again, and gets the answer of the same attempt."""
        with self._lock:
            if assignment.attempt not in self._endings:
                self._forget_old_attempts()
                self._start(assignment)
            ending = self._endings[assignment.attempt]
        return ending.result()

    def prove_early(self, proof: EarlyProof) -> None:
        """Returns once the proof is made, or has given way to an attempt."""
        self._loaded.result()
        from raytrain.runtime.worker.proofs import early_prover

        with self._lock:
            if not all(ending.done() for ending in self._endings.values()):
                return  # An attempt has come while torch was loading.
            proving = early_prover.start(proof)
        proving.result()

    def pid(self) -> int:
        return os.getpid()

    def stand_by(self, assignment: Assignment, busy_slots: tuple[Slot, ...]) -> Ending:
        self._loaded.result()
        return self._gangs.stand_by(assignment, busy_slots)

    def dismiss_standby(self, attempt: AttemptId, slots: tuple[Slot, ...] | None) -> None:
        self._gangs.dismiss_standby(attempt, slots)

    def dismiss_gangs(self, attempt: AttemptId) -> None:
        """Once the attempt has ended, unless its run is resized."""
        self._gangs.dismiss(lambda gang: gang.attempt == attempt)

    # The ranks of its gangs call these three.

    def join_gang(self, gang_id: str, actor: Any, node: str, pid: int) -> int:
        return self._gangs.get(gang_id).join(actor, node, pid)

    def next_part(self, gang_id: str, index: int) -> Part | bool:
        return self._gangs.get(gang_id).next_part(index)

    def note_rank_ending(self, gang_id: str, index: int, ending: Ending) -> None:
        self._gangs.get(gang_id).note_ending(index, ending)

    def _forget_old_attempts(self) -> None:
        ended = [attempt for attempt, ending in self._endings.items() if ending.done()]
        for attempt in ended[:-MAX_SHARING]:
            del self._endings[attempt]

    def _start(self, assignment: Assignment) -> None:
        threads = self._sharing_threads if assignment.shares_process else self._thread
        ending = threads.submit(self._train, assignment)
        self._endings[assignment.attempt] = ending
        ending.add_done_callback(lambda _: self._thread.submit(_release_memory))

    def _train(self, assignment: Assignment) -> Ending:
        self._loaded.result()
        from raytrain.runtime.worker.proofs import early_prover

        launch = assignment.launch
        early_prover.give_way(unless_of=launch.affinity if launch.has_paths_to_choose else None)
        if len(assignment.slots) > 1:
            return self._gangs.train(assignment)
        self._gangs.dismiss(lambda gang: gang.attempt != assignment.attempt)
        return run_part(assignment, assignment.slots[0], 0)


def _release_memory() -> None:
    from raytrain.training.devices import release_memory  # The scheduler imports this module without torch.

    release_memory()


def _exit_with_the_service() -> None:
    """The actor is detached, so that it outlives a scheduler. It must not outlive the service."""
    recorder: Recorder = actors.proxy(health.RECORDER)
    with suppress(ConnectionError):
        while True:
            time.sleep(PING_SECONDS)
            recorder.ping()
    os._exit(1)
