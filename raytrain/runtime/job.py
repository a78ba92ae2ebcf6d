"""What a worker is given, and what it answers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from raytrain.home import Home
from raytrain.runs import Outcome, Slot
from raytrain.store.attempts import AttemptId


@dataclass(frozen=True)
class Job:
    attempt: AttemptId
    spec: dict[str, Any]
    data_plan: str
    slots: tuple[Slot, ...]
    home: Home
    home_node: str  # only there are the home's files within reach
    cache_budget_bytes: int
    group_mark: int
    shares_process: bool = False  # other runs of its shape may train beside it, in the same worker


class Ending(NamedTuple):
    outcome: Outcome
    detail: str | None = None
    was_killed_for_memory: bool = False
    full_node: str | None = None  # whose own disk is full, if it is not the service's
