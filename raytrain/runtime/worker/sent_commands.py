"""What the scheduler runs on a node to check on a command.

A sent command is one that was submitted with `--anywhere`. For such a command, this also starts the keeper,
and carries reports and orders between it and the scheduler.
"""

import io
import shutil
import tarfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from raytrain.handover import ORDERS_FILE, REPORT_FILE, SERVICE_MARK, Handover, KeeperProcess
from raytrain.runtime.service.environment import without_secrets
from raytrain.runtime.worker.written_files import WORK_FOLDER, NodeCopy, record_sent_files
from raytrain.types.commands import Holding, KeeperOrders
from raytrain.utils.files import write_atomically
from raytrain.utils.processes import Fate, process_state

NEXT_REPORT_TIMEOUT_SECONDS = 0.5


class KeeperRequest(NamedTuple):
    """What the scheduler has for the keeper of a sent command."""

    copy: NodeCopy
    run: str
    command: list[str]
    # A tar of the submitter's folder. It is None once the keeper has reported, or if it cannot be read.
    snapshot: bytes | None
    orders: tuple[int, KeeperOrders] | None  # with the number of the report that they answer


class KeeperState(NamedTuple):
    """What was found on the node."""

    keeper: Fate
    has_processes: bool
    report: bytes | None = None  # The latest `StatusReport` of a sent command, as JSON.
    folder: str | None = None  # The mailbox of a sent command.
    start_error: str | None = None  # It is set only if the command will never start.


def poll_keeper(holding: Holding, request: KeeperRequest | None) -> KeeperState:
    """Checks a command's processes. Only a sent command comes with a request."""
    # The processes are checked before the mailbox: a keeper that is gone by then has left its last report.
    state = _check_processes(holding)
    if not request:
        return state

    mailbox = request.copy.path
    if not holding.keeper and not mailbox.is_dir():
        if request.snapshot is None:
            return state._replace(start_error="the upload of its folder cannot be read: submit it again")
        try:
            _start_keeper_once(request, request.snapshot, mailbox)
        except Exception as error:
            shutil.rmtree(mailbox, ignore_errors=True)
            return state._replace(start_error=f"its folder could not be set up on the node: {error}")
    folder = str(mailbox) if mailbox.is_dir() else None
    return state._replace(report=_exchange_orders_for_report(request, mailbox), folder=folder)


def _check_processes(holding: Holding) -> KeeperState:
    keeper = holding.keeper
    if not keeper:
        return KeeperState(keeper="unknown", has_processes=False)
    keeper_fate = process_state(keeper.space, keeper.process)
    has_processes = any(
        process_state(keeper.space, process) in ("alive", "stopped") for process in holding.use.processes
    )
    return KeeperState(keeper=keeper_fate, has_processes=has_processes)


def _exchange_orders_for_report(request: KeeperRequest, mailbox: Path) -> bytes | None:
    """The exchange goes through files, because the keeper outlives this task and the service."""
    report_file = mailbox / REPORT_FILE
    with suppress(OSError):  # On a full disk the orders are lost, and the report can still be read.
        if request.orders:
            answered_report = report_file.read_bytes()
            deadline = time.monotonic() + NEXT_REPORT_TIMEOUT_SECONDS
            write_atomically(mailbox / ORDERS_FILE, msgspec.json.encode(request.orders))
            while report_file.read_bytes() == answered_report and time.monotonic() < deadline:
                time.sleep(0.02)
    with suppress(OSError):
        return report_file.read_bytes()
    return None


def _start_keeper_once(request: KeeperRequest, snapshot: bytes, mailbox: Path) -> None:
    """If two tasks race, only the one that creates the mailbox starts a keeper."""
    mailbox.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        mailbox.mkdir()
    except FileExistsError:
        return

    work = mailbox / WORK_FOLDER
    work.mkdir()
    with tarfile.open(fileobj=io.BytesIO(snapshot)) as archive:
        archive.extractall(work)  # No filter is needed: whoever may send a command may run anything here.
    record_sent_files(mailbox)

    environment = _command_environment(work)
    with KeeperProcess() as keeper:
        keeper.send_handover(
            Handover(
                run=request.run,
                command=request.command,
                folder=str(work),
                environment=environment,
                mailbox=str(mailbox),
            )
        )
    # Ray ends a worker that has idled for a second, and kills its children. On a busy node that would come
    # before the keeper has finished its imports and detached itself.
    keeper.wait_until_detached()


def _command_environment(work: Path) -> dict[str, str]:
    """The node's environment, without secrets and without what would tie the command to the service."""
    environment = {
        name: value
        for name, value in without_secrets().items()
        if name != SERVICE_MARK and not name.startswith("RAY_")
    }
    environment["PWD"] = str(work)
    return environment
