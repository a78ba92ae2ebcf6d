"""Several workers, under Ray Train's TorchTrainer."""

import os
from typing import Any

import ray
import ray.train
from ray.train.torch import TorchTrainer
from ray.train.v2.api.config import ScalingConfig

from raytrain.runs import Outcome
from raytrain.runtime.actors import cause_of_death
from raytrain.runtime.gang_rank import AlreadyPlaced, EndOfController, OwnRendezvous, run_gang_rank
from raytrain.runtime.job import Ending, Job
from raytrain.scratch import scratch_folder

_TRAIN_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


class _Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        # Train's cleaner is a detached actor that needs Ray's dashboard. Without one it cleans
        # nothing and never ends. `leaks` does its job.
        callbacks = super()._create_default_callbacks()  # type: ignore[misc]
        return [each for each in callbacks if type(each).__name__ != "PlacementGroupCleanerCallback"]

    def _initialize_and_run_controller(self, **parts: Any) -> Any:
        parts["scaling_policy"] = AlreadyPlaced(self.scaling_config)  # type: ignore[arg-type]
        parts["callbacks"].append(EndOfController())
        return super()._initialize_and_run_controller(**parts)  # type: ignore[misc]


def lead_gang(job: Job, rank_endings: list[Ending]) -> Ending:
    """The ranks add to `rank_endings` as they end, through this actor."""
    os.environ.update(_TRAIN_SETTINGS)
    scaling = ScalingConfig(
        num_workers=len(job.slots),
        resources_per_worker={"CPU": 0, "memory": job.group_mark},
        label_selector=[{"ray.io/node-id": slot.node} for slot in job.slots],
    )
    with scratch_folder() as folder:
        trainer = _Trainer(
            run_gang_rank,
            train_loop_config={
                "job": job,
                "leader": ray.get_runtime_context().current_actor,
                "folder": str(folder),
            },
            torch_config=OwnRendezvous(),  # type: ignore[arg-type]
            scaling_config=scaling,
            run_config=ray.train.RunConfig(name=job.attempt.run, storage_path=str(folder)),
        )
        cause = "a worker ended without a word"
        try:
            trainer.fit()
        except Exception as error:
            failures = getattr(error, "worker_failures", None) or {0: error}
            cause = cause_of_death(next(iter(failures.values())))
    # One rank's fault breaks the others' connections, and those errors say nothing about the cause.
    return min(rank_endings, key=lambda e: e.outcome is Outcome.LOST, default=Ending(Outcome.LOST, cause))
