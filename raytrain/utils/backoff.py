"""How often to ask again. On a small machine, every poll is taken from the training."""

import time
from collections.abc import Iterator

LONGEST_SECONDS = 1.0


def pauses(shortest: float) -> Iterator[float]:
    """A tenth of the time so far: a short wait ends promptly, and a long one costs little."""
    began = time.monotonic()
    while True:
        yield min(LONGEST_SECONDS, max(shortest, (time.monotonic() - began) / 10))
