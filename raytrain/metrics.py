"""Every number that a run records, declared once. All views take names and units from here."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

# One logged step. A metric that was not measured is absent; one that was not finite is None.
Record = dict[str, float | None]
Origin = Literal["trainer", "validation", "data", "clock", "system", "nvml"]


@dataclass(frozen=True)
class Metric:
    name: str
    unit: str
    origin: Origin
    series: str  # its name in /metrics, after the prefix
    meaning: str
    scale: float = 1  # from its unit to the base unit that Prometheus wants


# fmt: off
OF_A_RUN = (
    Metric("step", "steps", "trainer", "step", "Optimizer steps done"),
    Metric("loss", "nats/token", "trainer", "loss", "Cross-entropy of the step's batch"),
    Metric("val_loss", "nats/token", "validation", "val_loss", "Cross-entropy of the validation data"),
    Metric("val_bpb", "bits/byte", "validation", "val_bpb", "Validation loss per byte of text"),
    Metric("val_accuracy", "share", "validation", "val_accuracy_ratio", "Token accuracy in validation"),
    Metric("val_entropy", "nats/token", "validation", "val_entropy", "Entropy in validation"),
    Metric("val_tokens_per_second", "tokens/s", "clock", "val_tokens_per_second", "The validation's speed"),
    Metric("test_loss", "nats/token", "validation", "test_loss", "Cross-entropy of the test data"),
    Metric("test_bpb", "bits/byte", "validation", "test_bpb", "Test loss per byte of text"),
    Metric("reward_accuracy", "share", "trainer", "reward_accuracy_ratio", "Pairs that DPO ranks rightly"),
    Metric("reward_margin", "", "trainer", "reward_margin", "The chosen answers' lead in reward"),
    Metric("reward_chosen", "", "trainer", "reward_chosen", "Beta times the chosen answers' log-ratio"),
    Metric("reward_rejected", "", "trainer", "reward_rejected", "The same for the rejected answers"),
    Metric("val_reward_accuracy", "share", "validation", "val_reward_accuracy_ratio", "Of validation pairs"),
    Metric("val_reward_margin", "", "validation", "val_reward_margin", "The lead in validation pairs"),
    Metric("test_reward_accuracy", "share", "validation", "test_reward_accuracy_ratio", "Of test pairs"),
    Metric("test_reward_margin", "", "validation", "test_reward_margin", "The lead in test pairs"),
    Metric("lr", "", "trainer", "learning_rate", "The step's learning rate"),
    Metric("grad_norm", "", "trainer", "grad_norm", "The gradient's norm before clipping"),
    Metric("loss_scale", "", "trainer", "loss_scale", "What the loss is multiplied by in fp16"),
    Metric("tokens", "tokens", "trainer", "tokens", "Tokens trained on"),
    Metric("tokens_per_second", "tokens/s", "clock", "tokens_per_second", "Speed since the record before"),
    Metric("best_loss", "nats/token", "trainer", "best_loss", "The lowest loss that was logged so far"),
    Metric("accuracy", "share", "trainer", "accuracy_ratio", "Tokens that were the likeliest prediction"),
    Metric("entropy", "nats/token", "trainer", "entropy", "How unsure the predictions are"),
    Metric("epoch", "epochs", "data", "epoch", "Passes over the source that is repeated most"),
    Metric("step_ms", "ms", "clock", "step_seconds", "The time of a step, with the next four parts", 1e-3),
    Metric("data_ms", "ms", "clock", "data_seconds", "Waiting for the batch", 1e-3),
    Metric("compute_ms", "ms", "clock", "compute_seconds", "The forward and backward passes", 1e-3),
    Metric("optimizer_ms", "ms", "clock", "optimizer_seconds", "Clipping and the update", 1e-3),
    Metric("checkpoint_ms", "ms", "clock", "checkpoint_seconds", "Waiting for checkpoints", 1e-3),
    Metric("compile_seconds", "s", "clock", "compile_seconds", "Time that the attempt spent compiling"),
    Metric("compilations", "graphs", "clock", "compilations", "Graphs that the attempt compiled"),
    Metric("tflops", "TFLOP/s", "clock", "flops_per_second", "The model's arithmetic, on all workers", 1e12),
    Metric("mfu", "share", "clock", "mfu_ratio", "That, as a share of the GPUs' peak in bf16"),
    Metric("seconds_left", "s", "clock", "remaining_seconds", "Time to the last step, at this speed"),
)
OF_A_WORKER = (
    Metric("cpu_cores", "cores", "system", "cpu_cores", "Cores that the worker's process keeps busy"),
    Metric("memory_bytes", "bytes", "system", "memory_bytes", "The process's resident memory"),
    Metric("host_load", "share", "system", "host_load_ratio", "The machine's cores that are busy"),
    Metric("host_memory", "share", "system", "host_memory_ratio", "The machine's memory that is in use"),
    Metric("gpu_load", "share", "nvml", "gpu_load_ratio", "Time in which the GPU ran a kernel"),
    Metric("gpu_memory_bytes", "bytes", "nvml", "gpu_memory_bytes", "The GPU's memory that is in use"),
    Metric("gpu_celsius", "°C", "nvml", "gpu_temperature_celsius", "The GPU's temperature"),
    Metric("gpu_watts", "W", "nvml", "gpu_power_watts", "The power that the GPU draws"),
    Metric("gpu_joules", "J", "nvml", "gpu_energy_joules_total", "The GPU's energy since the attempt began"),
)
# fmt: on
METRICS = {metric.name: metric for metric in (*OF_A_RUN, *OF_A_WORKER)}
# Trainer's names for two of them, which a user takes from a script's output.
ALIASES = {"eval_loss": "val_loss", "learning_rate": "lr"}
BEGINS_STAGE = "begins_stage"  # A keeper marks the first record of a command's later stage with this key.
CURVE_POINTS = 1000  # The diagnosis always reads as many records, so that every view has the same findings.
# A thinned curve keeps the highest records at which a metric is this many times its usual value.
STANDS_OUT = {"loss": 1.25, "grad_norm": 5.0}
MAX_OUTLIERS = 50


def of_source(name: str, source: str) -> str:
    """The name of a validation metric for one source of a mixture."""
    return f"{name}/{source}"


def is_of_a_source(name: str) -> bool:
    return "/" in name and name.partition("/")[0] in METRICS


def is_custom(name: str) -> bool:
    """A run's own code logged it."""
    return name.partition("/")[0] not in METRICS and not is_score(name)


def is_score(name: str) -> bool:
    """As in `eval/TASK/acc`."""
    return name.startswith("eval/") and name.count("/") == 2


def in_catalogue_order(names: set[str]) -> list[str]:
    return [name for name in METRICS if name in names] + sorted(names - METRICS.keys())


def latest(records: Iterable[Record]) -> Record:
    """Each metric's last value."""
    return {name: value for record in records for name, value in record.items()}


def rounded(value: float) -> float:
    """For a timing or a reading, whose later digits are noise."""
    return float(f"{value:.4g}")
