"""An attempt's checkpoints: finding the one that it resumes from, and committing those that it writes."""

import shutil
from pathlib import Path

from raytrain.artifacts.checkpoints import CheckpointFolder, verify
from raytrain.control.models.weights import Weights
from raytrain.control.specs import spec_of
from raytrain.home import Home
from raytrain.store import Store
from raytrain.store.attempts import AttemptId


def staged(home: Home, attempt: AttemptId, step: int) -> Path:
    return home.staging(*attempt) / f"step-{step}"


def resume_step(home: Home, store: Store, attempt: AttemptId) -> int | None:
    """Returns the step of the newest sound checkpoint. Newer ones are set aside, to be made again."""
    weights = Weights(home, store)
    step, faults = weights.to_resume_from(attempt.run)
    if step == store.runs.saved_step(attempt.run) and not faults:
        return step
    with store.attempts.fenced(attempt):
        for damaged_step, fault in faults.items():
            message = f"that of step {damaged_step:,} is damaged ({fault}), so an earlier state is used"
            aside = weights.set_aside(attempt.run, damaged_step)
            if aside:
                message += f". Its files are now in {home.name_of(aside)}"
            store.history.add_event(attempt.run, "checkpoint", message)
        store.runs.set_saved_step(attempt.run, step)
    return step


def commit(home: Home, store: Store, attempt: AttemptId, step: int) -> None:
    """Older checkpoints are rotated away only once the new one has been read back and is on the disk."""
    settings = spec_of(store, attempt.run).checkpoint
    folder = CheckpointFolder(home.checkpoints(attempt.run))
    source = staged(home, attempt, step)
    trash = home.staging(*attempt) / "old"
    # This durable write also puts the curve on disk, before the checkpoint that follows it.
    with store.attempts.fenced(attempt):
        store.runs.set_failures(attempt.run, 0)
    is_new = source.exists()  # It is gone if this call is a repeat.
    if is_new:
        verify(source)
        folder.flush(source)
    with store.attempts.fenced(attempt, durable=False):
        if is_new:
            if step in folder.steps():  # A stop validated this step, and saved it again as the best.
                folder.discard(step, trash)
            folder.commit(source, step)
        store.runs.set_saved_step(attempt.run, step)
        store.archiving.note_change(attempt.run)
        if settings.keep != "all":
            kept = {*settings.at, *store.sweeps.awaited_steps(attempt.run)}
            for old in folder.beyond(settings.keep, kept):
                folder.discard(old, trash)
    shutil.rmtree(trash, ignore_errors=True)
