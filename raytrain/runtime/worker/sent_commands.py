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
from raytrain.runtime.service.environment import node_folder, without_secrets
from raytrain.types.commands import Holding, Orders
from raytrain.utils.files import write_atomically
from raytrain.utils.processes import Fate, fate_of

ANSWER_SECONDS = 0.5
KEPT_SECONDS = 30 * 86400  # of a command's folder, with what it wrote there


class Errand(NamedTuple):
    name: str  # of the attempt's folder
    run: str
    command: list[str]
    snapshot: bytes | None  # until its keeper has answered
    orders: tuple[int, Orders] | None  # with the number of the news that they answer


class Findings(NamedTuple):
    news: bytes | None
    keeper: Fate
    has_processes: bool


def look_after(holding: Holding, errand: Errand | None) -> Findings:
    """The processes are looked at first: a keeper that is gone by then has left its last news."""
    keeper = holding.keeper
    fate = fate_of(keeper.space, keeper.process) if keeper else "unknown"
    lives = keeper and any(
        fate_of(keeper.space, each) in ("alive", "stopped") for each in holding.use.processes
    )
    return Findings(errand and _exchange(errand), fate, bool(lives))


def _exchange(errand: Errand) -> bytes | None:
    """Through files, because the keeper outlives this task and the service."""
    mailbox = node_folder() / "commands" / errand.name
    if errand.snapshot is not None:
        _start_once(errand, errand.snapshot, mailbox)
    with suppress(FileNotFoundError):
        if errand.orders:
            before, deadline = (mailbox / "news").read_bytes(), time.monotonic() + ANSWER_SECONDS
            write_atomically(mailbox / "orders", msgspec.json.encode(errand.orders))
            while (mailbox / "news").read_bytes() == before and time.monotonic() < deadline:
                time.sleep(0.02)
        return (mailbox / "news").read_bytes()
    return None


def _start_once(errand: Errand, snapshot: bytes, mailbox: Path) -> None:
    mailbox.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        mailbox.mkdir()
    except FileExistsError:
        return
    for old in mailbox.parent.iterdir():
        if old.stat().st_mtime < time.time() - KEPT_SECONDS:
            shutil.rmtree(old, ignore_errors=True)
    (folder := mailbox / "work").mkdir()
    with tarfile.open(fileobj=io.BytesIO(snapshot)) as archive:
        archive.extractall(folder)  # whoever may send one may run anything here
    environment = {
        name: value
        for name, value in without_secrets().items()
        if name != SERVICE_MARK and not name.startswith("RAY_")
    } | {"PWD": str(folder)}
    with NewKeeper() as new:
        new.hand(Handover(errand.run, errand.command, str(folder), environment, mailbox=str(mailbox)))
