"""What the loop and the step know of a loss."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from numpy.typing import NDArray
from torch import Tensor, nn

from raytrain.metrics import Record
from raytrain.training.process_group import ProcessGroup
from raytrain.types.fast_paths import StepPlan

if TYPE_CHECKING:  # The speed benchmark runs objectives where only torch and transformers are installed.
    from raytrain.data.loading.scoring import ValidationSet
    from raytrain.spec import Spec

HeldOut = Literal["val", "test"]


class Objective(nn.Module):
    """Says what a batch holds, how the loss follows from it, and what is logged and validated.

    A batch is an array whose first dimension is cut among workers and micro-batches. The step sums the loss
    over all of them, and divides it by the number of targets.
    """

    validation_size: int  # how many sums `validation_sums` gives

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.has_sparse_attention = False
        self.process_group = ProcessGroup()  # The learner sets it.
        self.wants_metrics = False  # The step sets it before a pass whose metrics will be read.

    @classmethod
    def from_spec(cls, spec: "Spec", model: Any, plan: StepPlan, packed: bool, eos_id: int | None) -> Self:
        """With `packed`, a row may hold several examples, and tokens that are no targets."""
        raise NotImplementedError

    def load_teacher(self, folder: Path) -> None:
        """It is called once, if the spec names a teacher."""
        raise NotImplementedError

    @property
    def compile_key(self) -> tuple[object, ...]:
        """It differs between objectives whose compiled code does."""
        return (type(self),)

    def prepare(self, batch: NDArray[Any]) -> tuple[NDArray[Any], int | None]:
        """On the host, before a step: the batch to train on, and this worker's number of targets.

        None stands for all of the step's tokens, and spares the workers an all-reduce.
        """
        return batch, None

    def completed(self, rows: NDArray[Any]) -> NDArray[Any]:
        """On the host: the rows with all else that a pass reads. Unlike `prepare`, it is no collective."""
        return rows

    def forward(self, rows: Tensor) -> Tensor:
        """A micro-batch's summed loss. It must not wait for the device, or no CUDA graph can replay it."""
        raise NotImplementedError

    def metrics(self) -> dict[str, Tensor]:
        """Scalars of the last pass that wanted them. A NaN is left out. It must not wait for the device."""
        return {}

    def padded(self, rows: NDArray[Any], size: int) -> NDArray[Any]:
        """With rows added that count for nothing, since a graph and compiled code need a fixed shape."""
        raise NotImplementedError

    def validation_sums(self, rows: Tensor) -> Tensor:
        """Numbers that add up over passes and workers. The first is the summed loss.

        It must not wait for the device. Autograd may be on, but no backward pass follows.
        """
        raise NotImplementedError

    def validation_metrics(
        self, kind: HeldOut, sets: Sequence["ValidationSet"], sums: Sequence[Sequence[float]]
    ) -> Record:
        """From each source's sums."""
        raise NotImplementedError
