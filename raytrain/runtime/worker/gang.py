"""A gang: several data-parallel workers, under Ray Train's TorchTrainer. A warm worker leads it."""

import os

import ray
import ray.train

from raytrain.control.assignments import Assignment, Ending
from raytrain.runtime.actors import cause_of_death
from raytrain.runtime.train_compat import ScalingConfig, torch_trainer
from raytrain.runtime.worker.gang_rank import OwnRendezvous, run_gang_rank
from raytrain.types.runs import Outcome
from raytrain.utils.scratch import scratch_folder

_TRAIN_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # The scheduler watches for nodes that leave.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


def lead_gang(assignment: Assignment, rank_endings: list[Ending]) -> Ending:
    """The ranks add to `rank_endings` as they end, through this actor."""
    os.environ.update(_TRAIN_SETTINGS)
    scaling = ScalingConfig(
        num_workers=len(assignment.slots),
        resources_per_worker={"CPU": 0, "memory": assignment.group_tag},
        label_selector=[{"ray.io/node-id": slot.node} for slot in assignment.slots],
    )
    with scratch_folder() as folder:
        trainer = torch_trainer()(
            run_gang_rank,
            train_loop_config={
                "assignment": assignment,
                "leader": ray.get_runtime_context().current_actor,
                "folder": str(folder),
            },
            torch_config=OwnRendezvous(),
            scaling_config=scaling,
            run_config=ray.train.RunConfig(name=assignment.attempt.run, storage_path=str(folder)),
        )
        cause = "a worker ended without a word"
        try:
            trainer.fit()
        except Exception as error:
            failures = getattr(error, "worker_failures", None) or {0: error}
            cause = cause_of_death(next(iter(failures.values())))
    if not rank_endings:
        return Ending(Outcome.LOST, cause)
    return min(rank_endings, key=_may_be_a_consequence)


def _may_be_a_consequence(ending: Ending) -> bool:
    """One rank's fault breaks the others' connections, and those errors say nothing about the cause."""
    return ending.outcome is Outcome.LOST and not ending.unusable_gpu
