"""What training needs from outside. A worker joins these to the service, and a test to lists and folders."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from raytrain.data.cache.shards import Ids
from raytrain.data.loading.scoring import ValidationSet
from raytrain.metrics import Record
from raytrain.spec import Spec
from raytrain.spec.sections.train import Pace
from raytrain.types.fast_paths import PathChoice, StepPlan
from raytrain.utils.timesheet import TimeSheet


class Batches(Protocol):
    eos_id: int | None
    stop_ids: tuple[int, ...]  # the tokens that end a turn of a chat
    has_examples: bool  # Its rows are packed with chats or completions.

    def batch(self, step: int) -> Ids:
        """This worker's rows. They depend on the step alone."""

    def is_at_hand(self, step: int) -> bool:
        """Whether `batch` is sure not to wait for that step's tokens."""

    def epoch(self, step: int) -> float | None: ...

    def validation(self) -> list[ValidationSet]: ...

    def test(self) -> list[ValidationSet]: ...


class Reporter(Protocol):
    timesheet: TimeSheet

    def doing(self, activity: str) -> None:
        """Something slow is under way before the first step."""

    def chose(self, plan: StepPlan, choice: PathChoice) -> None:
        """The plan holds for this attempt and all later ones."""

    def begin(self, step: int, spec: Spec, plan: StepPlan, parameters: int, peak_flops: float | None) -> None:
        """Training goes on after this step. `peak_flops` is that of all its GPUs, if it is known."""

    def expect(self, last_step: int) -> None:
        """A timed run's estimate."""

    def keep_pace(self, pace: Pace) -> None:
        """A timed run is at its last step. Once this returns, any later attempt repeats its steps."""

    def heartbeat(self, step: int | None = None) -> None: ...

    def record(self, record: Record) -> None: ...

    def log(self, text: str) -> None: ...

    def keep_file(self, path: Path) -> None:
        """Puts a copy among the run's files."""

    def should_yield(self) -> bool:
        """Whether to save, and leave the rest to a later attempt."""

    def should_stop(self, step: int) -> bool:
        """Whether to end the run for good, with this step scored and saved as its last."""

    def tokenizer_definition(self) -> str | None:
        """None if the data came tokenized, or nobody reads this worker's samples."""

    def wants_a_sample(self) -> bool:
        """True once for each request."""

    def sample(self, step: int, text: str) -> None: ...


class CheckpointStorage(Protocol):
    def newest(self) -> Path | None: ...

    def base_model(self) -> Path:
        """The folder of the model that the run is fine-tuned from."""

    def teacher(self) -> Path:
        """The folder of the model that the run is distilled from."""

    def save(self, step: int, write: Callable[[Path], None], best_step: int | None) -> None:
        """`write` fills an empty folder. The checkpoint counts once this returns, and not before."""
