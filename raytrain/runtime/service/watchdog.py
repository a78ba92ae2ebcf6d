"""Kills the process of a loop that has stalled. The supervisor then starts it again, as after any death."""

import logging
import math
import time
from contextlib import suppress

import psutil

from raytrain.control.upkeep.health import LOOPS, SUPERVISOR, Heartbeat, Pulse
from raytrain.home import Home

log = logging.getLogger(__name__)

# If two checks are this far apart, the whole machine may have been suspended, and no loop is to blame.
SUSPENSION_SECONDS = 5.0


class Watchdog:
    def __init__(self, home: Home) -> None:
        self.heartbeats = {loop: Heartbeat(home, loop) for loop in LOOPS}
        self._checked_at = -math.inf
        self._awake_since = -math.inf
        for heartbeat in self.heartbeats.values():
            heartbeat.note_ended()
        self.heartbeats[SUPERVISOR].note_starting()

    def kill_stalled(self) -> list[str]:
        """Returns the names of the loops that have stalled."""
        now = time.monotonic()
        if now > self._checked_at + SUSPENSION_SECONDS:
            self._awake_since = now
        self._checked_at = now
        self.heartbeats[SUPERVISOR].beat()

        stalled = []
        for loop, heartbeat in self.heartbeats.items():
            pulse = heartbeat.read()
            silent_seconds = now - max(pulse.at, self._awake_since)
            if loop != SUPERVISOR and 0 < pulse.allowed_seconds < silent_seconds:
                log.warning("the %s has stalled for %.0f s, and is restarted", loop, now - pulse.at)
                _kill_process_of(pulse)
                heartbeat.note_restart()
                heartbeat.note_starting()
                stalled.append(loop)
        return stalled


def _kill_process_of(pulse: Pulse) -> None:
    if not pulse.pid:  # The loop is still starting.
        return
    with suppress(psutil.Error):
        process = psutil.Process(pulse.pid)
        is_same_process = abs(process.create_time() - pulse.born_at) < 1  # The pid may have been reused.
        if is_same_process:
            process.kill()
