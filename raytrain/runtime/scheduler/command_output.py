"""Brings what commands wrote on nodes into the home. A node's copy goes once that has been read back."""

import hashlib
import logging
import math
import shutil
import tarfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import ray

from raytrain.control.runs.command_output import tar_of
from raytrain.errors import RaytrainError
from raytrain.home import Home
from raytrain.runtime import actors
from raytrain.runtime.cluster.machines import Machine, find_machine
from raytrain.runtime.worker.written_files import Copy, CopyIsGone, Written, free, list_written, read_block
from raytrain.store import Store
from raytrain.types.commands import CommandOutput
from raytrain.utils import formatting as fmt
from raytrain.utils.files import sync
from raytrain.utils.scratch import scratch_folder
from raytrain.utils.threads import in_thread

log = logging.getLogger(__name__)

BLOCK_BYTES = 2**23
BUSY_LOOKS = 10  # a second apart, for a keeper that has sent its last news and is about to exit
NODE_IS_AWAY = "that node is not in the cluster"
RETRY_SECONDS = 60.0
OnNode = Callable[..., Any]  # calls a function there


def copy_of(home: Home, run_id: str, attempt: int, folder: str | None) -> Copy:
    """A folder inside the home is stored as a relative path, so that it moves with the home."""
    return Copy(f"{home.id}-{run_id}-{attempt}", folder and str(home.root / folder))


class OutputCollector:
    """Each node has a thread of its own, so that neither a large output nor a slow node holds up the rest."""

    def __init__(self, home: Home, store: Store, home_node: str) -> None:
        self._home = home
        self._store = store
        self._home_node = home_node
        self._threads: dict[str, Future[None]] = {}
        self._not_before: dict[tuple[str, int, bool], float] = {}  # Removing a run ends its pause.

    def advance(self, machines: Sequence[Machine]) -> None:
        self._threads = {node: thread for node, thread in self._threads.items() if not thread.done()}
        outputs = self._store.command_outputs
        for output in outputs.left_on_nodes():
            machine = find_machine(machines, output.space, output.host)
            if not machine:
                if output.files is None and output.trouble != NODE_IS_AWAY:
                    outputs.note_trouble(output, NODE_IS_AWAY)
            elif machine.node.id not in self._threads and self._is_due(output):
                self._threads[machine.node.id] = in_thread(self._settle, output, machine.node.id)

    def _is_due(self, output: CommandOutput) -> bool:
        is_removed = not self._store.runs.exists(output.run)
        return time.monotonic() > self._not_before.get((output.run, output.attempt, is_removed), 0)

    def _on_node(self, node: str, function: Callable[..., Any], *arguments: Any) -> Any:
        if node == self._home_node:
            return function(*arguments)
        return ray.get(actors.start_task(node, function, *arguments))

    def _settle(self, output: CommandOutput, node: str) -> None:
        on_node = partial(self._on_node, node)
        copy = copy_of(self._home, output.run, output.attempt, output.folder)
        is_removed = not self._store.runs.exists(output.run)
        key = output.run, output.attempt, is_removed
        try:
            if output.files is None and not is_removed:
                written = _once_at_rest(copy, on_node)
                self._store.command_outputs.note_trouble(output, None)
                self._collect(output, copy, written, on_node)
            on_node(free, copy)
            self._store.command_outputs.note_freed(output)
            self._not_before.pop(key, None)
        except Exception as error:
            cause = actors.own_error(error)
            log.warning("cannot bring the output of run %s from %s: %s", output.run, output.host, cause)
            # Asking again and again for a copy that is gone would keep the autoscaler from freeing its node.
            pause = math.inf if isinstance(cause, CopyIsGone) else RETRY_SECONDS
            self._not_before[key] = time.monotonic() + pause
            self._store.command_outputs.note_trouble(output, fmt.storable(str(cause))[:1000])

    def _collect(self, output: CommandOutput, copy: Copy, written: list[Written], on_node: OnNode) -> None:
        store = self._store
        size = sum(each.size for each in written)
        if not written:
            store.command_outputs.note_collected(output, 0, 0)
            return
        room = shutil.disk_usage(self._home.root).free
        if size > room / 2:  # Running runs need the rest for their checkpoints.
            raise RaytrainError(
                f"its {fmt.size(size)} would take over half of the {fmt.size(room)} "
                "that are free on the service's disk"
            )
        target = tar_of(self._home, output)
        with scratch_folder(self._home.scratch) as scratch:
            packed = scratch / target.name
            _pack(packed, written, partial(on_node, read_block, copy))
            sync(packed)
            _check(packed, written)
            with store.transaction():
                if not store.runs.exists(output.run):
                    return
                target.parent.mkdir(parents=True, exist_ok=True)
                packed.replace(target)
        for folder in target.parents[:3]:
            sync(folder)
        with store.transaction():
            store.command_outputs.note_collected(output, len(written), size)
            what = f"{fmt.plural(len(written), 'file')} ({fmt.size(size)})"
            store.history.add_event(output.run, "wrote", f"{what}, for `raytrain files {output.run} DIR`")
            store.archiving.note_change(output.run)


def _once_at_rest(copy: Copy, on_node: OnNode) -> list[Written]:
    for _ in range(BUSY_LOOKS):
        written: list[Written] | None = on_node(list_written, copy)
        if written is not None:
            return written
        time.sleep(1)
    raise RaytrainError("a process of the command is still there")


class _FileOnNode:
    def __init__(self, read_at: Callable[[int, int], bytes]) -> None:
        self._read_at = read_at
        self._offset = 0

    def read(self, size: int = BLOCK_BYTES, /) -> bytes:
        block = self._read_at(self._offset, size)
        self._offset += len(block)
        return block


def _pack(path: Path, written: list[Written], read: Callable[[str, int, int], bytes]) -> None:
    with tarfile.TarFile(path, "w", copybufsize=BLOCK_BYTES) as archive:
        for each in written:
            entry = tarfile.TarInfo(each.name)
            entry.size = each.size
            entry.mode = each.mode
            entry.mtime = int(each.modified_at)
            if each.link is not None:
                entry.type = tarfile.SYMTYPE
                entry.linkname = each.link
            archive.addfile(entry, _FileOnNode(partial(read, each.name)))


def _check(path: Path, written: list[Written]) -> None:
    with tarfile.open(path, "r:") as archive:
        for entry, each in zip(archive, written, strict=True):
            if entry.isfile():
                content: Any = archive.extractfile(entry)
                if hashlib.file_digest(content, "sha256").hexdigest() != each.sha256:
                    raise RaytrainError(f"{each.name} did not arrive as it is on the node")
