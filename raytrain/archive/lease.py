"""One home at a time writes to an archive: the one that holds its lease.

The holder reads the lease before each entry and each removal. So one that was cut off or frozen, and has been
replaced meanwhile, stops before it does harm.
"""

import io
import secrets
import socket
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from raytrain.archive.object_store import ObjectStore
from raytrain.errors import Damage, Outage
from raytrain.home import Home
from raytrain.store import Store

LEASE_FILE = "raytrain-lease.json"
RENEW_SECONDS = 20.0
EXPIRY_SECONDS = 60.0


class ArchiveInUse(Outage):
    """Another home holds the lease, or has written what this one lacks."""


class LeaseHolder(msgspec.Struct, frozen=True):
    id: str  # drawn anew each time that the lease is taken, so a copy of a home does not share it for long
    hostname: str
    machine: str
    home: str
    renewed_at: float
    is_released: bool = False


def _this_machine() -> str:
    """Equal only where the same path is the same folder, which rules out a reboot and another container."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{Path('/proc/self/ns/mnt').stat().st_ino}"


class ArchiveLease:
    def __init__(self, home: Home, store: Store, objects: ObjectStore) -> None:
        self._home = home
        self._archiving = store.archiving
        self._objects = objects

    def holder(self) -> LeaseHolder | None:
        """None if nobody has taken it, or a write of it broke off."""
        try:
            return msgspec.json.decode(self._objects.read(LEASE_FILE), type=LeaseHolder)
        except (Damage, msgspec.DecodeError, UnicodeError):
            return None

    def is_ours(self, holder: LeaseHolder | None) -> bool:
        return holder is not None and holder.id == self._archiving.state().lease

    def require(self) -> None:
        if not self.is_ours(self.holder()):
            raise ArchiveInUse(f"another home has taken over the archive {self._objects.url}")

    def require_free(self, holder: LeaseHolder | None) -> None:
        if holder and self._may_be_alive(holder):
            raise ArchiveInUse(
                f"the archive {self._objects.url} is in use by the service of {holder.home} on "
                f"{holder.hostname}. Stop that with `raytrain down`, or give this home another archive"
            )

    def wait_until_free(self, tell: Callable[[str], None]) -> None:
        """A holder on another machine shows that it is alive by renewing, and is given the time to."""
        holder = self.holder()
        if not holder or holder.machine == _this_machine() or not self._may_be_alive(holder):
            self.require_free(holder)
            return
        tell(
            f"The service on {holder.hostname} has not given the archive back. Waiting to see if it is alive."
        )
        # The deadline does not rest on the other machine's clock, which may be ahead.
        deadline = time.monotonic() + EXPIRY_SECONDS
        while self._may_be_alive(holder) and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 20)
            current = self.holder()
            if current and current != holder:
                self.require_free(current)
                return

    def take(self) -> None:
        self._archiving.change_state(lease=secrets.token_hex(8))
        self._write(is_released=False)
        self.require()

    def renew(self) -> None:
        if self.is_ours(self.holder()):
            self._write(is_released=False)

    def release(self) -> None:
        if self.is_ours(self.holder()):
            self._write(is_released=True)

    def _may_be_alive(self, holder: LeaseHolder) -> bool:
        if holder.is_released:
            return False
        if self.is_ours(holder) and (holder.hostname, holder.home) == (
            socket.gethostname(),
            str(self._home.root),
        ):
            return False
        if holder.machine == _this_machine():
            theirs = Home(Path(holder.home))
            try:
                return theirs != self._home and theirs.running_service() is not None
            except PermissionError:  # It is another account's, so only its renewals tell.
                pass
        return time.time() < holder.renewed_at + EXPIRY_SECONDS

    def _write(self, *, is_released: bool) -> None:
        holder = LeaseHolder(
            id=str(self._archiving.state().lease),
            hostname=socket.gethostname(),
            machine=_this_machine(),
            home=str(self._home.root),
            renewed_at=time.time(),
            is_released=is_released,
        )
        self._objects.put(LEASE_FILE, io.BytesIO(msgspec.json.encode(holder)))
