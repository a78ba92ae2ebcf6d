"""Each of the service's loops shows that it is alive, in a file: the store's lock may be what hangs.

A file has a fixed size and is written in place, so a full disk stops no heartbeat.
"""

import os
import struct
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from raytrain.home import Home
from raytrain.types.status import LoopHealth
from raytrain.utils import formatting as fmt

SUPERVISOR, API, SCHEDULER, RECORDER, TOKEN_CACHE = (
    "supervisor",
    "api",
    "scheduler",
    "recorder",
    "token-cache",
)
ARCHIVE, PUBLISHER = "archive-uploader", "publisher"
LOOPS = (SUPERVISOR, API, SCHEDULER, RECORDER, TOKEN_CACHE, ARCHIVE, PUBLISHER)

STALL_SECONDS = 20.0  # of silence, after which a loop is restarted. It is reported after half of that
START_SECONDS = 180.0
TRANSFER_SECONDS, SLOWEST_BYTES_PER_SECOND = 300.0, 10**5  # for a call that has timeouts of its own
NEWS_SECONDS = 900.0  # for which a restart is told
_BEAT, _RESTARTS = struct.Struct("<qddd"), struct.Struct("<qd")


def seconds_to_send(size: int) -> float:
    return TRANSFER_SECONDS + size / SLOWEST_BYTES_PER_SECOND


class Pulse(NamedTuple):
    pid: int = 0  # 0 while it starts
    born_at: float = 0.0  # of that process
    at: float = 0.0  # on the monotonic clock
    allowed_seconds: float = 0.0  # until the next beat; 0 if the loop is not in use
    restarts: int = 0  # after a stall
    restarted_at: float = 0.0


class Heartbeat:
    def __init__(self, home: Home, loop: str) -> None:
        self._path = home.heartbeats / loop
        self._process = os.getpid(), psutil.Process().create_time()
        self._last = 0.0, 0.0

    def beat(self, allowed_seconds: float = STALL_SECONDS) -> None:
        """It is cheap enough for any loop: it writes once a second at most."""
        if (now := time.monotonic()) > self._last[0] + 1 or allowed_seconds != self._last[1]:
            self._last = now, allowed_seconds
            self._write(0, _BEAT.pack(*self._process, now, allowed_seconds))

    def beat_before_sending(self, size: int) -> None:
        self.beat(seconds_to_send(size))

    def note_starting(self) -> None:
        self._write(0, _BEAT.pack(0, 0, time.monotonic(), START_SECONDS))

    def note_ended(self) -> None:
        self._write(0, bytes(_BEAT.size))

    def note_restart(self) -> None:
        self._write(_BEAT.size, _RESTARTS.pack(self.read().restarts + 1, time.time()))

    def read(self) -> Pulse:
        with suppress(FileNotFoundError):
            content = self._path.read_bytes().ljust(_BEAT.size + _RESTARTS.size, b"\0")
            return Pulse(*_BEAT.unpack_from(content), *_RESTARTS.unpack_from(content, _BEAT.size))
        return Pulse()

    def _write(self, offset: int, content: bytes) -> None:
        with suppress(OSError):  # the loop itself matters more
            self._path.parent.mkdir(exist_ok=True)
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.pwrite(descriptor, content, offset)
            finally:
                os.close(descriptor)


def health_of_loops(home: Home) -> list[LoopHealth]:
    """Of those in use. None is while the service is down."""
    pulses = {loop: Heartbeat(home, loop).read() for loop in LOOPS} if home.running_service() else {}
    return [_health(loop, pulse) for loop, pulse in pulses.items() if pulse.allowed_seconds]


def _health(loop: str, pulse: Pulse) -> LoopHealth:
    silent = max(0.0, time.monotonic() - pulse.at)
    return LoopHealth(
        name=loop,
        state="stalled" if silent > pulse.allowed_seconds / 2 else "ok" if pulse.pid else "starting",
        silent_seconds=round(silent, 1),
        restarts=pulse.restarts,
        restarted_at=pulse.restarted_at or None,
    )


def warnings_about(loops: list[LoopHealth]) -> list[str]:
    warnings = []
    for loop in loops:
        if loop.state == "stalled":
            remedy = (
                "`raytrain down` and `up` restart it" if loop.name == SUPERVISOR else "it will be restarted"
            )
            warnings.append(
                f"the {loop.name} has been stalled for {fmt.duration(loop.silent_seconds)}; {remedy}"
            )
        elif loop.restarted_at and time.time() < loop.restarted_at + NEWS_SECONDS:
            warnings.append(f"the {loop.name} stalled, and was restarted {fmt.ago(loop.restarted_at)}")
    return warnings
