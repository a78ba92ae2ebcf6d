"""The metrics that a run's own code logs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import SupportsFloat

from raytrain.errors import BadInput
from raytrain.metrics import METRICS, Record

MAX_METRICS = 50
NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,63}")
# A process that runs custom code runs nothing else meanwhile.
_pending: dict[str, SupportsFloat] = {}


def log_metric(name: str, value: SupportsFloat) -> None:
    """From a factory's model, loss or optimizer. A logged step records the last value of each name."""
    if not NAME.fullmatch(name):
        raise BadInput(
            f"a metric's name has up to 64 letters, digits and _.- and begins with a letter: {name!r}"
        )
    if name in METRICS:
        raise BadInput(f'raytrain records "{name}" itself; give the metric another name')
    if name not in _pending and len(_pending) == MAX_METRICS:
        raise BadInput(f"a step has {MAX_METRICS} metrics of its own at most")
    # A tensor is read only at a logged step, since that waits for its device.
    _pending[name] = value.detach().clone() if hasattr(value, "detach") else float(value)


@contextmanager
def discarded() -> Iterator[None]:
    """What is logged meanwhile belongs to no step."""
    before = dict(_pending)
    try:
        yield
    finally:
        _pending.clear()
        _pending.update(before)


def take() -> Record:
    record: Record = {name: float(value) for name, value in _pending.items()}
    _pending.clear()
    return record
