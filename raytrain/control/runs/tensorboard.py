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

TIMEOUT_SECONDS = 20.0  # The folder may be on a network share that hangs.


class TensorBoardWriter:
    def __init__(self, home: Home, store: Store) -> None:
        self._home = home
        self._store = store
        self._given_up: set[AttemptId] = set()
        self._folder_of = lru_cache(1024)(self._read_folder)

    def add(self, attempt: AttemptId, records: Sequence[Record]) -> None:
        if not records or attempt in self._given_up:
            return
        folder = self._folder_of(attempt.run)
        if folder is None:
            return
        open_attempts = self._store.attempts.open(attempt.run)
        if not open_attempts:
            return
        try:
            in_thread(_append, folder, attempt, open_attempts[0].started_at, records).result(TIMEOUT_SECONDS)
        except Exception as error:  # A logger never fails a run.
            self._given_up.add(attempt)
            cause = str(error) or "it does not answer"
            self._store.history.add_event(
                attempt.run, "warning", f"no TensorBoard events in {folder}: {cause}"
            )

    def _read_folder(self, run_id: str) -> Path | None:
        """Returns None for a run that asks for no event files."""
        if self._store.runs.kind(run_id) != TRAINING:
            return None
        setting = spec_of(self._store, run_id).logging.tensorboard
        if not setting:
            return None
        return self._home.outputs(run_id) if setting is True else Path(setting, run_id)


def _append(folder: Path, attempt: AttemptId, started_at: float, records: Sequence[Record]) -> None:
    from raytrain.artifacts import events

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / events.file_name(started_at, *attempt)).open("ab") as file:
        header = b""
        if file.tell() == 0:
            header = events.beginning(int(records[0]["step"] or 0), time.time())
        file.write(header + events.events_of(records, time.time()))
