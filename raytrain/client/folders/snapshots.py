"""A copy of a folder, for a command that runs on another machine."""

import gzip
import logging
import os
import tarfile
from collections.abc import Sequence
from pathlib import Path

from raytrain.client.folders.snapshot_files import FileSelection
from raytrain.client.transport import Connection
from raytrain.client.uploads import SpecUploader
from raytrain.errors import BadInput
from raytrain.utils.scratch import scratch_folder

log = logging.getLogger(__name__)

MAX_FILES = 10_000
MAX_BYTES = 64 * 2**20


def send_snapshot(connection: Connection, folder: Path, include: Sequence[str] = ()) -> str:
    """Returns its path on the service. The same files give the same upload."""
    selection = FileSelection(folder, include)
    paths = _within_limits(folder, selection)
    with scratch_folder() as scratch:
        packed = scratch / "folder.tar.gz"
        with gzip.GzipFile(packed, "wb", 1, mtime=0) as file, tarfile.open(fileobj=file, mode="w") as archive:
            for path in paths:
                _add(archive, folder, path, selection.follows(path))
        for notice in selection.notices():
            log.warning("%s", notice)
        return SpecUploader(connection, lambda *_: None, {}).send(packed, [packed])


def _within_limits(folder: Path, selection: FileSelection) -> list[Path]:
    paths = []
    size = 0
    for path in selection.paths():
        paths.append(path)
        if not path.is_dir():
            size += path.stat(follow_symlinks=selection.follows(path)).st_size
        if len(paths) > MAX_FILES or size > MAX_BYTES:
            raise BadInput(
                f"{folder} has over {MAX_FILES:,} files or {MAX_BYTES // 2**20} MiB to send, which is the "
                "most that --anywhere takes. List data and results in .gitignore, or run it from a folder "
                "that has the code alone"
            )
    return paths


def _add(archive: tarfile.TarFile, folder: Path, path: Path, follows_links: bool) -> None:
    def for_a_node(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.uid = entry.gid = 0
        entry.uname = entry.gname = ""
        if entry.issym():
            # The copy lies elsewhere, so a link inside it must be relative, and one out of it absolute.
            target = Path(os.path.normpath(path.parent / entry.linkname))
            is_inside = target.is_relative_to(folder)
            entry.linkname = os.path.relpath(target, path.parent) if is_inside else str(target)
        return entry

    source = path.resolve() if follows_links else path
    archive.add(source, path.relative_to(folder), recursive=False, filter=for_a_node)
