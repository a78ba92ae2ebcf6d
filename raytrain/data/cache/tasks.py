"""Where the cache's heavy work runs. The service passes Ray tasks; anything with futures will do."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

Submit = Callable[..., Future[Any]]


class Tasks:
    """Bounds the shards in flight, and with them the memory, however many entries are being built."""

    def __init__(self, submit: Submit, slots: int) -> None:
        self.submit = submit
        self.slots = slots
        self._in_flight = 0
        self._changed = threading.Condition()

    def take_slot(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._in_flight < self.slots)
            self._in_flight += 1

    def free_slot(self, _: object = None) -> None:
        with self._changed:
            self._in_flight -= 1
            self._changed.notify()
