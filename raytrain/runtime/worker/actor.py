"""The warm actor. It keeps torch and compiled code loaded from one attempt to the next."""

import gc
import importlib
import os
import pkgutil
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from raytrain.control.assignments import Assignment, Ending
from raytrain.control.upkeep import health
from raytrain.runtime import actors
from raytrain.runtime.service.environment import drop_secrets, node_folder, restore_user_home
from raytrain.store.attempts import AttemptId
from raytrain.types.runs import Slot

MAX_SHARING = 16  # runs in one process


def prepare_for_torch() -> None:
    restore_user_home()
    drop_secrets()
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # NVML's order
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # deterministic kernels need it
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(node_folder() / "compiled"))  # it outlives a reboot


class Trainer:
    def __init__(self) -> None:
        prepare_for_torch()
        # Always the same thread, because torch keeps a pool of threads for each that calls it.
        self._thread, self._sharing_threads = ThreadPoolExecutor(1), ThreadPoolExecutor(MAX_SHARING)
        self._loaded = self._thread.submit(load_torch)
        self._lock = threading.Lock()
        self._endings: dict[AttemptId, Future[Ending]] = {}
        self._rank_endings: dict[AttemptId, list[Ending]] = {}
        threading.Thread(target=_exit_with_the_service, daemon=True).start()

    def run(self, assignment: Assignment) -> Ending:
        """A restarted scheduler asks again, and gets the answer of the same attempt."""
        with self._lock:
            if assignment.attempt not in self._endings:
                for old in [attempt for attempt, ending in self._endings.items() if ending.done()][
                    :-MAX_SHARING
                ]:
                    del self._endings[old], self._rank_endings[old]
                self._rank_endings[assignment.attempt] = []
                threads = self._sharing_threads if assignment.shares_process else self._thread
                self._endings[assignment.attempt] = threads.submit(self._train, assignment)
                self._endings[assignment.attempt].add_done_callback(
                    lambda _: self._thread.submit(_release_memory)
                )
            ending = self._endings[assignment.attempt]
        return ending.result()

    def pid(self) -> int:
        return os.getpid()

    def note_rank_ending(self, attempt: AttemptId, ending: Ending) -> None:
        self._rank_endings.get(attempt, []).append(ending)

    def _train(self, assignment: Assignment) -> Ending:
        self._loaded.result()
        if len(assignment.slots) > 1:
            from raytrain.runtime.worker.gang import lead_gang

            return lead_gang(assignment, self._rank_endings[assignment.attempt])
        return run_part(assignment, assignment.slots[0], 0)


def run_part(assignment: Assignment, slot: Slot, rank: int) -> Ending:
    """One worker's part of an attempt, as its kind does it."""
    ending: Ending = pkgutil.resolve_name(assignment.launch.runner)(assignment, slot, rank)
    return ending


def load_torch() -> None:
    """What the imports make is there to stay. Collecting among it would slow them, and each run's end."""
    gc.disable()
    try:
        for module in ("raytrain.runtime.worker.rank", "transformers.models.llama.modeling_llama"):
            importlib.import_module(module)
        gc.freeze()
    finally:
        gc.enable()


def _release_memory() -> None:
    from raytrain.training.devices import release_memory

    release_memory()


def _exit_with_the_service() -> None:
    """The actor is detached, so that it outlives a scheduler. It must not outlive the service."""
    recorder = actors.ServiceActor(health.RECORDER)
    with suppress(ConnectionError):
        while True:
            time.sleep(10)
            recorder.call("ping")
    os._exit(1)
