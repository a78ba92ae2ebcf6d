"""The actor through which workers reach the store and the checkpoints. It refuses stale attempts."""

import shutil
import sqlite3
import threading
import time
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from raytrain.artifacts.checkpoints import CheckpointFolder
from raytrain.control.fitting import fast_paths
from raytrain.control.models import checkpointing, evaluations, scores
from raytrain.control.models.checkpointing import staged
from raytrain.control.models.weights import Weights
from raytrain.control.runs.tensorboard import TensorBoardWriter
from raytrain.control.specs import spec_of
from raytrain.control.upkeep.health import RECORDER, Heartbeat
from raytrain.control.upkeep.webhook import send_due_notices
from raytrain.data.loading.plans import DataPlan
from raytrain.data.tokenizers.store import TokenizerStore
from raytrain.home import Home
from raytrain.metrics import Record
from raytrain.runtime import actors
from raytrain.runtime.service.environment import enter_service_process
from raytrain.spec.sections.train import Pace
from raytrain.store import Store
from raytrain.store.attempts import AttemptId, Report, WorkerOrders
from raytrain.types.fast_paths import FastPath, PathChoice, StepPlan, Trial
from raytrain.types.provenance import Environment
from raytrain.types.runs import Worker
from raytrain.types.scores import Measured, PinnedTask, Score, Scoring

CHUNK_BYTES = 16 * 2**20
NOTICE_SECONDS = 1.0
Listed = tuple[Path, dict[str, int]]  # a folder within the home, and the sizes of its files


def connect_to_recorder() -> "Recorder":
    """For a worker. Each call goes to the actor, and is made again if that restarts meanwhile."""
    recorder: Recorder = actors.proxy(RECORDER)
    return recorder


class Recorder:
    def __init__(self, home: Home) -> None:
        enter_service_process(home)
        self._home = home
        self._store = Store(home.store_file)
        self._attempts = self._store.attempts
        self._tensorboard = TensorBoardWriter(home, self._store)
        self._weights = Weights(home, self._store)
        self._locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._making_a_lock = threading.Lock()

    def serve(self) -> None:
        heartbeat = Heartbeat(self._home, RECORDER)
        while True:
            heartbeat.beat()
            time.sleep(NOTICE_SECONDS)
            # A full disk must not end the actor that runs report to.
            with suppress(sqlite3.OperationalError):
                send_due_notices(self._home, self._store, time.time(), heartbeat.beat)

    def ping(self) -> None:
        """Idle workers call this to learn whether the service is still there."""

    def set_workers(self, attempt: AttemptId, workers: list[Worker], environments: list[Environment]) -> None:
        self._attempts.set_workers(attempt, workers, environments)

    def set_helpers(self, attempt: AttemptId, helpers: list[Worker]) -> None:
        self._attempts.set_helpers(attempt, helpers)

    def set_doing(self, attempt: AttemptId, doing: str | None) -> None:
        self._attempts.set_doing(attempt, doing)

    def claim_proof(self, attempt: AttemptId, key: str) -> list[Trial] | None:
        with self._attempts.fenced(attempt, durable=False):
            return self._store.proofs.claim(key, attempt)

    def note_trial(self, attempt: AttemptId, key: str, trial: Trial) -> None:
        with self._attempts.fenced(attempt, durable=False):
            self._store.proofs.note_trial(key, trial)

    def known_trials(self, key: str) -> list[Trial]:
        return self._store.proofs.trials(key)

    def note_early_trial(self, key: str, trial: Trial) -> None:
        self._store.proofs.note_early_trial(key, trial)

    def note_plan(self, attempt: AttemptId, plan: StepPlan, choice: PathChoice) -> list[FastPath]:
        """Returns the reasons for all of the run's fast paths, also those of earlier attempts."""
        with self._attempts.fenced(attempt, durable=False):
            is_measured = fast_paths.note_plan(self._store, attempt.run, plan, choice)
        if is_measured:
            fast_paths.resize_waiting(self._store, attempt.run)
        return self._store.proofs.paths_of(attempt.run)

    def note_peak(self, attempt: AttemptId, peak_bytes: int) -> None:
        with self._attempts.fenced(attempt, durable=False):
            self._store.runs.note_peak(attempt.run, peak_bytes)

    def begin(
        self, attempt: AttemptId, step: int, own_parameters: int | None, peak_flops: float | None
    ) -> None:
        """The size of a spec's own model is only a guess until a worker has built it."""
        with self._attempts.fenced(attempt):
            if own_parameters is not None:
                self._store.runs.set_parameters(attempt.run, own_parameters)
            self._attempts.begin(attempt, step, peak_flops)

    def expect_last_step(self, attempt: AttemptId, last_step: int) -> None:
        with self._attempts.fenced(attempt, durable=False):
            self._store.runs.set_steps(attempt.run, last_step, last_step)

    def keep_pace(self, attempt: AttemptId, pace: Pace) -> None:
        with self._attempts.fenced(attempt):
            spec = spec_of(self._store, attempt.run)
            spec.train.pace = pace
            self._store.runs.set_spec(attempt.run, spec.to_json())
            self._store.runs.set_steps(attempt.run, spec.planned_steps, spec.last_step)

    def report(self, attempt: AttemptId, report: Report) -> WorkerOrders:
        orders = self._attempts.report(attempt, report)
        self._tensorboard.add(attempt, report.records)
        return orders

    def note_sign_of_life(self, attempt: AttemptId) -> None:
        self._attempts.note_sign_of_life(attempt)

    def note_readings(self, attempt: AttemptId, rank: int, readings: Record) -> None:
        self._attempts.note_readings(attempt, rank, readings)

    def tokenizer_definition(self, attempt: AttemptId) -> str | None:
        name = self._plan(attempt).tokenizer
        return TokenizerStore(self._home.tokenizers).get(name).definition if name else None

    def _plan(self, attempt: AttemptId) -> DataPlan:
        return DataPlan.from_json(self._store.runs.data_plan(attempt.run))

    def _lock_of(self, name: str) -> threading.Lock:
        """Over a run's checkpoints, or a base model. It lasts only while it is used."""
        with self._making_a_lock:
            return self._locks.setdefault(name, threading.Lock())

    def _folder(self, attempt: AttemptId) -> CheckpointFolder:
        return CheckpointFolder(self._home.checkpoints(attempt.run))

    def base_model(self, attempt: AttemptId) -> Listed:
        model_id = self._plan(attempt).base_model or "none"
        with self._lock_of(model_id):
            return self._listed(self._weights.base_model(attempt.run, model_id))

    def teacher(self, attempt: AttemptId) -> Listed:
        model_id = self._plan(attempt).teacher or "none"
        with self._lock_of(model_id):
            return self._listed(self._weights.base_model(attempt.run, model_id, is_teacher=True))

    def scored_model(self, attempt: AttemptId, number: int) -> Listed:
        with self._lock_of(attempt.run):
            return self._listed(evaluations.checked_model(self._home, self._store, attempt.run, number))

    def listing(self, folder: Path) -> Listed:
        return self._listed(self._home.root / folder)

    def own_scoring(self, attempt: AttemptId) -> tuple[Scoring | None, DataPlan]:
        """What a training run scores itself on, and the plan that names its tokenizer."""
        return self._store.scores.scoring_of(attempt.run), self._plan(attempt)

    def note_own_score(
        self, attempt: AttemptId, step: int, task: PinnedTask, measured: Measured
    ) -> list[Score]:
        with self._attempts.fenced(attempt, durable=False):
            return scores.keep_own_result(self._store, attempt.run, step, task, measured)

    def begin_evaluation(self, attempt: AttemptId) -> None:
        with self._attempts.fenced(attempt):
            self._attempts.note_start(attempt, self._store.scores.count(attempt.run))

    def still_to_score(self, attempt: AttemptId, number: int) -> list[PinnedTask]:
        """Of one model. Its files go once there is nothing."""
        with self._attempts.fenced(attempt, durable=False):
            tasks = [task for _, task in scores.still_to_score(self._store, attempt.run, number)]
        if not tasks:
            shutil.rmtree(self._home.scored_models(attempt.run) / str(number), ignore_errors=True)
        return tasks

    def note_score(self, attempt: AttemptId, number: int, task: PinnedTask, measured: Measured) -> None:
        with self._attempts.fenced(attempt):
            scoring = self._store.scores.scoring_of(attempt.run)
            assert scoring
            scores.keep_result(self._store, attempt.run, scoring, number, task, measured)
            self._store.runs.set_failures(attempt.run, 0)

    def _listed(self, folder: Path) -> Listed:
        sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
        return folder.relative_to(self._home.root), sizes

    def newest_checkpoint(self, attempt: AttemptId) -> Listed | None:
        """The newest one that is sound. None only for a run that may start from its beginning."""
        with self._lock_of(attempt.run):
            step = checkpointing.resume_step(self._home, self._store, attempt)
            return None if step is None else self._listed(self._folder(attempt).path(step))

    def read_chunk(self, path: Path, offset: int) -> bytes:
        with (self._home.root / path).open("rb") as file:
            file.seek(offset)
            return file.read(CHUNK_BYTES)

    def write_chunk(self, attempt: AttemptId, step: int, name: str, offset: int, chunk: bytes) -> None:
        self._write(attempt, staged(self._home, attempt, step) / name, offset, chunk)

    def write_output(self, attempt: AttemptId, name: str, offset: int, chunk: bytes) -> None:
        self._write(attempt, self._home.outputs(attempt.run) / name, offset, chunk)

    def _write(self, attempt: AttemptId, path: Path, offset: int, chunk: bytes) -> None:
        with self._attempts.fenced(attempt, durable=False):
            path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(chunk)

    def commit_checkpoint(self, attempt: AttemptId, step: int) -> None:
        with self._lock_of(attempt.run):
            checkpointing.commit(self._home, self._store, attempt, step)
