"""The fast paths of a step, and what is known of them."""

from dataclasses import dataclass, field

# The keys of `train`, in the order of the ladder's rungs.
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
class Trial:
    """One rung of the ladder, as a child process found it."""

    paths: tuple[str, ...]
    fault: str | None = None
    too_little_bytes: int | None = None  # what it had when it ran out of memory
    step_seconds: float = 0.0
    peak_bytes: int = 0  # on a GPU
    gradient_error: float = 0.0  # against fp32, as a share of the gradient's length

    @property
    def failed(self) -> bool:
        return bool(self.fault) and self.too_little_bytes is None


@dataclass(frozen=True)
class PathChoice:
    """What a worker decided for the keys that were `auto`."""

    paths: list[FastPath] = field(default_factory=list)
    proof: str | None = None  # the key of its trials
    card: str = ""
    trial: Trial | None = None  # of the rung that was taken


@dataclass(frozen=True)
class ProofTerms:
    automatic: tuple[str, ...]  # the paths that the spec left to `auto`
    steps: int  # of the run, and of the others of its size in its sweep
    hang_seconds: float
