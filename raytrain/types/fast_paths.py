"""How a step is computed: its plan, its fast paths, and what their proof found."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, Self

Precision = Literal["bf16", "fp16", "fp32"]

# The keys of the spec's `train` section, in the order in which a proof tries them.
FAST_PATHS = {
    "fused_loss": "fused loss",
    "compile": "compiled",
    "sparse_attention": "sparse attention",
    "cuda_graph": "CUDA graph",
}


@dataclass(frozen=True)
class FastPath:
    """Whether a run takes it, and why."""

    name: str
    used: bool
    reason: str
    failed: bool = False  # it gave wrong numbers, crashed or hung

    def __str__(self) -> str:
        return f"train.{self.name} is {'on' if self.used else 'off'}: {self.reason}"


@dataclass(frozen=True)
class StepPlan:
    """How a worker computes a step. A plan changes the speed, the memory and the rounding, and no more."""

    precision: Precision  # of the forward pass
    micro_batch_size: int  # A larger batch takes several passes, with gradient accumulation.
    activation_checkpointing: bool = False
    fast_paths: tuple[str, ...] = ()  # in the order of FAST_PATHS

    def uses(self, name: str) -> bool:
        assert name in FAST_PATHS
        return name in self.fast_paths

    def with_only(self, names: Iterable[str]) -> Self:
        wanted = set(names)
        return replace(self, fast_paths=tuple(name for name in FAST_PATHS if name in wanted))

    def without(self, *names: str) -> Self:
        return self.with_only(set(self.fast_paths) - set(names))

    def after(self, decisions: Iterable[FastPath]) -> Self:
        """With each of those paths turned on or off."""
        is_used = dict.fromkeys(self.fast_paths, True) | {path.name: path.used for path in decisions}
        return self.with_only(name for name in is_used if is_used[name])


@dataclass(frozen=True)
class Trial:
    """What a proof found for one combination of fast paths."""

    paths: tuple[str, ...]
    fault: str | None = None
    too_little_bytes: int | None = None  # the memory that it had, if it ran out
    step_seconds: float = 0.0
    peak_bytes: int = 0  # on a GPU
    gradient_error: float = 0.0  # against fp32, as a share of the gradient's length

    @property
    def failed(self) -> bool:
        return bool(self.fault) and self.too_little_bytes is None


@dataclass(frozen=True)
class PathChoice:
    """The reasons for a plan's fast paths, and the proof that they rest on."""

    paths: list[FastPath] = field(default_factory=list)
    proof: str | None = None  # the key of its trials
    card: str = ""
    trial: Trial | None = None  # of the rung that was taken


@dataclass(frozen=True)
class ProofTerms:
    automatic: tuple[str, ...]  # the paths that the spec left to `auto`
    steps: int  # of the run, and of the others of its size in its sweep
    hang_seconds: float
