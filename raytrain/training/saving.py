"""Writes checkpoints while training goes on."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Protocol, Self

from raytrain.memory import host_memory
from raytrain.training.learner import Learner
from raytrain.training.state import Best, State
from raytrain.training.team import Team

MAX_SHARE_OF_FREE_MEMORY = 0.25


class Checkpoints(Protocol):
    def newest(self) -> Path | None: ...

    def base_model(self) -> Path:
        """The folder of the model that the run is fine-tuned from."""

    def save(self, step: int, write: Callable[[Path], None], best_step: int | None) -> None:
        """`write` fills an empty folder. The checkpoint counts once this returns, and not before."""


class Saver:
    """One checkpoint is under way at a time. Leaving the block waits for it."""

    def __init__(self, checkpoints: Checkpoints, team: Team, best: Best | None) -> None:
        self._checkpoints, self._team, self._best = checkpoints, team, best
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._thread.shutdown()
        if kind is None:
            self._wait()

    def note_validation(self, step: int, val_loss: float | None) -> bool:
        """True if it is the best so far, so that this step must be saved."""
        if val_loss is None or not val_loss < (self._best.val_loss if self._best else math.inf):
            return False
        self._best = Best(val_loss, step)
        return True

    def save(self, learner: Learner, step: int, *, is_final: bool) -> None:
        """Every worker must call this, since each may hold a part of the optimizer's state."""
        self._wait()
        moments = learner.optimizer.moments()
        if not self._team.is_leader:
            return
        state, best_step = State.of(learner, moments, step, self._best), self._best and self._best.step
        if is_final or state.size > MAX_SHARE_OF_FREE_MEMORY * host_memory().available_bytes:
            self._checkpoints.save(step, state.write, best_step)
        else:
            self._pending = self._thread.submit(self._checkpoints.save, step, state.copy().write, best_step)

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self._wait()

    def _wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()
