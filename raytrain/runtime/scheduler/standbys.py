"""Has a growing run's new ranks start while its old ones train, and then asks the run to yield."""

import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import ray

from raytrain.control.assignments import Assignment, Ending
from raytrain.control.fitting.sizes import Sizes
from raytrain.runtime.actors import cause_of_death
from raytrain.store import Store
from raytrain.store.attempts import AttemptId, OpenAttempt
from raytrain.types.runs import Outcome, Slot

READY_SECONDS = 600.0  # in which new ranks must have started, and compiled the run's step


class _Standby(NamedTuple):
    slots: tuple[Slot, ...]
    result_ref: Any  # Ray's reference to the `Ending` of its rehearsal.
    started_at: float


class Standbys:
    def __init__(self, store: Store, sizes: Sizes) -> None:
        self._store = store
        self._sizes = sizes
        self._starting: dict[AttemptId, _Standby] = {}

    def keep_only(self, attempts: Collection[AttemptId]) -> None:
        self._starting = {key: standby for key, standby in self._starting.items() if key in attempts}

    def follow(
        self, attempt: OpenAttempt, leader: Any, assignment_on: Callable[[tuple[Slot, ...]], Assignment]
    ) -> None:
        wanted = attempt.next_slots if attempt.is_current and not attempt.is_yielding else None
        standby = self._starting.get(attempt.id)
        if standby and standby.slots != wanted:
            self._dismiss(attempt, leader)
            standby = None
        if not wanted:
            return
        if not standby:
            result_ref = leader.stand_by.remote(assignment_on(wanted), attempt.slots)
            self._starting[attempt.id] = _Standby(wanted, result_ref, time.monotonic())
            return
        ending = _ending_of(standby)
        if ending and ending.outcome is Outcome.YIELDED:
            self._store.attempts.yield_to_resize(attempt.id)
            del self._starting[attempt.id]
        elif ending and ending.outcome is not Outcome.CANCELLED:  # Then its attempt is about to end.
            self._sizes.after_a_failed_start(attempt, wanted, ending)
            self._dismiss(attempt, leader)

    def _dismiss(self, attempt: OpenAttempt, leader: Any) -> None:
        leader.dismiss_standby.remote(attempt.id, self._starting.pop(attempt.id).slots)


def _ending_of(standby: _Standby) -> Ending | None:
    """None while it is starting, and once its leader has died, which ends the attempt itself."""
    ready, _ = ray.wait([standby.result_ref], timeout=0)
    if not ready:
        is_late = time.monotonic() > standby.started_at + READY_SECONDS
        return Ending(Outcome.LOST, f"it was not ready after {READY_SECONDS:.0f} s") if is_late else None
    try:
        ending: Ending = ray.get(standby.result_ref)
    except ray.exceptions.RayActorError:
        return None
    except ray.exceptions.RayError as error:
        return Ending(Outcome.LOST, cause_of_death(error))
    return ending
