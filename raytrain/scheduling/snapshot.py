"""What `plan` is given, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from raytrain.types.runs import Demand, Place, Priority, Slot
from raytrain.types.status import GpuProcess

RANKS = {Priority.LOW: 0, Priority.NORMAL: 1, Priority.HIGH: 2}


@dataclass(frozen=True, slots=True)
class Device:
    index: int
    kind: str = "GPU"
    memory_bytes: int | None = None  # unknown for a logical GPU
    foreign_bytes: int = 0  # held by processes that are not ours
    drained: bool = False
    capability: float | None = None
    fault: str | None = None  # why it is drained for good
    label: str = ""  # in its node's CUDA_VISIBLE_DEVICES
    others: tuple[GpuProcess, ...] = ()


@dataclass(frozen=True, slots=True)
class Node:
    id: str
    cpus: int
    devices: tuple[Device, ...] = ()
    drained: bool = False  # takes nothing, and its runs move
    closed: bool = False  # takes nothing for now, and its runs stay
    memory_bytes: int | None = None  # that runs can have; None is unknown, and holds up no run
    foreign_bytes: int = 0  # of that, what other programs hold
    host: str = ""


@dataclass(frozen=True, slots=True)
class Waiting:
    id: str
    user: str
    demand: Demand
    seconds: float  # its estimated run time
    queued_at: float
    priority: Priority = Priority.NORMAL
    not_before: float = 0.0
    avoid: tuple[str, ...] = ()  # nodes that it gets only if no other has room
    is_preemptible: bool = True  # otherwise `seconds` is a limit
    has_only_a_limit: bool = False  # Nothing is known of its length, but that `seconds` is the most.


@dataclass(frozen=True, slots=True)
class Elastic:
    """Of a running run that can use more workers than the least, with which it started."""

    demand: Demand  # at its least size
    sizes: tuple[int, ...]  # that it can have, from the least
    batch_size: int
    sized_at: float  # when it got the size that it has
    has_shrunk: bool = False  # to get there
    is_measured: bool = False  # at that size, and at its least
    borrowed: tuple[Slot, ...] = ()  # the slots that it holds beyond its least
    next_borrowed: tuple[Slot, ...] | None = None  # the same after the resize that is under way
    step_seconds: Mapping[Place, Mapping[int, float]] = field(default_factory=dict)  # by size
    failed_sizes: Mapping[Place, int] = field(default_factory=dict)  # the smallest


@dataclass(frozen=True, slots=True)
class Running:
    id: str
    user: str
    slots: tuple[Slot, ...]  # without any that it has borrowed as an elastic run
    started_at: float
    seconds_left: float
    priority: Priority = Priority.NORMAL
    parameters: int = 0  # stands for the cost of a checkpoint
    stopping: bool = False
    borrowed_from: str | None = None  # it runs in space reserved for that run
    was_overdue: bool = False
    is_preemptible: bool = True
    has_only_a_limit: bool = False
    # Of a command. Only the forecast uses it: reservations go by its limit, which is certain.
    measured_seconds_left: float | None = None
    elastic: Elastic | None = None

    @property
    def lent_slots(self) -> tuple[Slot, ...]:
        """Those that it has borrowed, and those on which its new ranks are starting."""
        if not self.elastic:
            return ()
        return tuple(dict.fromkeys((*self.elastic.borrowed, *(self.elastic.next_borrowed or ()))))


@dataclass(frozen=True, slots=True)
class UserShare:
    weight: float = 1.0
    usage: float = 0.0  # decayed GPU-seconds
    max_gpus: float | None = None
    max_running: int | None = None
    last_overdue_start: float = 0.0


@dataclass(frozen=True, slots=True)
class Policy:
    min_run_seconds: float = 30.0  # before a higher priority may preempt a run
    short_seconds: float = 900.0  # runs up to this long go first ...
    short_credit: float = 4 * 3600.0  # ... while their user is at most this many GPU-seconds ahead
    lend_seconds: float = 600.0  # a reservation further off than this lends its idle space
    overdue_seconds: float = 12 * 3600.0

    @property
    def leaving_seconds(self) -> float:
        """A run this close to its end is waited for, not preempted."""
        return self.min_run_seconds / 3

    @property
    def fair_run_seconds(self) -> float:
        """Before a user below their share may preempt a run."""
        return 30 * self.min_run_seconds

    @property
    def overdue_run_seconds(self) -> float:
        """Before anything may preempt a run that started because it was overdue."""
        return 120 * self.min_run_seconds


@dataclass(frozen=True)
class Snapshot:
    nodes: Sequence[Node]
    waiting: Sequence[Waiting] = ()
    running: Sequence[Running] = ()
    users: Mapping[str, UserShare] = field(default_factory=dict)
    reserved: frozenset[str] = frozenset()  # the previous plan's
    policy: Policy = Policy()

    def user(self, name: str) -> UserShare:
        return self.users.get(name, _DEFAULT_USER)


_DEFAULT_USER = UserShare()


class Start(NamedTuple):
    run: str
    slots: tuple[Slot, ...]
    borrowed_from: str | None = None
    was_overdue: bool = False


class Preemption(NamedTuple):
    run: str
    reason: str


class Resize(NamedTuple):
    """It replaces any resize of that run which is under way."""

    run: str
    slots: tuple[Slot, ...]  # all that it is to have
    reason: str


# A cycle makes one of these for each waiting run. Structs are quick to make, and cost the collector nothing.
class Wait(Struct, frozen=True, gc=False):
    run: str
    place: int
    reason: str
    expected_start: float | None
    is_limit: bool = False  # That start goes by a time limit, so it is the latest.


class ResourceBundle(NamedTuple):
    """One thing that the autoscaler must make room for."""

    cpus: int
    gpus: int
    gpu_type: str | None = None
    memory_bytes: int = 0


@dataclass(frozen=True)
class Plan:
    starts: list[Start]
    preemptions: list[Preemption]
    waits: list[Wait]
    demand: list[ResourceBundle]  # all that the cluster should hold; empty when nothing waits for room
    reserved: frozenset[str]  # gangs that keep their reservation until they start
    resizes: list[Resize] = field(default_factory=list)
    size_reasons: Mapping[str, str] = field(default_factory=dict)  # why each elastic run has no more workers
