"""Every private name of Ray Train that raytrain uses.

Ray Train's controller process imports this module and needs no torch, so torch is imported on demand.
"""

import signal
from typing import Any

import ray
from ray.train.v2._internal.execution.callback import ControllerCallback, WorkerGroupCallback
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2.api.config import ScalingConfig

__all__ = ["ScalingConfig"]

CONTROLLER_EXIT_SECONDS = 5
_UNWANTED_CALLBACKS = (
    # It is a detached actor that needs Ray's dashboard. Without the dashboard it cleans nothing and never
    # ends, so `scheduler/gc.py` does its job.
    "PlacementGroupCleanerCallback",
    # It starts a process to hand out Ray Data's shards, and the ranks read the token cache instead.
    "DatasetsCallback",
)


class NoAutoscalingPolicy(FixedScalingPolicy):
    """A scaling policy that asks the autoscaler for nothing, since the scheduler has placed the workers.

    Ray Train's own policy starts an actor that never ends, and that overwrites the scheduler's request.
    """

    def _send_resource_request(self) -> None: ...

    def _maybe_send_resource_request(self) -> None: ...

    def _cancel_resource_request(self) -> None: ...


class ControllerExitCallback(ControllerCallback):
    """The controller's process sometimes hangs once its work is done. SIGALRM ends it in any state."""

    def after_controller_finish(self, result: Any) -> None:
        signal.alarm(CONTROLLER_EXIT_SECONDS)


class EarlyExitCallback(WorkerGroupCallback):
    """Ends the process of a rank that has returned while others go on, so that it holds no GPU memory.

    Ray Train would keep that process until the last rank returns, and take its death for a failure.
    """

    def after_worker_group_start(self, worker_group: Any) -> None:
        self._actors = [worker.actor for worker in worker_group.get_workers()]
        self._last_statuses: dict[int, Any] = {}  # of the ranks that were ended

    def after_worker_group_poll_status(self, worker_group_status: Any) -> None:
        statuses = worker_group_status.worker_statuses
        statuses.update(self._last_statuses)
        if worker_group_status.finished:
            return
        for rank, status in statuses.items():
            if not (status.running or status.error or rank in self._last_statuses):
                self._last_statuses[rank] = status
                ray.kill(self._actors[rank])


def torch_trainer() -> Any:
    """Returns a subclass of `TorchTrainer` that leaves no actor behind."""
    from ray.train.torch import TorchTrainer

    class Trainer(TorchTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            callbacks = super()._create_default_callbacks()  # type: ignore[misc]
            return [callback for callback in callbacks if type(callback).__name__ not in _UNWANTED_CALLBACKS]

        def _initialize_and_run_controller(self, **arguments: Any) -> Any:
            arguments["scaling_policy"] = NoAutoscalingPolicy(self.scaling_config)  # type: ignore[arg-type]
            arguments["callbacks"] += [ControllerExitCallback(), EarlyExitCallback()]
            return super()._initialize_and_run_controller(**arguments)  # type: ignore[misc]

    return Trainer
