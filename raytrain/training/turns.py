"""Runs that share a process take turns at the host, several steps at a time.

They could leave that to the GIL, but it changes hands at every operator, and waking another thread costs
more than a graphed step does.
"""

import threading
from typing import Self

MAX_STEPS = 16  # in one turn

_turn = threading.Lock()
_next_in_line = threading.Lock()  # Its holder is next, so a run cannot take the turn back at once.


class Turn:
    """One run's side. It must give way before anything that may wait, or its neighbours would wait too."""

    def __init__(self, is_needed: bool) -> None:
        self._is_needed = is_needed
        self._is_held = False
        self._steps = 0  # in this turn

    def take(self) -> None:
        if self._is_needed and not self._is_held:
            with _next_in_line:
                _turn.acquire()
            self._is_held = True
            self._steps = 0

    def take_for_a_step(self) -> None:
        if self._steps >= MAX_STEPS:
            self.give_way()
        self.take()
        self._steps += 1

    def give_way(self) -> None:
        if self._is_held:
            self._is_held = False
            _turn.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.give_way()
