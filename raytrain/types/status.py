"""Records that describe the cluster as a whole."""

from dataclasses import dataclass, field
from typing import Literal

from raytrain.types.runs import Run
from raytrain.types.sweeps import SweepSummary
from raytrain.types.users import Provider

JOINED_LABEL = "raytrain-joined"  # of a Ray node that `node join` keeps, and no autoscaler


@dataclass(frozen=True)
class MachineType:
    """A kind of machine, and how many of it the cluster has or can get."""

    cpus: int
    gpus: int
    gpu_type: str | None
    gpu_bytes: int | None  # unknown until a machine of this kind has been seen
    count: int
    memory_bytes: int | None = None  # that runs can have; unknown in the same way
    capability: float | None = None  # CUDA's compute capability, such as 7.5 for a T4


@dataclass(frozen=True)
class GpuProcess:
    pid: int
    user: str
    name: str
    bytes: int


@dataclass(frozen=True)
class WorkerStatus:
    """One place to train: a GPU, or a node's cores."""

    node: str
    host: str
    device: str  # "cpu" or "gpu:N"
    kind: str
    capacity: float  # cores, or 1 for a GPU
    allocated: float
    state: Literal["idle", "busy", "drained"]
    runs: list[str]
    memory_bytes: int | None = None  # of the GPU, or what runs can have of the node's
    foreign_bytes: int | None = None  # held by processes that are not raytrain's
    allocated_bytes: int = 0
    fault: str | None = None  # why torch cannot use this GPU
    others: list[GpuProcess] = field(default_factory=list)  # on this GPU, and through no queue


@dataclass(frozen=True)
class NodeStatus:
    id: str
    host: str
    address: str
    state: Literal["ok", "drained", "unusable", "lost"]
    cpus: int
    gpus: int
    free_bytes: int | None = None  # where it keeps shards, and checkpoints in transit
    versions: dict[str, str] = field(default_factory=dict)
    trouble: str | None = None


@dataclass(frozen=True)
class ComingNodes:
    kind: str
    count: int


@dataclass(frozen=True)
class ClusterView:
    """What the scheduler last saw."""

    workers: list[WorkerStatus] = field(default_factory=list)
    coming: list[ComingNodes] = field(default_factory=list)
    machine_types: list[MachineType] = field(default_factory=list)
    nodes: list[NodeStatus] = field(default_factory=list)


@dataclass(frozen=True)
class CacheEntry:
    key: str
    source: str
    tokenizer: str | None
    state: Literal["building", "ready", "partial", "failed"]  # partial: as far as runs have needed
    reason: str | None
    tokens: int
    target: int | None
    percent: float | None
    bytes: int
    shards: int
    shards_built: int
    hits: int
    transfers: int
    in_use: bool
    used_at: float


@dataclass(frozen=True)
class CacheBuild:
    id: str
    state: Literal["building", "ready", "failed"]
    reason: str | None
    keys: list[str]


@dataclass(frozen=True)
class Totals:
    running: int
    waiting: int
    paused: int
    finished: int
    tokens: int


@dataclass(frozen=True)
class Storage:
    home: str
    free_bytes: int
    cache_bytes: int
    cache_budget_bytes: int
    archive: str | None = None  # where runs are kept beyond this disk; None if that is off
    restored_runs: int = 0
    pending_runs: int = 0  # whose newest state the archive does not have yet
    damaged: list[str] = field(default_factory=list)
    warning: str | None = None


@dataclass(frozen=True)
class LoopHealth:
    name: str
    state: Literal["ok", "starting", "stalled"]
    silent_seconds: float  # since its last heartbeat
    restarts: int  # after a stall
    restarted_at: float | None


@dataclass(frozen=True)
class Status:
    running: list[Run]
    queued: list[Run]  # in order, then those that are preparing
    paused: list[Run]
    recent: list[Run]
    workers: list[WorkerStatus]
    coming: list[ComingNodes]
    totals: Totals
    cache: list[CacheEntry]
    storage: Storage
    sweeps: list[SweepSummary] = field(default_factory=list)  # the newest
    loops: list[LoopHealth] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # about the service itself


@dataclass(frozen=True)
class Outlook:
    """What a spec would take."""

    worker_bytes: int  # of memory, for each worker
    gpu_bytes: int | None  # of the largest GPU; None on the CPU
    needs: str | None
    seconds: float | None
    is_measured: bool  # the time goes by a run on that kind of device, not by an assumed speed
    troubles: list[str]  # why it cannot run, and what would help
    remedies: list[str] = field(default_factory=list)  # the keys that are turned on so that it fits
    tokens_per_second: float | None = None


@dataclass(frozen=True)
class Removal:
    run: str | None
    what: str
    bytes: int
    name: str | None = None  # of a run that goes as a whole
    sweep: str | None = None  # by whose name it was chosen
    needs_confirming: bool = False  # more goes with it than one run's files in the home


@dataclass(frozen=True)
class Settings:
    """The admin's choices. They outlive the service."""

    cache_budget_bytes: int = 100 * 10**9
    min_run_seconds: float = 30.0
    hang_seconds: float = 900.0
    warm_seconds: float = 600.0
    share_processes: bool = True  # runs of one shape that replay CUDA graphs train in one process
    proof: Literal["gpu", "always", "off"] = "gpu"  # where fast paths are proved; `off`: a GPU takes none
    default_time_seconds: float = 86400.0  # of a command or a lease
    max_time_seconds: float = 7 * 86400.0
    grace_seconds: float = 10.0  # between SIGTERM and SIGKILL
    idle_lease_seconds: float = 1800.0  # after which a lease is warned, and then ended; 0: never
    webhook: str | None = None  # the host of the URL that is told of each run that ends
    webhook_allows_http: bool = False  # it may be plain HTTP to another host
    public_queue: bool = False  # anyone may see the queue, without a token
    allowed: list[str] = field(default_factory=list)  # what members' specs may read, besides their uploads
    keep_days: float = 30.0  # `gc` leaves what is younger
    devices: list[int] | None = None  # the GPUs of the service's own machine that may be used
    drained: list[str] = field(default_factory=list)  # "host" or "host:gpu"
    provider: Provider | None = None  # that members can sign in through
