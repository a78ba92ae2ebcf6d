"""Brings the files that commands wrote on nodes into the home.

A node's copy is deleted only after the files in the home have been read back and checked.
"""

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
from typing import Any, NamedTuple

import ray

from raytrain.control.runs.command_output import tar_of
from raytrain.errors import RaytrainError
from raytrain.home import Home
from raytrain.runtime import actors
from raytrain.runtime.cluster.machines import Machine, find_machine
from raytrain.runtime.worker.written_files import (
    CopyIsGone,
    NodeCopy,
    WrittenFile,
    delete_copy,
    list_written,
    read_block,
)
from raytrain.store import Store
from raytrain.types.commands import CommandOutput
from raytrain.utils import formatting as fmt
from raytrain.utils.files import sync
from raytrain.utils.scratch import scratch_folder
from raytrain.utils.threads import in_thread

log = logging.getLogger(__name__)

BLOCK_BYTES = 2**23
LIST_TRIES = 10  # They are a second apart, for a keeper that has sent its last report and is about to exit.
NODE_IS_AWAY = "that node is not in the cluster"
RETRY_SECONDS = 60.0

CallOnNode = Callable[..., Any]  # It takes a function and its arguments, and calls the function on one node.


def node_copy_of(home: Home, run_id: str, attempt: int, stored_folder: str | None) -> NodeCopy:
    """A folder inside the home is stored as a relative path, so that it moves with the home."""
    path = str(home.root / stored_folder) if stored_folder else None
    return NodeCopy(name=f"{home.id}-{run_id}-{attempt}", last_known_path=path)


class _RetryKey(NamedTuple):
    run_id: str
    attempt: int
    is_removed: bool  # Removing a run changes its key, so that its copy is deleted without a wait.


class OutputCollector:
    """Each node has a thread of its own, so that neither a large output nor a slow node holds up the rest."""

    def __init__(self, home: Home, store: Store, home_node: str) -> None:
        self._home = home
        self._store = store
        self._home_node = home_node
        self._threads: dict[str, Future[None]] = {}
        self._retry_at: dict[_RetryKey, float] = {}

    def advance(self, machines: Sequence[Machine]) -> None:
        """Starts to collect one output from each node that has any and is not busy with another."""
        self._threads = {node: thread for node, thread in self._threads.items() if not thread.done()}
        outputs = self._store.command_outputs
        for output in outputs.left_on_nodes():
            machine = find_machine(machines, output.space, output.host)
            if not machine:
                if output.files is None and output.trouble != NODE_IS_AWAY:
                    outputs.note_trouble(output, NODE_IS_AWAY)
            elif machine.node.id not in self._threads and self._is_due(output):
                self._threads[machine.node.id] = in_thread(self._collect_and_delete, output, machine.node.id)

    def _retry_key(self, output: CommandOutput) -> _RetryKey:
        return _RetryKey(output.run, output.attempt, is_removed=not self._store.runs.exists(output.run))

    def _is_due(self, output: CommandOutput) -> bool:
        retry_at = self._retry_at.get(self._retry_key(output), 0)
        return time.monotonic() > retry_at

    def _call_on_node(self, node: str, function: Callable[..., Any], *arguments: Any) -> Any:
        if node == self._home_node:
            return function(*arguments)
        return ray.get(actors.start_task(node, function, *arguments))

    def _collect_and_delete(self, output: CommandOutput, node: str) -> None:
        outputs = self._store.command_outputs
        on_node = partial(self._call_on_node, node)
        copy = node_copy_of(self._home, output.run, output.attempt, output.folder)
        key = self._retry_key(output)
        try:
            if output.files is None and not key.is_removed:
                files = _list_once_processes_are_gone(copy, on_node)
                outputs.note_trouble(output, None)
                self._collect(output, copy, files, on_node)
            on_node(delete_copy, copy)
            outputs.note_freed(output)
            self._retry_at.pop(key, None)
        except Exception as error:
            cause = actors.own_error(error)
            log.warning("cannot bring the output of run %s from %s: %s", output.run, output.host, cause)
            # Asking again and again for a copy that is gone would keep the autoscaler from freeing its node.
            delay = math.inf if isinstance(cause, CopyIsGone) else RETRY_SECONDS
            self._retry_at[key] = time.monotonic() + delay
            outputs.note_trouble(output, fmt.storable(str(cause))[:1000])

    def _collect(
        self, output: CommandOutput, copy: NodeCopy, files: list[WrittenFile], on_node: CallOnNode
    ) -> None:
        store = self._store
        if not files:
            store.command_outputs.note_collected(output, 0, 0)
            return
        size = sum(file.size for file in files)
        self._require_disk_space(size)

        target = tar_of(self._home, output)
        with scratch_folder(self._home.scratch) as scratch:
            tar = scratch / target.name
            _write_tar(tar, files, partial(on_node, read_block, copy))
            sync(tar)
            _verify_tar(tar, files)
            with store.transaction():  # The transaction keeps the run from being removed during the move.
                if not store.runs.exists(output.run):
                    return
                target.parent.mkdir(parents=True, exist_ok=True)
                tar.replace(target)
        for folder in target.parents[:3]:  # Any of runs/, runs/ID/ and its outputs/ may have a new entry.
            sync(folder)
        self._record_collected(output, len(files), size)

    def _require_disk_space(self, size: int) -> None:
        free_bytes = shutil.disk_usage(self._home.root).free
        if size > free_bytes / 2:  # Running runs need the rest for their checkpoints.
            raise RaytrainError(
                f"its {fmt.size(size)} would take over half of the {fmt.size(free_bytes)} "
                "that are free on the service's disk"
            )

    def _record_collected(self, output: CommandOutput, file_count: int, size: int) -> None:
        store = self._store
        with store.transaction():
            store.command_outputs.note_collected(output, file_count, size)
            amount = f"{fmt.plural(file_count, 'file')} ({fmt.size(size)})"
            store.history.add_event(output.run, "wrote", f"{amount}, for `raytrain files {output.run} DIR`")
            store.archiving.note_change(output.run)


def _list_once_processes_are_gone(copy: NodeCopy, on_node: CallOnNode) -> list[WrittenFile]:
    for _ in range(LIST_TRIES):
        files: list[WrittenFile] | None = on_node(list_written, copy)
        if files is not None:
            return files
        time.sleep(1)
    raise RaytrainError("a process of the command is still there")


class _FileOnNode:
    """A file object for `tarfile`, which reads a file on a node block by block."""

    def __init__(self, read_at: Callable[[int, int], bytes]) -> None:
        self._read_at = read_at
        self._offset = 0

    def read(self, size: int = BLOCK_BYTES, /) -> bytes:
        block = self._read_at(self._offset, size)
        self._offset += len(block)
        return block


def _write_tar(path: Path, files: list[WrittenFile], read: Callable[[str, int, int], bytes]) -> None:
    """`read` takes a file's name, an offset and a size."""
    with tarfile.TarFile(path, "w", copybufsize=BLOCK_BYTES) as archive:
        for file in files:
            entry = tarfile.TarInfo(file.name)
            entry.size = file.size
            entry.mode = file.mode
            entry.mtime = int(file.modified_at)
            if file.link_target is not None:
                entry.type = tarfile.SYMTYPE
                entry.linkname = file.link_target
            archive.addfile(entry, _FileOnNode(partial(read, file.name)))


def _verify_tar(path: Path, files: list[WrittenFile]) -> None:
    with tarfile.open(path, "r:") as archive:
        for entry, file in zip(archive, files, strict=True):
            if entry.isfile():
                content: Any = archive.extractfile(entry)
                if hashlib.file_digest(content, "sha256").hexdigest() != file.sha256:
                    raise RaytrainError(f"{file.name} did not arrive as it is on the node")
