"""Writes that leave either the old state or the new one, whenever the machine stops."""

import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path

from raytrain.utils.scratch import scratch_name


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
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return True
    # safetensors, pyarrow and SQLite raise types of their own, with only the text to go by.
    return any(sign in str(error) for sign in ("No space left", "quota exceeded", "disk is full"))
