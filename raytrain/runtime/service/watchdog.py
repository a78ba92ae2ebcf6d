"""Kills the process of a loop that has stalled. The supervisor then starts it again, as after any death."""

import logging
import math
import time
from contextlib import suppress

import psutil

from raytrain.control.upkeep.health import LOOPS, SUPERVISOR, Heartbeat
from raytrain.home import Home

log = logging.getLogger(__name__)

OWN_GAP_SECONDS = 5.0


class Watchdog:
    def __init__(self, home: Home) -> None:
        self.heartbeats = {loop: Heartbeat(home, loop) for loop in LOOPS}
        self._looked_at = self._awake_since = -math.inf
        for heartbeat in self.heartbeats.values():
            heartbeat.note_ended()
        self.heartbeats[SUPERVISOR].note_starting()

    def kill_stalled(self) -> list[str]:
        """Returns their names."""
        now, stalled = time.monotonic(), []
        if now > self._looked_at + OWN_GAP_SECONDS:  # the whole machine may have stood still
            self._awake_since = now
        self._looked_at = now
        self.heartbeats[SUPERVISOR].beat()
        for loop, heartbeat in self.heartbeats.items():
            pulse = heartbeat.read()
            if loop != SUPERVISOR and 0 < pulse.allowed_seconds < now - max(pulse.at, self._awake_since):
                log.warning("the %s has stalled for %.0f s, and is restarted", loop, now - pulse.at)
                with suppress(psutil.Error):
                    if (
                        pulse.pid
                        and abs((process := psutil.Process(pulse.pid)).create_time() - pulse.born_at) < 1
                    ):
                        process.kill()
                heartbeat.note_restart()
                heartbeat.note_starting()
                stalled.append(loop)
        return stalled
