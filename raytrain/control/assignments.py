"""What a worker is given, and what it answers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from raytrain.home import Home
from raytrain.store.attempts import AttemptId
from raytrain.types.fast_paths import ProofTerms
from raytrain.types.runs import Outcome, Slot

CLEAN_OUTCOMES = (Outcome.FINISHED, Outcome.STOPPED, Outcome.YIELDED)


@dataclass(frozen=True)
class Launch:
    """What a job's kind says about one attempt."""

    runner: str  # MODULE:FUNCTION. Each worker calls it with the assignment, its slot and its rank
    spec: dict[str, Any]
    data_plan: str = ""
    affinity: str = ""  # a warm worker that has had the same is preferred, for its compiled code
    code: str | None = None  # the hash of the user's own, which takes a process that nobody else gets
    may_share_process: bool = False  # with others of the same affinity, on the same device
    proof: ProofTerms | None = None  # None: its fast paths are not proved
    has_paths_to_choose: bool = False  # If so, it can use a proof of its shape that is under way.


@dataclass(frozen=True, kw_only=True)
class Assignment:
    attempt: AttemptId
    launch: Launch
    slots: tuple[Slot, ...]
    home: Home
    home_node: str  # only there are the home's files within reach
    cache_budget_bytes: int
    group_tag: int
    shares_process: bool = False


@dataclass(frozen=True)
class Part:
    """What one rank of a gang is to do."""

    assignment: Assignment
    rank: int
    # Where the ranks meet. With None, the rank only rehearses while the attempt trains elsewhere.
    rendezvous: str | None
    shares_its_gpu: bool = False  # in a rehearsal, with a rank of that attempt


@dataclass(frozen=True)
class EarlyProof:
    """For an idle worker: the proof that a run will need once its data is ready."""

    spec: dict[str, Any]
    slot: Slot  # that the run would get. Nobody is granted it yet.
    terms: ProofTerms
    affinity: str


class Ending(NamedTuple):
    outcome: Outcome
    detail: str | None = None
    was_killed_for_memory: bool = False
    full_node: str | None = None  # whose own disk is full, if it is not the service's
    # The step itself went wrong. A fast path may be at fault, and the worker's process may be spoilt.
    is_step_fault: bool = False
    unusable_gpu: tuple[str, int] | None = None  # a node and a device
    has_hung: bool = False
