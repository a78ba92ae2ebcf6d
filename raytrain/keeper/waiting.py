"""Lets many keepers wait for their turn in little memory.

Of an account's waiting keepers, only the leader, which holds a lock, stays a Python process. It polls the
service for all of them. Each of the others execs a shell that sleeps until it gets that lock or a signal,
and then execs the keeper again. So a keeper stays the process that its submitter started, with its limits,
groups and cgroup, and when the leader ends or is killed, the lock wakes its successor.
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
from raytrain.keeper.agent import SERVICE_TIMEOUT_SECONDS
from raytrain.keeper.channels import HttpChannel, Refused
from raytrain.types.commands import Keeper, Turns, WaitingKeepers
from raytrain.utils.backoff import pauses
from raytrain.utils.processes import process_state

# SIGURG is ignored by default, so it does no harm before the shell's trap is set or after its exec.
WAKE_SIGNAL = signal.SIGURG
WAKE_AGAIN_SECONDS = 0.1

# The handover stays open as stdin and the lock as stdout, through both execs. In a sweep, stdout is at first
# a pipe, and replacing it lets the next member's keeper start.
_HANDOVER_FD = 0
_LOCK_FD = 1
# $0 is the path of flock, and "$@" is the keeper's command line. The signal interrupts the first `wait`.
_SLEEP_SCRIPT = 'trap : URG; "$0" 1 & wait $! || kill $!; wait; exec "$@"'


class Sleeper(NamedTuple):
    """A sleeping keeper. Joined by dots, the fields name an empty file that exists while it sleeps."""

    run_id: str
    keeper_id: str
    pid: str
    start_ticks: str


class WaitingRoom:
    def __init__(self, keeper: Keeper, handover: Handover, channel: HttpChannel) -> None:
        self._keeper = keeper
        self._handover = handover
        self._channel = channel
        pid, start_ticks = keeper.process
        self._own_entry = Sleeper(handover.run, keeper.id, str(pid), str(start_ticks))
        # Keepers share a room if they can signal each other, and get the same answers from the service.
        room = (os.getuid(), keeper.space, handover.home_id, handover.home, handover.url, handover.token)
        room_name = hashlib.sha256(ascii(room).encode()).hexdigest()[:16]
        self._folder = state_folder() / "waiting" / room_name

    def wait(self) -> bool:
        """Waits until the service has a grant or a dismissal for this keeper.

        Returns False if the service never came back. A keeper that goes to sleep does not return: it starts
        again from `main` when it is woken.
        """
        try:
            self._file_of(self._own_entry).unlink(missing_ok=True)
            # The leader polls for all even if its own wait is over. Otherwise each would wake only the next.
            if self._try_to_become_leader():
                return self._poll_for_all()
            if not self._is_own_wait_over(self._ask_for_turns([self._own_entry])):
                self._sleep()
            return True
        except (OSError, Refused):  # The keeper then polls for itself, as a lease does.
            return True
        finally:
            _move_fd(os.open(os.devnull, os.O_WRONLY), to=_LOCK_FD)  # This releases the lock.

    def _ask_for_turns(self, entries: list[Sleeper]) -> Turns | None:
        return self._channel.turns(WaitingKeepers([(entry.run_id, entry.keeper_id) for entry in entries]))

    def _is_own_wait_over(self, turns: Turns | None) -> bool:
        return turns is not None and self._keeper.id in (*turns.due, *turns.over)

    def _file_of(self, sleeper: Sleeper) -> Path:
        return self._folder / ".".join(sleeper)

    def _try_to_become_leader(self) -> bool:
        for folder in (state_folder(), self._folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(self._folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        if os.path.sameopenfile(lock, _LOCK_FD):  # This keeper has slept, and may hold the lock already.
            os.close(lock)
        else:
            _move_fd(lock, to=_LOCK_FD)
        try:
            fcntl.flock(_LOCK_FD, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _sleep(self) -> NoReturn:
        """Replaces this process with the sleeping shell."""
        flock = shutil.which("flock", path=os.defpath)
        if not flock:
            raise FileNotFoundError("flock")
        with tempfile.TemporaryFile(dir=self._folder) as file:
            file.write(self._handover.encode())
            file.seek(0)
            os.dup2(file.fileno(), _HANDOVER_FD)
        signal.signal(WAKE_SIGNAL, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [WAKE_SIGNAL])
        self._file_of(self._own_entry).touch()
        try:
            os.execv("/bin/sh", ["sh", "-c", _SLEEP_SCRIPT, flock, *keeper_command(self._keeper.id)])
        finally:  # This is reached only if the exec failed.
            self._file_of(self._own_entry).unlink()

    def _poll_for_all(self) -> bool:
        """The leader's loop. It wakes the sleepers that have a grant, and kills those whose run is over."""
        answered_at = time.monotonic()
        for pause in pauses(0.2):
            sleepers = {sleeper.keeper_id: sleeper for sleeper in self._sleepers()}
            turns = self._ask_for_turns([self._own_entry, *sleepers.values()])
            if turns is None:
                if time.monotonic() > answered_at + SERVICE_TIMEOUT_SECONDS:
                    break
                time.sleep(pause)
                continue

            answered_at = time.monotonic()
            for keeper_id in sleepers.keys() & turns.due:
                self._wake(sleepers[keeper_id])
            for keeper_id in sleepers.keys() & turns.over:
                self._kill(sleepers[keeper_id])
            if self._is_own_wait_over(turns):
                return True
            time.sleep(WAKE_AGAIN_SECONDS if turns.due else 0)

        for sleeper in self._sleepers():
            self._kill(sleeper)
        return False

    def _sleepers(self) -> list[Sleeper]:
        sleepers = []
        for path in self._folder.iterdir():
            fields = path.name.split(".")
            if len(fields) != len(Sleeper._fields):
                continue
            sleeper = Sleeper(*fields)
            if sleeper.pid.isdecimal() and sleeper.start_ticks.isdecimal():
                sleepers.append(sleeper)
        return sleepers

    def _is_alive(self, sleeper: Sleeper) -> bool:
        process = (int(sleeper.pid), int(sleeper.start_ticks))
        return process_state(self._keeper.space, process) != "gone"

    def _wake(self, sleeper: Sleeper) -> None:
        if self._is_alive(sleeper):
            with suppress(ProcessLookupError):
                os.kill(int(sleeper.pid), WAKE_SIGNAL)
        else:
            self._file_of(sleeper).unlink(missing_ok=True)

    def _kill(self, sleeper: Sleeper) -> None:
        """If sleepers were woken to exit, cancelling a thousand runs would start a thousand Pythons."""
        if self._is_alive(sleeper):
            with suppress(ProcessLookupError):
                os.killpg(int(sleeper.pid), signal.SIGKILL)
        self._file_of(sleeper).unlink(missing_ok=True)


def _move_fd(descriptor: int, *, to: int) -> None:
    os.dup2(descriptor, to)
    os.close(descriptor)
