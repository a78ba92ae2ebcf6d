"""Every private name of Ray Train that raytrain uses. Its controller imports this, so torch comes late."""

import signal
from typing import Any

from ray.train.v2._internal.execution.callback import ControllerCallback
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2.api.config import ScalingConfig

__all__ = ["ScalingConfig"]

CONTROLLER_EXIT_SECONDS = 5


class AlreadyPlaced(FixedScalingPolicy):
    """Asks for no nodes. Train's own would start an actor that never ends, and overrules our request."""

    def _send_resource_request(self) -> None: ...

    def _maybe_send_resource_request(self) -> None: ...

    def _cancel_resource_request(self) -> None: ...


class EndOfController(ControllerCallback):
    """Its process sometimes stays for good once its work is done. An alarm ends it in any state."""

    def after_controller_finish(self, result: Any) -> None:
        signal.alarm(CONTROLLER_EXIT_SECONDS)


def torch_trainer() -> Any:
    from ray.train.torch import TorchTrainer

    class Trainer(TorchTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            # Train's cleaner is a detached actor that needs Ray's dashboard. Without one it cleans
            # nothing and never ends. The scheduler's `gc` does its job.
            callbacks = super()._create_default_callbacks()  # type: ignore[misc]
            return [each for each in callbacks if type(each).__name__ != "PlacementGroupCleanerCallback"]

        def _initialize_and_run_controller(self, **parts: Any) -> Any:
            parts["scaling_policy"] = AlreadyPlaced(self.scaling_config)  # type: ignore[arg-type]
            parts["callbacks"].append(EndOfController())
            return super()._initialize_and_run_controller(**parts)  # type: ignore[misc]

    return Trainer
