"""Keeps one run's error from ending a pass that all runs share."""

import logging
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from raytrain.errors import NotFound
from raytrain.store import Store
from raytrain.types.lifecycle import Trigger, WrongState
from raytrain.utils.files import is_disk_full
from raytrain.utils.formatting import storable

log = logging.getLogger(__name__)

MAX_ERRORS = 3  # A run fails after this many errors in a row in one task.


class Isolation:
    def __init__(self, store: Store, *shared_errors: type[Exception]) -> None:
        """`shared_errors` are no run's fault. They are raised again, as errors of the store and disk are."""
        self._shared_errors: tuple[type[Exception], ...] = (sqlite3.OperationalError, *shared_errors)
        self._store = store
        self._errors = Counter[tuple[str, str]]()

    @contextmanager
    def of(self, task: str, run_id: str) -> Iterator[None]:
        """Logs an error in the block and goes on. If the error keeps coming, it fails that run."""
        try:
            yield
        except Exception as error:
            if is_disk_full(error) or isinstance(error, self._shared_errors):
                raise
            log.exception("%s failed for run %s", task, run_id)
            self._count_error(task, run_id, error)
        else:
            self._errors.pop((task, run_id), None)

    def _count_error(self, task: str, run_id: str, error: Exception) -> None:
        self._errors[task, run_id] += 1
        if self._errors[task, run_id] < MAX_ERRORS:
            return
        del self._errors[task, run_id]
        with suppress(WrongState, NotFound):
            reason = storable(f"{task} failed: {type(error).__name__}: {error}")
            self._store.runs.transition(run_id, Trigger.FAIL, reason)
