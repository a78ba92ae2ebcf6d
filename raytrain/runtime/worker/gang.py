"""A gang: several data-parallel ranks under Ray Train. A warm worker leads it, and hands them their parts.

The ranks outlast an attempt that yields. So a run shrinks within its gang, in processes that have its code
compiled, and grows into a second gang, which has started while the first one trained.
"""

import ipaddress
import os
import secrets
import socket
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import ray

from raytrain.control.assignments import CLEAN_OUTCOMES, Assignment, Ending, Part
from raytrain.runtime import actors
from raytrain.runtime.actors import cause_of_death
from raytrain.store.attempts import AttemptId, StaleAttempt
from raytrain.types.runs import Outcome, Slot, Worker
from raytrain.utils.scratch import scratch_folder
from raytrain.utils.threads import in_thread

# A rank asks again after this, so that many ranks do not take all of the leader's threads.
POLL_SECONDS = 1.0


class _Rank(NamedTuple):
    actor: Any
    worker: Worker


class Gang:
    """Each rank keeps one of the slots for as long as it lives, and is known by that slot's index."""

    def __init__(self, assignment: Assignment) -> None:
        self.id = secrets.token_hex(8)
        self.attempt = assignment.attempt  # the last that it worked for
        self.slots = assignment.slots
        self._changed = threading.Condition()
        self._ranks: dict[int, _Rank] = {}
        self._dismissed: set[int] = set()
        self._parts: dict[int, Part] = {}  # that are handed out, and have not ended
        self._endings: dict[int, Ending] = {}
        self._folder: Path | None = None
        self._cause_of_end: str | None = None

    @property
    def is_over(self) -> bool:
        return self._cause_of_end is not None

    def start(self, group_tag: int) -> None:
        in_thread(self._run_under_ray_train, group_tag, ray.get_runtime_context().current_actor)

    def _run_under_ray_train(self, group_tag: int, leader: Any) -> None:
        cause = "a worker ended without a word"
        try:
            from raytrain.runtime.worker.gang_rank import run_ranks  # Ray Train is slow to import.

            with scratch_folder() as self._folder:
                run_ranks(self.id, self.slots, group_tag, leader, self._folder)
        except Exception as error:
            failures = getattr(error, "worker_failures", None) or {0: error}
            cause = cause_of_death(next(iter(failures.values())))
        with self._changed:
            self._cause_of_end = cause
            self._changed.notify_all()

    # What the leader does

    def can_take(self, slots: Sequence[Slot]) -> bool:
        with self._changed:
            staying = Counter(self.slots[index] for index in self._ranks.keys() - self._dismissed)
            return not self.is_over and not self._parts and Counter(slots) <= staying

    def wait_for_ranks(self) -> list[Worker]:
        """Returns once all have started, or the gang is over."""
        with self._changed:
            self._changed.wait_for(lambda: self.is_over or len(self._ranks) == len(self.slots))
            return [rank.worker for rank in self._ranks.values()]

    def rehearse(self, assignment: Assignment, busy_slots: Sequence[Slot]) -> Ending:
        parts = {
            rank: Part(assignment, rank, rendezvous=None, shares_its_gpu=slot in busy_slots)
            for rank, slot in enumerate(self.slots)
        }
        ending = self._perform(parts, needs_all=True)
        was_dismissed = len(self._dismissed) == len(self.slots)
        return Ending(Outcome.CANCELLED) if was_dismissed else ending

    def train(self, assignment: Assignment) -> Ending:
        """The ranks that have no slot in the attempt leave the gang."""
        self.wait_for_ranks()
        with self._changed:
            indexes = self._indexes_of(assignment.slots)
            self._dismissed |= set(range(len(self.slots))) - set(indexes)
        rendezvous = self._rendezvous(assignment)
        parts = {index: Part(assignment, rank, rendezvous) for rank, index in enumerate(indexes)}
        return self._perform(parts, needs_all=False)

    def _indexes_of(self, slots: Sequence[Slot]) -> list[int]:
        """The slots of a node's cores are equal, and each needs a rank of its own."""
        free = sorted(range(len(self.slots)), key=self._dismissed.__contains__)
        indexes = []
        for slot in slots:
            indexes.append(next(index for index in free if self.slots[index] == slot))
            free.remove(indexes[-1])
        return indexes

    def dismiss(self) -> None:
        """Ranks that are at work are killed, and Ray Train then ends the others."""
        with self._changed:
            self._dismissed = set(range(len(self.slots)))
            busy = [self._ranks[index] for index in self._parts if index in self._ranks and not self.is_over]
            self._changed.notify_all()
        for rank in busy:
            ray.kill(rank.actor)

    def wait_until_over(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.is_over)

    def _perform(self, parts: Mapping[int, Part], *, needs_all: bool) -> Ending:
        """Only the first rank knows that a checkpoint is written, so in training its word is enough."""
        with self._changed:
            self._parts = dict(parts)
            self._endings = {}
            self._changed.notify_all()
            self._changed.wait_for(lambda: self.is_over or not self._parts)
            endings = dict(self._endings)
        faults = [ending for ending in endings.values() if ending.outcome not in CLEAN_OUTCOMES]
        if faults:
            return min(faults, key=_may_be_a_consequence)
        first = next(iter(parts))
        if first in endings and (len(endings) == len(parts) or not needs_all):
            return endings[first]
        return Ending(Outcome.LOST, self._cause_of_end)

    def _rendezvous(self, assignment: Assignment) -> str:
        """Where the ranks meet. The first of them is on the leader's node."""
        own = ray.util.get_node_ip_address()
        if len({slot.node for slot in assignment.slots}) == 1 or ipaddress.ip_address(own).is_loopback:
            return f"file://{self._folder}/rendezvous-{assignment.attempt.number}"
        is_ipv6 = ":" in own
        with socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET) as probe:
            probe.bind((own, 0))
            free_port = probe.getsockname()[1]
        return f"tcp://[{own}]:{free_port}" if is_ipv6 else f"tcp://{own}:{free_port}"

    # What the ranks call, through the leader's actor

    def join(self, actor: Any, node: str, pid: int) -> int:
        """Ray Train decides where each rank starts, so each takes one of its own node's slots."""
        with self._changed:
            index = next(i for i, slot in enumerate(self.slots) if slot.node == node and i not in self._ranks)
            self._ranks[index] = _Rank(actor, Worker(node, pid, f"gpu:{self.slots[index].device}"))
            self._changed.notify_all()
            return index

    def next_part(self, index: int) -> Part | bool:
        """Without a part for that rank, it returns whether the rank is to ask again."""
        with self._changed:
            self._changed.wait_for(lambda: index in self._parts or index in self._dismissed, POLL_SECONDS)
            return index not in self._dismissed and self._parts.get(index, True)

    def note_ending(self, index: int, ending: Ending) -> None:
        with self._changed:
            self._endings[index] = ending
            del self._parts[index]
            self._changed.notify_all()


def _may_be_a_consequence(ending: Ending) -> bool:
    """One rank's fault breaks the others' connections, and those errors say nothing about the cause."""
    return ending.outcome is Outcome.LOST and not ending.unusable_gpu


class Gangs:
    """Those that one worker leads: the one that trains, and the standby that its run is to grow into."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._by_id: dict[str, Gang] = {}  # also those that are dismissed, while their ranks may still call
        self._current: Gang | None = None
        self._standby: Gang | None = None

    def get(self, gang_id: str) -> Gang:
        return self._by_id[gang_id]

    def train(self, assignment: Assignment) -> Ending:
        """After an attempt that yields, the gang waits for the run's next attempt or for its dismissal."""
        with self._lock:
            ready = [
                each for each in (self._current, self._standby) if each and each.can_take(assignment.slots)
            ]
            gang = ready[0] if ready else self._start(assignment)
            gang.attempt = assignment.attempt
            self.dismiss(lambda each: each is not gang)
            self._current = gang
            self._standby = None
        with suppress(StaleAttempt):  # Its ranks find that out too, and end it.
            _note_helpers(assignment.attempt, [])
        ending = gang.train(assignment)
        if ending.outcome is not Outcome.YIELDED:
            self.dismiss(lambda _: True)
            gang.wait_until_over()
        return ending

    def stand_by(self, assignment: Assignment, busy_slots: Sequence[Slot]) -> Ending:
        """Starts a gang on the assignment's slots, while its attempt trains on the busy ones.

        It yields once that gang is ready.
        """
        with self._lock:
            self.dismiss(lambda each: each is self._standby)
            gang = self._start(assignment)
            self._standby = gang
        try:
            _note_helpers(assignment.attempt, gang.wait_for_ranks())
        except StaleAttempt:  # Its GPUs may be another run's by now.
            gang.dismiss()
            return Ending(Outcome.CANCELLED)
        return gang.rehearse(assignment, busy_slots)

    def dismiss_standby(self, attempt: AttemptId, slots: Sequence[Slot] | None) -> None:
        """With slots, only if it is still the one on those: the calls to an actor may overtake each other."""
        self.dismiss(
            lambda each: each is self._standby and each.attempt == attempt and slots in (None, each.slots)
        )

    def dismiss(self, is_meant: Callable[[Gang], bool]) -> None:
        with self._lock:
            for gang in (self._current, self._standby):
                if gang and is_meant(gang):
                    gang.dismiss()

    def _start(self, assignment: Assignment) -> Gang:
        gang = Gang(assignment)
        self._by_id = {key: each for key, each in self._by_id.items() if not each.is_over} | {gang.id: gang}
        gang.start(assignment.group_tag)
        return gang


def _note_helpers(attempt: AttemptId, ranks: list[Worker]) -> None:
    """The GPU memory of these processes, and of this one, must not be taken for another program's."""
    from raytrain.runtime.recorder import connect_to_recorder

    connect_to_recorder().set_helpers(attempt, [Worker(actors.this_node(), os.getpid(), "cpu"), *ranks])
