"""On a node: looks for a command's processes, and starts and hears the keeper of one that was sent."""

import io
import shutil
import tarfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from raytrain.handover import SERVICE_MARK, Handover, NewKeeper
from raytrain.runtime.service.environment import without_secrets
from raytrain.runtime.worker.written_files import WORK, Copy, note_as_sent
from raytrain.types.commands import Holding, KeeperOrders
from raytrain.utils.files import write_atomically
from raytrain.utils.processes import Fate, fate_of

ANSWER_SECONDS = 0.5


class KeeperRequest(NamedTuple):
    copy: Copy
    run: str
    command: list[str]
    snapshot: bytes | None  # until its keeper has answered, if it can be read
    orders: tuple[int, KeeperOrders] | None  # with the number of the news that they answer


class KeeperState(NamedTuple):
    news: bytes | None
    keeper: Fate
    has_processes: bool
    folder: str | None = None  # of a command that was sent
    why_unstarted: str | None = None  # if it is known that it never will start


def look_after(holding: Holding, errand: KeeperRequest | None) -> KeeperState:
    """The processes are looked at first: a keeper that is gone by then has left its last news."""
    keeper = holding.keeper
    fate = fate_of(keeper.space, keeper.process) if keeper else "unknown"
    lives = keeper and any(
        fate_of(keeper.space, each) in ("alive", "stopped") for each in holding.use.processes
    )
    found = KeeperState(None, fate, bool(lives))
    if not errand:
        return found
    mailbox = errand.copy.path
    if not keeper and not mailbox.is_dir():
        if errand.snapshot is None:
            return found._replace(why_unstarted="the upload of its folder cannot be read: submit it again")
        try:
            _start_once(errand, errand.snapshot, mailbox)
        except Exception as error:
            shutil.rmtree(mailbox, ignore_errors=True)
            return found._replace(why_unstarted=f"its folder could not be set up on the node: {error}")
    folder = str(mailbox) if mailbox.is_dir() else None
    return found._replace(news=_exchange(errand, mailbox), folder=folder)


def _exchange(errand: KeeperRequest, mailbox: Path) -> bytes | None:
    """Through files, because the keeper outlives this task and the service."""
    with suppress(OSError):  # On a full disk the orders are lost, and the news can still be read.
        if errand.orders:
            before, deadline = (mailbox / "news").read_bytes(), time.monotonic() + ANSWER_SECONDS
            write_atomically(mailbox / "orders", msgspec.json.encode(errand.orders))
            while (mailbox / "news").read_bytes() == before and time.monotonic() < deadline:
                time.sleep(0.02)
    with suppress(OSError):
        return (mailbox / "news").read_bytes()
    return None


def _start_once(errand: KeeperRequest, snapshot: bytes, mailbox: Path) -> None:
    mailbox.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        mailbox.mkdir()
    except FileExistsError:
        return
    folder = mailbox / WORK
    folder.mkdir()
    with tarfile.open(fileobj=io.BytesIO(snapshot)) as archive:
        archive.extractall(folder)  # whoever may send one may run anything here
    note_as_sent(mailbox)
    environment = {
        name: value
        for name, value in without_secrets().items()
        if name != SERVICE_MARK and not name.startswith("RAY_")
    } | {"PWD": str(folder)}
    with NewKeeper() as new:
        new.hand(Handover(errand.run, errand.command, str(folder), environment, mailbox=str(mailbox)))
