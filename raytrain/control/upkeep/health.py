"""Heartbeats, by which each of the service's loops shows that it is alive.

They are files and not rows in the store, because the store's lock may be what hangs. A file has a fixed size
and is written in place, so a full disk stops no heartbeat.
"""

import os
import struct
import time
from contextlib import suppress
from typing import Literal, NamedTuple

import psutil

from raytrain.home import Home
from raytrain.types.status import LoopHealth
from raytrain.utils import formatting as fmt

SUPERVISOR = "supervisor"
API = "api"
SCHEDULER = "scheduler"
RECORDER = "recorder"
TOKEN_CACHE = "token-cache"
ARCHIVE = "archive-uploader"
PUBLISHER = "publisher"
LOOPS = (SUPERVISOR, API, SCHEDULER, RECORDER, TOKEN_CACHE, ARCHIVE, PUBLISHER)

STALL_SECONDS = 20.0  # A loop that is silent this long is restarted. It is reported after half of that.
START_SECONDS = 180.0
TRANSFER_SECONDS = 300.0  # This is generous, since a transfer has timeouts of its own.
SLOWEST_BYTES_PER_SECOND = 10**5
RESTART_WARNING_SECONDS = 900.0  # A restart is shown as a warning for this long.

# A heartbeat file holds the fields of a `Pulse`, in two parts that are written separately.
_BEAT = struct.Struct("<qddd")
_RESTARTS = struct.Struct("<qd")


def seconds_to_send(size: int) -> float:
    return TRANSFER_SECONDS + size / SLOWEST_BYTES_PER_SECOND


class Pulse(NamedTuple):
    pid: int = 0  # 0 while the loop starts
    born_at: float = 0.0  # when that process was created
    at: float = 0.0  # the last beat, on the monotonic clock
    allowed_seconds: float = 0.0  # until the next beat; 0 if the loop is not in use
    restarts: int = 0  # after a stall
    restarted_at: float = 0.0


class Heartbeat:
    def __init__(self, home: Home, loop: str) -> None:
        self._path = home.heartbeats / loop
        self._pid = os.getpid()
        self._born_at = psutil.Process().create_time()
        self._last_beat_at = 0.0
        self._last_allowed_seconds = 0.0

    def beat(self, allowed_seconds: float = STALL_SECONDS) -> None:
        """Cheap enough for any loop: it writes once a second at most, unless `allowed_seconds` changes."""
        now = time.monotonic()
        if now > self._last_beat_at + 1 or allowed_seconds != self._last_allowed_seconds:
            self._last_beat_at = now
            self._last_allowed_seconds = allowed_seconds
            self._write(0, _BEAT.pack(self._pid, self._born_at, now, allowed_seconds))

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
        with suppress(OSError):  # A heartbeat that cannot be written must not end its loop.
            self._path.parent.mkdir(exist_ok=True)
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.pwrite(descriptor, content, offset)
            finally:
                os.close(descriptor)


def health_of_loops(home: Home) -> list[LoopHealth]:
    """Returns the health of each loop that is in use. While the service is down, none is."""
    if not home.running_service():
        return []
    pulses = {loop: Heartbeat(home, loop).read() for loop in LOOPS}
    return [_health(loop, pulse) for loop, pulse in pulses.items() if pulse.allowed_seconds]


def _health(loop: str, pulse: Pulse) -> LoopHealth:
    silent_seconds = max(0.0, time.monotonic() - pulse.at)
    return LoopHealth(
        name=loop,
        state=_state_of(pulse, silent_seconds),
        silent_seconds=round(silent_seconds, 1),
        restarts=pulse.restarts,
        restarted_at=pulse.restarted_at or None,
    )


def _state_of(pulse: Pulse, silent_seconds: float) -> Literal["stalled", "ok", "starting"]:
    if silent_seconds > pulse.allowed_seconds / 2:
        return "stalled"
    return "ok" if pulse.pid else "starting"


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
        elif loop.restarted_at and time.time() < loop.restarted_at + RESTART_WARNING_SECONDS:
            warnings.append(f"the {loop.name} stalled, and was restarted {fmt.ago(loop.restarted_at)}")
    return warnings
