"""Scoring on a worker: an evaluation's attempt, and the scores of a run that trains."""

import hashlib
import shutil
import traceback
from pathlib import Path
from typing import Any

import msgspec

from raytrain.control.assignments import Assignment, Ending
from raytrain.control.upkeep import health
from raytrain.errors import BadInput, RaytrainError
from raytrain.evaluation.tasks import load_task
from raytrain.metrics import Record
from raytrain.runtime import actors
from raytrain.runtime.service.environment import node_folder
from raytrain.runtime.worker.checkpointing import CopiedCheckpoints, InPlaceCheckpoints
from raytrain.runtime.worker.endings import ending_after
from raytrain.runtime.worker.introduction import introduction
from raytrain.runtime.worker.reporting import NullReporter, Reports
from raytrain.spec import cost
from raytrain.store.attempts import StaleAttempt
from raytrain.training import devices
from raytrain.training.inference.likelihoods import Scorer
from raytrain.training.models.exported import load_exported
from raytrain.training.process_group import ProcessGroup
from raytrain.types.runs import Outcome, Slot
from raytrain.types.scores import PinnedModel, PinnedTask, Score, Scoring
from raytrain.utils.scratch import scratch_folder


class _Yielded(Exception):
    pass


def run_evaluation(assignment: Assignment, slot: Slot, rank: int) -> Ending:
    """Each score is kept as it is made, so a later attempt goes on with the next."""
    recorder = actors.ServiceActor(health.RECORDER)
    try:
        with (
            Reports(recorder, assignment.attempt) as reports,
            scratch_folder(node_folder() / "checkpoints") as scratch,
        ):
            try:
                _Evaluation(assignment, slot, recorder, reports, scratch).run()
            except _Yielded:
                return Ending(Outcome.YIELDED)
            except Exception as error:
                if not isinstance(error, RaytrainError | StaleAttempt):
                    reports.log(traceback.format_exc())
                raise
    except Exception as error:
        return ending_after(assignment, slot, error)
    return Ending(Outcome.FINISHED)


class _Evaluation:
    def __init__(
        self,
        assignment: Assignment,
        slot: Slot,
        recorder: actors.ServiceActor,
        reports: Reports,
        scratch: Path,
    ) -> None:
        self._attempt, self._home, self._slot = assignment.attempt, assignment.home, slot
        self._recorder, self._reports = recorder, reports
        self._scoring = msgspec.convert(assignment.launch.spec, Scoring)
        self._is_here = slot.node == assignment.home_node
        self._files = (
            InPlaceCheckpoints(assignment, recorder, reports)
            if self._is_here
            else CopiedCheckpoints(assignment, recorder, reports, scratch)
        )
        self._scorers: dict[bytes, Scorer] = {}

    def run(self) -> None:
        slot, reports = self._slot, self._reports
        device = devices.claim_device(slot.device if slot.gpu_bytes else None, slot.cpus, False)
        reports.introduce([introduction(self._attempt.number, slot)])
        self._recorder.call("begin_evaluation", self._attempt)
        self._tasks = {
            t.digest: load_task(self._files.folder(self._home.tasks / t.digest)) for t in self._scoring.tasks
        }
        with devices.memory_cap(device, max(0, slot.gpu_bytes - cost.CUDA_CONTEXT_BYTES)):
            for number, model in enumerate(self._scoring.models):
                if tasks := self._recorder.call("still_to_score", self._attempt, number):
                    try:
                        self._score(number, model, tasks, device)
                    except BadInput as error:
                        raise BadInput(f"{model.name}: {error}") from None
                    self._recorder.call("still_to_score", self._attempt, number)

    def _score(self, number: int, pinned: PinnedModel, tasks: list[PinnedTask], device: Any) -> None:
        folder = self._files.scored_model(number)
        scorer, model = (
            self._scorer_for(folder),
            load_exported(folder, with_its_code=bool(pinned.code)).to(device),
        )
        for task in tasks:
            measured = scorer.score(model, task, self._tasks[task.digest])
            assert measured
            self._recorder.call("note_score", self._attempt, number, pinned, task, measured)
            at = "" if pinned.step is None else f" at step {pinned.step:,}"
            self._reports.log(f"{pinned.name}{at}  {_line(measured.score)}")
        if not self._is_here:
            shutil.rmtree(folder)

    def _scorer_for(self, folder: Path) -> Scorer:
        """The checkpoints of a run follow each other, and share one."""
        key = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*token*")))).digest()
        self._scorers = {key: self._scorers.get(key) or Scorer(folder, self._heartbeat)}
        return self._scorers[key]

    def _heartbeat(self) -> None:
        self._reports.heartbeat()
        if self._reports.should_yield():
            raise _Yielded


class OwnScores:
    """What the `eval` section asks for. Every rank takes a part of each task."""

    def __init__(
        self,
        assignment: Assignment,
        recorder: actors.ServiceActor,
        reports: NullReporter,
        files: InPlaceCheckpoints,
        process_group: ProcessGroup,
    ) -> None:
        self._attempt, self._recorder, self._reports, self._group = (
            assignment.attempt,
            recorder,
            reports,
            process_group,
        )
        scoring, tokenizer = recorder.call("own_scoring", self._attempt)
        if not tokenizer:
            raise BadInput("eval: tasks are text, and this run has no tokenizer")
        self._scorer = Scorer(files.folder(assignment.home.tokenizers / tokenizer), reports.heartbeat)
        self._tasks = {t: load_task(files.folder(assignment.home.tasks / t.digest)) for t in scoring.tasks}

    def __call__(self, model: Any, step: int) -> Record:
        record: Record = {}
        for pinned, task in self._tasks.items():
            if not (measured := self._scorer.score(model, pinned, task, self._group)):
                self._reports.log(
                    f"warning: no memory to score step {step:,} on {pinned.name}; `raytrain eval` can"
                )
            elif self._group.is_leader:
                score = self._recorder.call("note_own_score", self._attempt, step, pinned, measured)
                self._reports.log(f"scored step {step:,}  {_line(score)}")
                record |= score.as_record
        return record


def _line(score: Score) -> str:
    values = (f"{name} {'NaN' if value is None else f'{value:.5g}'}" for name, value in score.metrics.items())
    cut = f"  ({score.truncated:,} of {score.count:,} items are cut from the left)" * bool(score.truncated)
    return f"{score.label}: {'  '.join(values)}{cut}"
