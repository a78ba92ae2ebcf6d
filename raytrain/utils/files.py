"""Writes that leave either the old state or the new one, whenever the machine stops."""

import errno
import os
import re
import select
import shutil
import sqlite3
import stat
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from raytrain.errors import Outage, RaytrainError
from raytrain.utils.scratch import scratch_name

if TYPE_CHECKING:
    from _typeshed import FileDescriptorLike

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
# safetensors and tokenizers are written in Rust, which ends the text of an I/O error with its number.
_RUST_ERROR = re.compile(r"\(os error (\d+)\)$")


def write_atomically(
    path: Path, content: bytes | memoryview, *, mode: int = 0o666, replace: bool = True
) -> None:
    """With `replace=False` the first of several racing writers wins."""
    partial = path.with_name(scratch_name())
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if replace:
            partial.replace(path)
        else:
            with suppress(FileExistsError):
                os.link(partial, path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def make_private_folder(path: Path) -> None:
    """Makes it, or closes an existing one to other accounts. One that is theirs too, as /tmp is, is left."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = path.stat()
    is_ours_alone = status.st_uid == os.geteuid() and not status.st_mode & stat.S_ISVTX
    if is_ours_alone and status.st_mode & 0o077:
        path.chmod(0o700)


def wait_until_readable(file: "FileDescriptorLike", timeout: float) -> bool:
    """`select` would fail in a process with over 1,024 open files, as the API is with many connections."""
    poller = select.poll()
    poller.register(file, select.POLLIN)
    return bool(poller.poll(1000 * max(0, timeout)))


def link_or_copy(source: Path, target: Path) -> None:
    """For a file that never changes. A link takes no room, but cannot cross file systems."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def size_of(path: Path) -> int:
    """Of a file, or of all under a folder. What is not there, or goes meanwhile, has none."""
    total = 0
    for each in (path, *(Path(folder, name) for folder, _, names in os.walk(path) for name in names)):
        with suppress(FileNotFoundError):
            total += 0 if each.is_dir() else each.lstat().st_size
    return total


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def is_disk_full(error: BaseException) -> bool:
    """By the error's code and not by its words, which may be a user's or quote their data."""
    if isinstance(error, Outage):  # The archive's disk is not the service's.
        return False
    if _has_no_room(error):
        return True
    cause = error.__cause__ or error.__context__
    return cause is not None and is_disk_full(cause)


def _has_no_room(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno in _NO_ROOM
    if isinstance(error, sqlite3.Error):
        return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
    if isinstance(error, RaytrainError):
        return False
    if type(error).__module__.startswith("torch."):  # Its compiler passes on what the C++ compiler printed.
        return "No space left on device" in str(error)
    match = _RUST_ERROR.search(str(error))
    return match is not None and int(match[1]) in _NO_ROOM
