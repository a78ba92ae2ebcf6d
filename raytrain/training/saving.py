"""Writes checkpoints while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Protocol, Self

import psutil

from raytrain.training.learner import Learner
from raytrain.training.state import State

MAX_SHARE_OF_FREE_MEMORY = 0.25


class Checkpoints(Protocol):
    def newest(self) -> Path | None: ...

    def save(self, step: int, write: Callable[[Path], None]) -> None:
        """`write` fills an empty folder. The checkpoint counts once this returns, and not before."""


class Saver:
    """One checkpoint is under way at a time. Leaving the block waits for it."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        self._checkpoints, self._thread = checkpoints, ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._thread.shutdown()
        if kind is None:
            self._wait()

    def save(self, learner: Learner, step: int, *, is_final: bool) -> None:
        self._wait()
        state = State.of(learner, step)
        if is_final or state.size > MAX_SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available:
            self._checkpoints.save(step, state.write)
        else:
            self._pending = self._thread.submit(self._checkpoints.save, step, state.copy().write)

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self._wait()

    def _wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()
