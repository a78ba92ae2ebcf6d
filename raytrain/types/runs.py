"""The records that describe a run."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from raytrain.types.fast_paths import FastPath
from raytrain.types.lifecycle import Request, State
from raytrain.types.timings import TimeSpent
from raytrain.utils import formatting as fmt
from raytrain.utils import html_tables
from raytrain.utils.formatting import plural

TRAINING = "training"  # the kind of job that a spec describes
EVALUATION = "evaluation"
COMMAND = "command"
LEASE = "lease"
KEPT = (COMMAND, LEASE)  # the kinds that have a keeper instead of a worker
Quantization = Literal["f16", "q8_0"]  # of a GGUF file


def gguf_name(quantization: Quantization) -> str:
    return f"model-{quantization}.gguf"


class Priority(StrEnum):
    LOW = "low"
    NORMAL = "normal"
    HIGH = "high"


class Outcome(StrEnum):
    """How an attempt ended."""

    FINISHED = "finished"
    STOPPED = "stopped"  # early, once it was scored and saved
    YIELDED = "yielded"  # it checkpointed and stopped, as it was asked to
    CANCELLED = "cancelled"
    FAILED = "failed"  # the spec or the data is at fault
    LOST = "lost"  # the machine is at fault
    INTERRUPTED = "interrupted"  # the service ended, or the node was taken away
    OUT_OF_MEMORY = "out_of_memory"
    DISK_FULL = "disk_full"


class YieldCause(StrEnum):
    """Why the service asks an attempt to checkpoint and give up its worker. The run then queues again."""

    PREEMPT = "preempt"
    SHUTDOWN = "shutdown"
    RESIZE = "resize"


class Demand(Struct, frozen=True):
    """What each of a run's workers needs. `gpu` is a share of one device, and 0 on the CPU."""

    workers: int = 1
    cpus: int = 0
    gpu: float = 0.0
    gpu_bytes: int = 0
    gpu_type: str | None = None
    memory_bytes: int = 0  # on the host
    cards: int = 1  # whole GPUs that one worker has together
    host: str | None = None  # the only machine where it can run

    @property
    def gpus(self) -> float:
        return self.workers * self.cards * self.gpu

    def __str__(self) -> str:
        kind = f"{self.gpu_type} GPU" if self.gpu_type else "GPU"
        if not self.gpu:
            each = plural(self.cpus, "core")
        else:
            each = f"a whole {kind}" if self.gpu == 1 else f"{self.gpu:.0%} of a {kind}"
            each = each if self.cards == 1 else f"{self.cards} whole {kind}s"
            each += f" and {plural(self.cpus, 'core')}" if self.cpus else ""
        each += f" on {self.host}" if self.host else ""
        return each if self.workers == 1 else f"{self.workers} workers at once, each with {each}"


@dataclass(frozen=True, slots=True)
class Slot:
    """Where one worker was placed, and what it was granted there."""

    node: str
    cpus: int = 0
    device: int | None = None
    share: float = 0.0
    gpu_bytes: int = 0
    memory_bytes: int = 0


class Place(NamedTuple):
    """Where a gang's speed was measured. Unlike a node's id, a host's name outlasts a restart."""

    gpu_kind: str
    hosts: tuple[str, ...]  # one for each node, sorted


@dataclass(frozen=True)
class Worker:
    node: str
    pid: int
    device: str
    host: str = ""


@dataclass(frozen=True)
class Attempt:
    number: int
    started_at: float
    ended_at: float | None
    first_step: int | None  # the step of the checkpoint that it began from
    outcome: Outcome | None
    detail: str | None
    workers: list[Worker]
    exit_code: int | None = None  # of a command


@dataclass(frozen=True)
class Event:
    at: float
    kind: str
    message: str


@dataclass(frozen=True)
class LogLine:
    id: int
    at: float
    text: str
    is_output: bool = False  # a command printed it


@dataclass(frozen=True)
class Sample:
    step: int
    text: str


@dataclass(frozen=True)
class Checkpoints:
    steps: list[int]  # oldest first
    best: int | None  # the step with the lowest validation loss


@dataclass(frozen=True)
class HubRepo:
    """A repository that got files of a run."""

    url: str
    private: bool | None = None  # as the Hub last reported it. None: it never did
    step: int | None = None
    is_confirmed: bool = True  # False while the Hub has not answered a commit that was sent

    @property
    def visibility(self) -> str:
        return {True: "private", False: "public", None: "visibility unknown"}[self.private]


@dataclass(frozen=True)
class HubRequest:
    """What a run's owner asked to have published."""

    id: str
    repo: str
    private: bool = True
    gguf: Quantization | None = None
    include: list[str] = field(default_factory=list)  # modules, besides those that a factory imports


@dataclass(frozen=True)
class PublishedCode:
    """The files of a run's own code that go to the Hub, and those that do not."""

    modules: list[str]
    left_out: list[str]


@dataclass(frozen=True, kw_only=True)
class Run:
    """Times are seconds since 1970."""

    id: str
    name: str
    owner: str
    state: State
    reason: str | None
    priority: Priority
    parameters: int
    step: int
    total_steps: int | None  # of its schedule. None: that has no end
    tokens: int
    total_tokens: int | None
    loss: float | None
    val_loss: float | None
    test_loss: float | None
    tokens_per_second: float | None
    seconds_left: float | None  # until its end, a limit, or its sweep's next rung
    place: int | None
    expected_start: float | None
    attempts: int
    workers: list[Worker]
    created_at: float
    queued_at: float
    started_at: float | None
    finished_at: float | None
    kind: str = TRAINING
    sweep: str | None = None
    parent: str | None = None  # the run whose checkpoint it goes on from
    parent_step: int | None = None
    hub_url: str | None = None
    hub_step: int | None = None  # that is there; the run may have trained on since
    publishing: str | None = None  # what is under way, or why it failed
    last_step: int | None = None  # with `stop.steps` and `stop.tokens`. None: the run has no end
    planned_tokens: int | None = None  # up to that step
    warning: str | None = None  # what the service cannot do for it now
    request: Request | None = None  # what was asked of it, and is not done yet
    what_next: str | None = None  # None once it is over
    exit_code: int | None = None  # of a command that is over; 128 and the signal's number if one ended it
    until: float | None = None  # when the time of a running command or lease is up
    after: list[str] = field(default_factory=list)  # the runs that must end well before it starts
    start_at: float | None = None  # It does not start before this.
    borrowed_gpus: int = 0  # that a running run has beyond the least of its `resources.workers`
    workers_reason: str | None = None  # why a running run with a range of workers has no more of them
    seconds: float = 0.0  # on workers, so without its waits and pauses
    tags: list[str] = field(default_factory=list)
    note: str | None = None
    project: str | None = None
    hub_private: bool | None = None  # of `hub_url`, as the Hub last reported it
    hub_others: list[HubRepo] = field(default_factory=list)  # any other repository that got files
    hub_request: HubRequest | None = None  # the last
    has_diverged: bool = False  # also if it took all its steps, and so has succeeded
    expected_start_is_limit: bool = False  # It goes by a command's time limit, so it is the latest.
    seconds_left_is_limit: bool = False  # Only its time limit is known, so it may end sooner.
    is_redacted: bool = False  # it is somebody else's, so its data, command line and output are left out

    @property
    def hub_link(self) -> HubRepo | None:
        return HubRepo(self.hub_url, self.hub_private, self.hub_step) if self.hub_url else None

    def _cells(self) -> dict[str, str]:
        """What a notebook's table says of it."""
        return {
            "id": self.id,
            "name": self.name,
            "state": self.state.value,
            "step": f"{self.step:,}" + (f" of {self.last_step:,}" if self.last_step else ""),
            "loss": fmt.loss(self.loss),
            "val_loss": fmt.loss(self.val_loss),
            "time": fmt.duration(self.seconds),
        }

    def _repr_html_(self) -> str:
        more = {
            "parameters": fmt.count(self.parameters) if self.parameters else None,
            "tokens": fmt.count(self.tokens) if self.tokens else None,
            "project": self.project,
            "tags": ", ".join(self.tags),
            "reason": self.reason,
        }
        return html_tables.fields([*self._cells().items(), *more.items()])


class RunList(list[Run]):
    """A list that a notebook shows as a table."""

    def _repr_html_(self) -> str:
        if not self:
            return html_tables.paragraph("No runs.")
        rows = [run._cells() for run in self]
        return html_tables.table(list(rows[0]), [list(row.values()) for row in rows])


@dataclass(frozen=True, kw_only=True)
class RunDetail(Run):
    spec: dict[str, Any]
    history: list[Attempt] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    fast_paths: list[FastPath] = field(default_factory=list)  # empty until a worker has chosen
    peak_bytes: int | None = None  # the most that a worker held: of its GPU, or else of its host
    flops_per_step: float = 0.0
    holds_up: list[str] = field(default_factory=list)  # the runs that cannot start because it ended badly
    time: TimeSpent | None = None  # of a training run that 0.3.0 or a later release took in

    @property
    def has_ended(self) -> bool:
        """A cancelled command has its exit code and its last lines only once its processes are gone."""
        is_ending = self.kind in KEPT and any(attempt.ended_at is None for attempt in self.history)
        return self.state.is_final and not is_ending
