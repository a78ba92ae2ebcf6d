"""Scoring on a worker: an evaluation's attempt, and the scores of a run that trains."""

import hashlib
import shutil
import traceback
from pathlib import Path
from typing import Any

import msgspec

from raytrain.control.assignments import Assignment, Ending
from raytrain.errors import BadInput, RaytrainError
from raytrain.evaluation.tasks import LoadedTask, load_task
from raytrain.metrics import Record
from raytrain.runtime.recorder import Recorder, connect_to_recorder
from raytrain.runtime.service.environment import node_folder
from raytrain.runtime.worker.checkpointing import CopiedCheckpoints, InPlaceCheckpoints
from raytrain.runtime.worker.endings import ending_after
from raytrain.runtime.worker.introduction import introduction
from raytrain.runtime.worker.reporting import LeaderReporter, RankReporter
from raytrain.spec import cost
from raytrain.store.attempts import StaleAttempt
from raytrain.training import devices
from raytrain.training.inference.scorer import Scorer
from raytrain.training.models.exported import exported_for_a_while
from raytrain.training.process_group import ProcessGroup
from raytrain.types.runs import Outcome, Slot
from raytrain.types.scores import PinnedModel, PinnedTask, Score, Scoring
from raytrain.utils.scratch import scratch_folder


class _Yielded(Exception):
    pass


def run_evaluation(assignment: Assignment, slot: Slot, rank: int) -> Ending:
    """Each score is kept as it is made, so a later attempt goes on with the next."""
    recorder = connect_to_recorder()
    try:
        with (
            LeaderReporter(recorder, assignment.attempt) as reporter,
            scratch_folder(node_folder() / "checkpoints") as scratch,
        ):
            try:
                _Evaluation(assignment, slot, recorder, reporter, scratch).run()
            except _Yielded:
                return Ending(Outcome.YIELDED)
            except Exception as error:
                if not isinstance(error, RaytrainError | StaleAttempt):
                    reporter.log(traceback.format_exc())
                raise
    except Exception as error:
        return ending_after(assignment, slot, error)
    return Ending(Outcome.FINISHED)


class _Evaluation:
    def __init__(
        self,
        assignment: Assignment,
        slot: Slot,
        recorder: Recorder,
        reporter: LeaderReporter,
        scratch: Path,
    ) -> None:
        self._attempt = assignment.attempt
        self._home = assignment.home
        self._slot = slot
        self._recorder = recorder
        self._reporter = reporter
        self._scoring = msgspec.convert(assignment.launch.spec, Scoring)
        self._is_on_the_home_node = slot.node == assignment.home_node
        if self._is_on_the_home_node:
            self._files = InPlaceCheckpoints(assignment, recorder, reporter)
        else:
            self._files = CopiedCheckpoints(assignment, recorder, reporter, scratch)
        self._tasks: dict[str, LoadedTask] = {}
        self._scorers: dict[tuple[bytes, bool], Scorer] = {}

    def run(self) -> None:
        slot = self._slot
        device = devices.claim_device(slot.device if slot.gpu_bytes else None, slot.cpus, deterministic=False)
        self._reporter.introduce([introduction(self._attempt.number, slot)])
        self._recorder.begin_evaluation(self._attempt)
        for task in self._scoring.tasks:
            self._tasks[task.digest] = load_task(self._files.folder(self._home.tasks / task.digest))
        with devices.memory_cap(device, max(0, slot.gpu_bytes - cost.CUDA_CONTEXT_BYTES)):
            for number, model in enumerate(self._scoring.models):
                tasks = self._recorder.still_to_score(self._attempt, number)
                if not tasks:
                    continue
                try:
                    self._score(number, model, tasks, device)
                except BadInput as error:
                    raise BadInput(f"{model.name}: {error}") from None
                self._recorder.still_to_score(self._attempt, number)  # This frees the model's files.

    def _score(self, number: int, pinned: PinnedModel, tasks: list[PinnedTask], device: Any) -> None:
        folder = self._files.scored_model(number)
        scorer = self._scorer_for(folder, knows_chats=pinned.name not in self._scoring.text_only)
        with exported_for_a_while(folder, with_its_code=bool(pinned.code)) as model:
            model.to(device)
            for task in tasks:
                measured = scorer.score(model, task, self._tasks[task.digest])
                assert measured
                self._recorder.note_score(self._attempt, number, task, measured)
                at_step = "" if pinned.step is None else f" at step {pinned.step:,}"
                self._reporter.log(f"{pinned.name}{at_step}  {_line(measured.score)}")
        if not self._is_on_the_home_node:
            shutil.rmtree(folder)

    def _scorer_for(self, folder: Path, *, knows_chats: bool) -> Scorer:
        """Models that follow each other with one tokenizer, as a run's checkpoints do, share a scorer."""
        files = sorted([*folder.glob("*token*"), *folder.glob("*.jinja")])
        key = (hashlib.sha256(b"".join(path.read_bytes() for path in files)).digest(), knows_chats)
        self._scorers = {
            key: self._scorers.get(key) or Scorer(folder, self._heartbeat, knows_chats=knows_chats)
        }
        return self._scorers[key]

    def _heartbeat(self) -> None:
        self._reporter.heartbeat()
        if self._reporter.should_yield():
            raise _Yielded


class OwnScores:
    """What the `eval` section asks for. Every rank takes a part of each task."""

    def __init__(
        self,
        assignment: Assignment,
        recorder: Recorder,
        reporter: RankReporter,
        files: InPlaceCheckpoints,
        process_group: ProcessGroup,
    ) -> None:
        self._attempt = assignment.attempt
        self._recorder = recorder
        self._reporter = reporter
        self._group = process_group
        scoring, plan = recorder.own_scoring(self._attempt)
        if not plan.tokenizer:
            raise BadInput("eval: tasks are text, and this run has no tokenizer")
        assert scoring
        home = assignment.home
        self._scorer = Scorer(
            files.folder(home.tokenizers / plan.tokenizer), reporter.heartbeat, knows_chats=plan.knows_chats
        )
        self._tasks = {task: load_task(files.folder(home.tasks / task.digest)) for task in scoring.tasks}

    def __call__(self, model: Any, step: int) -> Record:
        record: Record = {}
        for pinned, task in self._tasks.items():
            measured = self._scorer.score(model, pinned, task, self._group)
            if not measured:
                self._reporter.log(
                    f"warning: no memory to score step {step:,} on {pinned.name}; `raytrain eval` can"
                )
            elif self._group.is_leader:
                for score in self._recorder.note_own_score(self._attempt, step, pinned, measured):
                    self._reporter.log(f"scored step {step:,}  {_line(score)}")
                    record |= score.as_record
        return record


def _line(score: Score) -> str:
    parts = [
        f"{name} NaN" if value is None else f"{name} {value:.5g}" for name, value in score.metrics.items()
    ]
    if score.truncated:
        parts.append(f"({score.truncated:,} of {score.count:,} items are cut from the left)")
    return f"{score.label}: {'  '.join(parts)}"
