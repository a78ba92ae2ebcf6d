"""A run's checkpoint folders. One counts only once it is sealed and renamed into place."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import xxhash

from raytrain.errors import RaytrainError
from raytrain.files import sync, write_atomically

CHECKPOINT_VERSION = 1
MANIFEST = "manifest.json"


class DamagedCheckpoint(RaytrainError):
    pass


def checksum(file: BinaryIO) -> str:
    digest = xxhash.xxh3_128()
    while block := file.read(2**22):
        digest.update(block)
    return digest.hexdigest()


def seal(folder: Path, step: int) -> None:
    """Record the checksum of every file that the trainer wrote."""
    checksums = {}
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            checksums[path.name] = checksum(file)
    manifest = {"version": CHECKPOINT_VERSION, "step": step, "files": checksums}
    write_atomically(folder / MANIFEST, json.dumps(manifest, indent=1).encode())


def checksums_of(folder: Path) -> dict[str, str]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version, checksums = int(manifest["version"]), dict(manifest["files"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise DamagedCheckpoint(f"{MANIFEST} is missing or unreadable") from None
    if version > CHECKPOINT_VERSION:
        raise RaytrainError(f"{folder} was written by a newer raytrain (format {version}): upgrade raytrain")
    return checksums


def open_verified(folder: Path, name: str) -> BinaryIO:
    expected = checksums_of(folder).get(name)
    try:
        file = (folder / name).open("rb")
    except FileNotFoundError:
        raise DamagedCheckpoint(f"{name} is missing") from None
    if checksum(file) != expected:
        file.close()
        raise DamagedCheckpoint(f"{name} does not match its checksum")
    file.seek(0)
    return file


def verify(folder: Path) -> None:
    for name in checksums_of(folder):
        open_verified(folder, name).close()


class CheckpointFolder:
    def __init__(self, root: Path) -> None:
        self._root = root

    def path(self, step: int) -> Path:
        return self._root / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Newest first."""
        names = (path.name.removeprefix("step-") for path in self._root.glob("step-*"))
        return sorted((int(name) for name in names if name.isdecimal()), reverse=True)

    def flush(self, staged: Path) -> None:
        """Slow, so it is kept apart from the commit, which holds the store's lock."""
        for path in (*staged.iterdir(), staged):
            sync(path)
        self._root.mkdir(parents=True, exist_ok=True)
        sync(self._root.parent)
        sync(self._root.parent.parent)

    def commit(self, staged: Path, step: int) -> None:
        staged.rename(self.path(step))
        sync(self._root)

    def set_aside(self, step: int, trash: Path) -> None:
        """Out of sight at once, so that a kill never leaves half a checkpoint under its name."""
        trash.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(trash / str(step), ignore_errors=True)
        self.path(step).rename(trash / str(step))

    def beyond(self, keep: int) -> Iterator[int]:
        yield from self.steps()[keep:]
