"""Lists and reads the files that a command wrote into its copy of the submitter's folder, on a node."""

import fcntl
import hashlib
import json
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from raytrain.handover import DISMISSAL_FILE, LOCK_FILE
from raytrain.runtime.service.environment import node_folder
from raytrain.utils.files import write_atomically

WORK_FOLDER = "work"
_SENT_FILES = "sent.json"


class NodeCopy(NamedTuple):
    """One attempt's folder on a node. It is the keeper's mailbox, and has the command's files in `work`."""

    name: str
    last_known_path: str | None

    @property
    def path(self) -> Path:
        if self.last_known_path and Path(self.last_known_path).is_dir():
            return Path(self.last_known_path)
        return node_folder() / "commands" / self.name


class WrittenFile(NamedTuple):
    """A regular file has a checksum, and a symbolic link has a target."""

    name: str
    size: int
    mode: int
    modified_at: float
    sha256: str | None = None
    link_target: str | None = None


class CopyIsGone(Exception):
    pass


def record_sent_files(folder: Path) -> None:
    """Records the files as they were unpacked, so that `list_written` can leave out the unchanged ones."""
    fingerprints = {name: _fingerprint(status) for name, status in _walk_files(folder / WORK_FOLDER)}
    write_atomically(folder / _SENT_FILES, json.dumps(fingerprints).encode())


def list_written(copy: NodeCopy) -> list[WrittenFile] | None:
    """Returns the new and changed files of an attempt that is over, or None while a process may write."""
    folder = copy.path
    if not folder.is_dir():
        raise CopyIsGone(f"{copy.last_known_path or folder} is no longer there")
    if not _dismiss_keeper(folder):
        return None
    work = folder / WORK_FOLDER
    if not work.is_dir():
        return []

    # Release 0.2.0 recorded no sent files, so every file of its copies counts as written.
    sent = {}
    if (folder / _SENT_FILES).exists():
        sent = json.loads((folder / _SENT_FILES).read_bytes())
    return [
        _describe(work / name, name, status)
        for name, status in _walk_files(work)
        if sent.get(name) != _fingerprint(status)
    ]


def read_block(copy: NodeCopy, name: str, offset: int, size: int) -> bytes:
    with (copy.path / WORK_FOLDER / name).open("rb") as file:
        file.seek(offset)
        return file.read(size)


def delete_copy(copy: NodeCopy) -> None:
    shutil.rmtree(copy.path, ignore_errors=True)


def _dismiss_keeper(folder: Path) -> bool:
    """Tells the keeper to end the command, and returns whether all of their processes are gone."""
    with (folder / LOCK_FILE).open("a") as lock:
        with suppress(OSError):  # The command may have filled the disk.
            (folder / DISMISSAL_FILE).touch()
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def _walk_files(work: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Yields the relative path and the status of each regular file and symbolic link."""

    def fail(error: OSError) -> None:
        raise error  # A folder that was skipped would be deleted without having been fetched.

    for folder, subfolders, filenames in os.walk(work, onerror=fail):
        subfolders[:] = [name for name in subfolders if not _is_generated(Path(folder, name))]
        for name in (*filenames, *subfolders):  # `os.walk` lists a link to a folder among the folders.
            path = Path(folder, name)
            status = path.lstat()
            if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                yield str(path.relative_to(work)), status


def _is_generated(folder: Path) -> bool:
    """These are not sent either. A command such as `uv run` makes a virtual environment of several GB."""
    return folder.name == "__pycache__" or os.path.lexists(folder / "pyvenv.cfg")


def _fingerprint(status: os.stat_result) -> list[int]:
    """Unpacking gives a file its sender's modification time, so any later write changes the fingerprint."""
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def _describe(path: Path, name: str, status: os.stat_result) -> WrittenFile:
    mode = stat.S_IMODE(status.st_mode)
    if stat.S_ISLNK(status.st_mode):
        target = str(path.readlink())
        return WrittenFile(name, size=0, mode=mode, modified_at=status.st_mtime, link_target=target)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return WrittenFile(name, size=status.st_size, mode=mode, modified_at=status.st_mtime, sha256=digest)
