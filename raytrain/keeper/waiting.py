"""Waiting for a turn in little memory.

Of an account's waiting keepers, only the one that holds a lock stays a Python process. It asks the service
for all of them. Each of the others turns itself into a shell that waits for that lock or for a signal, and
then turns back. So a keeper stays the process that its submitter started, with its limits, groups and cgroup,
and when the one that asks ends or is killed, the lock wakes its successor.
"""

import fcntl
import hashlib
import os
import shutil
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from raytrain.handover import Handover, keeper_command, state_folder
from raytrain.keeper.agent import PATIENCE_SECONDS
from raytrain.keeper.channels import HttpChannel, Refused
from raytrain.types.commands import Keeper, Turns, WaitingKeepers
from raytrain.utils.backoff import pauses
from raytrain.utils.processes import fate_of

WAKE = signal.SIGURG  # It is ignored by default, so it does no harm before the trap is set or after the exec.
WAKE_AGAIN_SECONDS = 0.1
# The handover stays open as stdin and the lock as stdout, through both execs. $0 is flock.
_STDIN, _LOCK = 0, 1
_SLEEP = 'trap : URG; "$0" 1 & wait $! || kill $!; wait; exec "$@"'


class Sleeper(NamedTuple):
    """The name of an empty file, which is there for as long as it sleeps."""

    run: str
    keeper: str
    pid: str
    start: str


class WaitingRoom:
    def __init__(self, keeper: Keeper, handover: Handover, line: HttpChannel) -> None:
        self._keeper = keeper
        self._handover = handover
        self._line = line
        self._own = Sleeper(handover.run, keeper.id, *map(str, keeper.process))
        # Those who share a room can signal each other, and get the same answers from the service.
        shared = (os.getuid(), keeper.space, handover.home_id, handover.home, handover.url, handover.token)
        self._folder = state_folder() / "waiting" / hashlib.sha256(ascii(shared).encode()).hexdigest()[:16]

    def wait(self) -> bool:
        """Until the service has a grant or a dismissal for this keeper. False if it stayed away for good."""
        try:
            self._file_of(self._own).unlink(missing_ok=True)
            # With the lock it asks for all, even if its own wait is over, or each would wake only the next.
            if self._take_the_lock():
                return self._ask_for_all()
            if not self._is_called(self._line.turns(WaitingKeepers([self._own[:2]]))):
                self._sleep()
            return True
        except (OSError, Refused):  # The keeper then asks for itself, as a lease does.
            return True
        finally:
            _put_at(_LOCK, os.open(os.devnull, os.O_WRONLY))

    def _is_called(self, turns: Turns | None) -> bool:
        return turns is not None and self._keeper.id in (*turns.due, *turns.over)

    def _file_of(self, sleeper: Sleeper) -> Path:
        return self._folder / ".".join(sleeper)

    def _take_the_lock(self) -> bool:
        for folder in (state_folder(), self._folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(self._folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        if os.path.sameopenfile(lock, _LOCK):  # It has slept, and may hold the lock already.
            os.close(lock)
        else:
            _put_at(_LOCK, lock)
        try:
            fcntl.flock(_LOCK, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _sleep(self) -> NoReturn:
        flock = shutil.which("flock", path=os.defpath)
        if not flock:
            raise FileNotFoundError("flock")
        with tempfile.TemporaryFile(dir=self._folder) as file:
            file.write(self._handover.encode())
            file.seek(0)
            os.dup2(file.fileno(), _STDIN)
        signal.signal(WAKE, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [WAKE])
        self._file_of(self._own).touch()
        try:
            os.execv("/bin/sh", ["sh", "-c", _SLEEP, flock, *keeper_command(self._keeper.id)])
        finally:
            self._file_of(self._own).unlink()

    def _ask_for_all(self) -> bool:
        heard_at = time.monotonic()
        for pause in pauses(0.2):
            sleepers = {each.keeper: each for each in self._sleepers()}
            turns = self._line.turns(WaitingKeepers([each[:2] for each in (self._own, *sleepers.values())]))
            if turns is None:
                if time.monotonic() > heard_at + PATIENCE_SECONDS:
                    break
                time.sleep(pause)
                continue
            heard_at = time.monotonic()
            for keeper_id in sleepers.keys() & turns.due:
                self._wake(sleepers[keeper_id])
            for keeper_id in sleepers.keys() & turns.over:
                self._end(sleepers[keeper_id])
            if self._is_called(turns):
                return True
            time.sleep(WAKE_AGAIN_SECONDS if turns.due else 0)
        for sleeper in self._sleepers():
            self._end(sleeper)
        return False

    def _sleepers(self) -> list[Sleeper]:
        names = [path.name.split(".") for path in self._folder.iterdir()]
        return [Sleeper(*parts) for parts in names if len(parts) == 4 and all(map(str.isdecimal, parts[2:]))]

    def _lives(self, sleeper: Sleeper) -> bool:
        return fate_of(self._keeper.space, (int(sleeper.pid), int(sleeper.start))) != "gone"

    def _wake(self, sleeper: Sleeper) -> None:
        if self._lives(sleeper):
            with suppress(ProcessLookupError):
                os.kill(int(sleeper.pid), WAKE)
        else:
            self._file_of(sleeper).unlink(missing_ok=True)

    def _end(self, sleeper: Sleeper) -> None:
        """It is not woken for that, or cancelling a thousand runs would start a thousand Pythons."""
        if self._lives(sleeper):
            with suppress(ProcessLookupError):
                os.killpg(int(sleeper.pid), signal.SIGKILL)
        self._file_of(sleeper).unlink(missing_ok=True)


def _put_at(number: int, descriptor: int) -> None:
    os.dup2(descriptor, number)
    os.close(descriptor)
