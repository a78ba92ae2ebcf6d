"""The warm actor. It trains one attempt at a time, and keeps torch loaded between them."""

import importlib
import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from raytrain.runtime import actors
from raytrain.runtime.environment import restore_user_home
from raytrain.runtime.job import Ending, Job
from raytrain.store.attempts import AttemptId


def prepare_for_torch() -> None:
    restore_user_home()
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # NVML's order
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # deterministic kernels need it


class Trainer:
    def __init__(self) -> None:
        prepare_for_torch()
        # Always the same thread, because torch keeps its device and thread count for each.
        self._thread = ThreadPoolExecutor(1)
        self._thread.submit(_load_torch)
        self._lock = threading.Lock()
        self._current: tuple[AttemptId, Future[Ending]] | None = None
        self._rank_endings: dict[AttemptId, list[Ending]] = {}
        threading.Thread(target=_exit_with_the_service, daemon=True).start()

    def run(self, job: Job) -> Ending:
        """A restarted scheduler asks again, and gets the answer of the same attempt."""
        with self._lock:
            if self._current is None or self._current[0] != job.attempt:
                self._rank_endings = {job.attempt: []}
                self._current = job.attempt, self._thread.submit(self._train, job)
                self._thread.submit(_release_memory)
            ending = self._current[1]
        return ending.result()

    def note_rank_ending(self, attempt: AttemptId, ending: Ending) -> None:
        self._rank_endings.get(attempt, []).append(ending)

    def _train(self, job: Job) -> Ending:
        if len(job.slots) > 1:
            from raytrain.runtime.gang import lead_gang

            return lead_gang(job, self._rank_endings[job.attempt])
        from raytrain.runtime.rank import run_rank

        return run_rank(job, job.slots[0], 0)


def _load_torch() -> None:
    for module in ("raytrain.runtime.rank", "transformers.models.llama.modeling_llama"):
        importlib.import_module(module)


def _release_memory() -> None:
    from raytrain.training.hardware import release_memory

    release_memory()


def _exit_with_the_service() -> None:
    """The actor is detached, so that it outlives a scheduler. It must not outlive the service."""
    recorder = actors.ServiceActor(actors.RECORDER)
    with suppress(ConnectionError):
        while True:
            time.sleep(10)
            recorder.call("ping")
    os._exit(1)
