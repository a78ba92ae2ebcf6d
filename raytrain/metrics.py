"""Every number that a run records, declared once. All views take names and units from here."""

from dataclasses import dataclass
from typing import Literal

# One logged step. A metric that was not measured is absent; one that was not finite is None.
Record = dict[str, float | None]


@dataclass(frozen=True)
class Metric:
    name: str
    unit: str
    origin: Literal["trainer", "validation", "clock"]
    meaning: str
    gauge: str | None = None  # its name in /metrics


CATALOGUE = (
    Metric("step", "steps", "trainer", "Optimizer steps done", "raytrain_run_step"),
    Metric("loss", "nats/token", "trainer", "Cross-entropy of the step's batch", "raytrain_run_loss"),
    Metric(
        "val_loss",
        "nats/token",
        "validation",
        "Cross-entropy of the validation data",
        "raytrain_run_val_loss",
    ),
    Metric(
        "val_bpb",
        "bits/byte",
        "validation",
        "Validation loss per byte of text, which compares across tokenizers",
        "raytrain_run_val_bits_per_byte",
    ),
    Metric("lr", "", "trainer", "The step's learning rate", "raytrain_run_learning_rate"),
    Metric("grad_norm", "", "trainer", "The gradient's norm before clipping", "raytrain_run_grad_norm"),
    Metric("tokens", "tokens", "trainer", "Tokens trained on", "raytrain_run_tokens"),
    Metric(
        "tokens_per_second",
        "tokens/s",
        "clock",
        "Speed since the record before, without start-up, validation and checkpoints",
        "raytrain_run_tokens_per_second",
    ),
)
METRICS = {metric.name: metric for metric in CATALOGUE}


def of_source(name: str, source: str) -> str:
    """The name of a validation metric for one source of a mixture."""
    return f"{name}/{source}"


def in_catalogue_order(names: set[str]) -> list[str]:
    return [name for name in METRICS if name in names] + sorted(names - METRICS.keys())
