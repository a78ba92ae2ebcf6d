"""How long to wait before trying again after a failure, and between two polls."""

import time
from collections.abc import Iterator

LONGEST_POLL_SECONDS = 1.0


class RetrySchedule:
    """The delay before each retry, in seconds. Its length is the number of retries.

    A schedule has no state. The caller counts its retries, so it can store the count across a restart.
    """

    def __init__(self, *delays: float) -> None:
        self.delays = delays

    def __len__(self) -> int:
        return len(self.delays)

    def next_delay(self, retries_made: int) -> float | None:
        """Returns the seconds to wait before the next retry, or None if it is time to give up."""
        if retries_made >= len(self.delays):
            return None
        return self.delays[retries_made]


def pauses(shortest: float) -> Iterator[float]:
    """Yields the pauses between polls, for ever. Each is a tenth of the time waited so far.

    A short wait then ends promptly, and a long one takes little CPU time from the training.
    """
    began = time.monotonic()
    while True:
        waited = time.monotonic() - began
        yield min(LONGEST_POLL_SECONDS, max(shortest, waited / 10))
