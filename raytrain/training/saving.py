"""Saves checkpoints while training goes on, and decides when one is due by time."""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

from raytrain.spec.sections.outputs import Checkpoint
from raytrain.training.checkpoints import BestCheckpoint, TrainingState
from raytrain.training.devices import Marker
from raytrain.training.interfaces import CheckpointStorage
from raytrain.training.process_group import ProcessGroup
from raytrain.training.step import Learner
from raytrain.utils.memory import host_memory
from raytrain.utils.timesheet import TimeSheet

SECONDS_AT_RISK = 60.0
MAX_SHARE_OF_TIME = 0.05  # in which checkpoints that go by time are being written
BEST_SECONDS = 10.0  # A best step that follows a checkpoint sooner than this waits for the next one.
MAX_SHARE_OF_FREE_MEMORY = 0.25  # that copies may take, so that training can go on while they are written
# Copies of this size are made in pinned memory, which torch never gives back, and may queue for the disk.
SMALL_BYTES = 256 * 2**20
MAX_QUEUED = 4


class Saver:
    """A checkpoint takes two calls: `snapshot` right after its step, and `write` once that step is recorded.

    One thread writes them in their order. Leaving the block waits for it.
    """

    def __init__(
        self,
        settings: Checkpoint,
        storage: CheckpointStorage,
        process_group: ProcessGroup,
        timesheet: TimeSheet,
        best: BestCheckpoint | None,
        more_progress: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        self._more_progress = more_progress
        self._goes_by_time = settings.goes_by_time
        self._storage = storage
        self._process_group = process_group
        self._timesheet = timesheet
        self._best = best
        self._thread = ThreadPoolExecutor(1)
        self._writes = deque[Future[None]]()
        self._may_queue = 0  # writes, which the first snapshot's size tells
        self._unwritten_best: TrainingState | None = None
        self._saved_at = time.monotonic()
        self._write_seconds = 0.0
        self._failure: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._write_the_best()  # A run that has diverged still has its best step.
        with self._timesheet.on("checkpoints"):
            self._thread.shutdown()
        if kind is None:
            self.raise_if_failed()

    def is_due(self) -> bool:
        """Whether so much work is at risk that it should be saved. It is never due while the disk is busy."""
        if not self._goes_by_time or self._writes:
            return False
        pause = max(SECONDS_AT_RISK, self._write_seconds / MAX_SHARE_OF_TIME)
        return time.monotonic() > self._saved_at + pause

    def note_validation(self, step: int, val_loss: float | None) -> bool:
        """True if it is the best so far, so that this step must be kept."""
        lowest = self._best.val_loss if self._best else math.inf
        if val_loss is None or not val_loss < lowest:  # A NaN is never the best.
            return False
        self._best = BestCheckpoint(val_loss, step)
        self._unwritten_best = None
        return True

    def snapshot(
        self, learner: Learner, step: int, *, is_final: bool, is_only_the_best: bool = False
    ) -> TrainingState | None:
        """Every worker must call this, since each may hold a part of the optimizer's state.

        Returns what `write` takes. That is None for a follower, and for a best step that can wait.
        """
        with self._timed(learner, is_final):
            optimizer_state = learner.optimizer.state_dict()
            if not self._process_group.is_leader:
                return None
            state = TrainingState.of(learner, optimizer_state, step, self._best, self._more_progress())
            is_small = state.size <= SMALL_BYTES
            self._may_queue = min(MAX_QUEUED, SMALL_BYTES // state.size)
            self._wait_for_writes(leaving=max(0, self._may_queue - 1))
            if not is_final and state.size <= MAX_SHARE_OF_FREE_MEMORY * host_memory().available_bytes:
                state = state.copy(learner.device, waits=not is_small)
        comes_soon = self._goes_by_time and time.monotonic() < self._saved_at + BEST_SECONDS
        if is_only_the_best and comes_soon and is_small and state.is_a_copy:
            self._unwritten_best = state  # In a fast run, the next validation is likely to replace it.
            return None
        self._saved_at = time.monotonic()
        return state

    def write(self, state: TrainingState | None) -> None:
        """A state that is no copy must be written before the next step, so this then waits for the disk."""
        if not state:
            return
        self._write_the_best()  # A checkpoint names the best step, which must be there before it.
        with self._timesheet.on("checkpoints"):
            if state.is_a_copy:
                self._writes.append(self._thread.submit(self._save, state))
            else:
                self._wait_for_writes(leaving=0)
                self._save(state)

    def raise_if_failed(self) -> None:
        while self._writes and self._writes[0].done():
            self._writes.popleft().result()

    def _timed(self, learner: Learner, is_final: bool) -> AbstractContextManager[None]:
        """While the device has steps to do, the host's time is theirs, and not the checkpoint's."""
        only_joins_queues = len(self._writes) < self._may_queue and self._process_group.size == 1
        if learner.runs_ahead and only_joins_queues and not is_final:
            return nullcontext()
        Marker(learner.device).wait()
        return self._timesheet.on("checkpoints")

    def _write_the_best(self) -> None:
        if self._unwritten_best:
            self._writes.append(self._thread.submit(self._save, self._unwritten_best))
            self._unwritten_best = None

    def _wait_for_writes(self, leaving: int) -> None:
        while len(self._writes) > leaving:
            self._writes.popleft().result()

    def _save(self, state: TrainingState) -> None:
        if self._failure:  # This checkpoint might name a best step that was not written.
            raise self._failure
        began = time.monotonic()
        try:
            self._storage.save(state.step, state.write, state.best.step if state.best else None)
        except Exception as error:
            self._failure = error
            raise
        self._write_seconds = time.monotonic() - began
