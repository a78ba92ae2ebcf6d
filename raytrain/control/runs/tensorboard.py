"""Writes the event files of runs that ask for them, on the service's machine, wherever the runs train."""

import time
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from raytrain.control.specs import spec_of
from raytrain.home import Home
from raytrain.metrics import Record
from raytrain.store import Store
from raytrain.store.attempts import AttemptId
from raytrain.types.runs import TRAINING
from raytrain.utils.threads import in_thread

PATIENCE_SECONDS = 20.0  # the folder may be on a share that hangs


class TensorBoardWriter:
    def __init__(self, home: Home, store: Store) -> None:
        self._home, self._store = home, store
        self._given_up: set[AttemptId] = set()
        self._place = lru_cache(1024)(self._read_place)

    def _read_place(self, run_id: str) -> bool | str:
        return self._store.runs.kind(run_id) == TRAINING and spec_of(self._store, run_id).logging.tensorboard

    def add(self, attempt: AttemptId, records: Sequence[Record]) -> None:
        if not records or attempt in self._given_up or not (place := self._place(attempt.run)):
            return
        folder = self._home.outputs(attempt.run) if place is True else Path(place, attempt.run)
        began = self._store.attempts.open(attempt.run)
        try:
            if began:
                in_thread(_append, folder, attempt, began[0].started_at, records).result(PATIENCE_SECONDS)
        except Exception as error:  # a logger never fails a run
            self._given_up.add(attempt)
            cause = str(error) or "it does not answer"
            self._store.history.add_event(
                attempt.run, "warning", f"no TensorBoard events in {folder}: {cause}"
            )


def _append(folder: Path, attempt: AttemptId, started_at: float, records: Sequence[Record]) -> None:
    from raytrain.artifacts import events

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / events.file_name(started_at, *attempt)).open("ab") as file:
        start = b"" if file.tell() else events.beginning(int(records[0]["step"] or 0), time.time())
        file.write(start + events.events_of(records, time.time()))
