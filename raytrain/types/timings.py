"""Where a training run's time went."""

from dataclasses import dataclass

# In the order in which they are shown.
PARTS = (
    "waiting",
    "paused",
    "preparing",
    "starting",
    "proving",
    "compiling",
    "steps",
    "validation",
    "checkpoints",
    "samples",
    "scores",
    "other",
)


@dataclass(frozen=True)
class Throughput:
    seconds: float
    tokens_per_second: float
    mfu: float | None  # None on the CPU, in fp32, and on a card whose peak is not known


@dataclass(frozen=True)
class TimeSpent:
    """From the submit to the end, or to now. The time between an end and a retry is left out."""

    total_seconds: float
    seconds: dict[str, float]  # Each of these parts took some, and together they make the total.
    in_steps: Throughput | None = None  # None until the run has taken a step
    whole_run: Throughput | None = None  # over all of its time on workers
