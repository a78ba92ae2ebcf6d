"""On a node: the files that a command wrote into its copy of the submitter's folder."""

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

WORK = "work"
_AS_SENT = "sent.json"


class Copy(NamedTuple):
    """One attempt's folder. It holds the keeper's files, and the command's own under `work`."""

    name: str
    last_seen_at: str | None

    @property
    def path(self) -> Path:
        if self.last_seen_at and Path(self.last_seen_at).is_dir():
            return Path(self.last_seen_at)
        return node_folder() / "commands" / self.name


class Written(NamedTuple):
    name: str
    size: int
    mode: int
    modified_at: float
    sha256: str | None
    link: str | None


class CopyIsGone(Exception):
    pass


def _is_generated(folder: Path) -> bool:
    """As in what is sent. A command such as `uv run` makes a virtual environment of several GB."""
    return folder.name == "__pycache__" or os.path.lexists(folder / "pyvenv.cfg")


def _files(work: Path) -> Iterator[tuple[str, os.stat_result]]:
    def fail(error: OSError) -> None:
        raise error  # A folder that is passed over would be deleted unfetched.

    for folder, folders, names in os.walk(work, onerror=fail):
        folders[:] = [name for name in folders if not _is_generated(Path(folder, name))]
        for path in (Path(folder, name) for name in (*names, *folders)):
            status = path.lstat()
            if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                yield str(path.relative_to(work)), status


def _stamp(status: os.stat_result) -> list[int]:
    """Unpacking gives a file its sender's time, so any write since then changes this."""
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def note_as_sent(folder: Path) -> None:
    stamps = {name: _stamp(status) for name, status in _files(folder / WORK)}
    write_atomically(folder / _AS_SENT, json.dumps(stamps).encode())


def list_written(copy: Copy) -> list[Written] | None:
    """None while a process may still write. Its attempt is over, so its keeper is told to end it."""
    folder = copy.path
    if not folder.is_dir():
        raise CopyIsGone(f"{copy.last_seen_at or folder} is no longer there")
    with (folder / LOCK_FILE).open("a") as lock:
        with suppress(OSError):  # The command may have filled the disk.
            (folder / DISMISSAL_FILE).touch()
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
    if not (folder / WORK).is_dir():
        return []
    # Release 0.2.0 kept no list, so every file of its copies counts as written.
    sent = json.loads((folder / _AS_SENT).read_bytes()) if (folder / _AS_SENT).exists() else {}
    return [
        _describe(folder / WORK / name, name, status)
        for name, status in _files(folder / WORK)
        if sent.get(name) != _stamp(status)
    ]


def _describe(path: Path, name: str, status: os.stat_result) -> Written:
    mode = stat.S_IMODE(status.st_mode)
    if stat.S_ISLNK(status.st_mode):
        return Written(name, 0, mode, status.st_mtime, None, str(path.readlink()))
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return Written(name, status.st_size, mode, status.st_mtime, digest, None)


def read_block(copy: Copy, name: str, offset: int, size: int) -> bytes:
    with (copy.path / WORK / name).open("rb") as file:
        file.seek(offset)
        return file.read(size)


def free(copy: Copy) -> None:
    shutil.rmtree(copy.path, ignore_errors=True)
