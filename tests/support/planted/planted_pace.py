"""Slows the runs that only have to be under way, so that they leave the cores to the test.

`held` and `ENDLESS` in tests/support/service.py are the tests' side of this. No number of a run changes.
"""

import os
import threading
import time
from functools import wraps
from pathlib import Path

ENDLESS_STEPS = 5_000_000
PAUSE_SECONDS = 0.1

_attempt = threading.local()  # runs that share a process have a thread each


def _is_held(step):
    try:
        return step > int(Path(os.environ["PLANTED_HOLD"]).read_text())
    except FileNotFoundError:
        return False


def _wait_while_held(step):
    """A worker obeys a pause or a stop only between steps, so it must take one now and then.

    Each waits a fifth of the time that the attempt has been held. Fifty of them outlast any test.
    """
    if not _is_held(step):
        return
    now = time.monotonic()
    _attempt.held_since = _attempt.held_since or now
    until = now + max(PAUSE_SECONDS, (now - _attempt.held_since) / 5)
    while time.monotonic() < until and _is_held(step):
        time.sleep(PAUSE_SECONDS / 2)


def plant_in_the_loop(loop):
    train = loop.train

    @wraps(train)
    def train_and_note_the_spec(spec, *arguments, **options):
        _attempt.spec = spec
        _attempt.held_since = None
        return train(spec, *arguments, **options)

    loop.train = train_and_note_the_spec


def plant_in_the_step(module):
    take_step = module.Learner.step

    @wraps(take_step)
    def wait_and_take_step(self, step, *arguments, **options):
        if hasattr(_attempt, "spec"):  # a proof takes steps outside the loop
            if (_attempt.spec.train.steps or 0) >= ENDLESS_STEPS:
                time.sleep(PAUSE_SECONDS)
            else:
                _wait_while_held(step)
        return take_step(self, step, *arguments, **options)

    module.Learner.step = wait_and_take_step


def plant_in_the_records(module):
    """Logical GPUs share the tests' busy cores, so a second one's measured gain would be left to chance."""
    measure = module.RecordMaker._speeds

    def as_if_each_worker_had_a_gpu(self, *arguments):
        speeds = measure(self, *arguments)
        if self._spec.project == "scales":
            speeds["tokens_per_second"] = (
                self._spec.tokens_per_step * self._process_group.size / PAUSE_SECONDS
            )
        return speeds

    module.RecordMaker._speeds = as_if_each_worker_had_a_gpu


def plants():
    if "PLANTED_HOLD" not in os.environ:
        return {}
    return {
        "raytrain.training.loop": plant_in_the_loop,
        "raytrain.training.step": plant_in_the_step,
        "raytrain.training.records": plant_in_the_records,
    }
