"""A copy of a folder, for a command that runs on another machine."""

import gzip
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path

from raytrain.client.transport import Connection
from raytrain.client.uploads import Sender
from raytrain.errors import BadInput
from raytrain.utils.scratch import scratch_folder

MAX_FILES, MAX_BYTES = 10_000, 64 * 2**20
LEFT_OUT = {".git", "__pycache__"}  # and virtual environments


def send_snapshot(connection: Connection, folder: Path) -> str:
    """Returns its path on the service. The same files give the same upload."""
    paths, size = [], 0
    for path in _paths(folder):
        paths.append(path)
        if (
            len(paths) > MAX_FILES
            or (size := size + (0 if path.is_dir() else path.lstat().st_size)) > MAX_BYTES
        ):
            raise BadInput(
                f"{folder} has over {MAX_FILES:,} files or {MAX_BYTES // 2**20} MiB, which is the most that "
                "--anywhere sends. Run it from a folder that has the code alone"
            )
    with scratch_folder() as scratch:
        with (
            gzip.GzipFile(packed := scratch / "folder.tar.gz", "wb", 1, mtime=0) as file,
            tarfile.open(fileobj=file, mode="w") as archive,
        ):
            for path in paths:
                archive.add(path, path.relative_to(folder), recursive=False, filter=_without_owner)
        return Sender(connection, lambda *_: None, {}).send(packed, [packed])


def _paths(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        is_folder = path.is_dir() and not path.is_symlink()
        if path.name not in LEFT_OUT and not (is_folder and os.path.lexists(path / "pyvenv.cfg")):
            yield path
            yield from _paths(path) if is_folder else ()


def _without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = ""
    return entry
