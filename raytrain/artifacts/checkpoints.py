"""A run's checkpoint folders. One counts only once it is sealed and renamed into place."""

import json
import math
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
import xxhash

from raytrain.errors import BadInput, Damage, NewerFormat, RaytrainError
from raytrain.utils.checksums import checksum
from raytrain.utils.files import link_or_copy, sync, write_atomically

CHECKPOINT_VERSION = 1
MANIFEST = "manifest.json"


class DamagedCheckpoint(Damage):
    pass


class NoCheckpoint(RaytrainError):
    pass


def seal(folder: Path, step: int, best_step: int | None = None) -> None:
    """Record the checksum of every file that the trainer wrote."""
    checksums = {}
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            checksums[path.name] = checksum(file)
    manifest = {
        "version": CHECKPOINT_VERSION,
        "step": step,
        "best": best_step,
        "files": checksums,
        "checksum": _checksum_of_fields(step, best_step, checksums),
    }
    write_atomically(folder / MANIFEST, json.dumps(manifest, indent=1).encode())


def _checksum_of_fields(step: int, best_step: int | None, files: dict[str, str]) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode([step, best_step, files]))


class Manifest(msgspec.Struct):
    version: int
    step: int
    files: dict[str, str]  # each one's checksum
    best: int | None = None  # the step with the lowest validation loss up to this one
    checksum: str | None = None  # of the fields above. Releases before 0.3.0 wrote none


def manifest_of(folder: Path) -> Manifest:
    try:
        content = (folder / MANIFEST).read_bytes()
        version = msgspec.json.decode(content)["version"]
        if version > CHECKPOINT_VERSION:
            raise NewerFormat(folder, version, CHECKPOINT_VERSION)
        manifest = msgspec.json.decode(content, type=Manifest)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeError, KeyError, TypeError):
        raise DamagedCheckpoint(f"{MANIFEST} is missing or unreadable") from None
    if manifest.checksum not in (None, _checksum_of_fields(manifest.step, manifest.best, manifest.files)):
        raise DamagedCheckpoint(f"{MANIFEST} does not match its checksum")
    return manifest


def open_verified(folder: Path, name: str) -> BinaryIO:
    expected = manifest_of(folder).files.get(name)
    try:
        file = (folder / name).open("rb")
    except FileNotFoundError:
        raise DamagedCheckpoint(f"{name} is missing") from None
    if checksum(file) != expected:
        file.close()
        raise DamagedCheckpoint(f"{name} does not match its checksum")
    file.seek(0)
    return file


def verify(folder: Path, names: Collection[str] | None = None) -> None:
    """The manifest and all of its files, or only those that are among `names`."""
    for name in manifest_of(folder).files:
        if names is None or name in names:
            open_verified(folder, name).close()


def step_of(folder_name: str) -> int | None:
    digits = folder_name.removeprefix("step-")
    return int(digits) if digits != folder_name and digits.isdecimal() else None


class CheckpointFolder:
    def __init__(self, root: Path) -> None:
        self._root = root

    def path(self, step: int) -> Path:
        return self._root / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Newest first."""
        found = (step_of(path.name) for path in self._root.glob("step-*"))
        return sorted((step for step in found if step is not None), reverse=True)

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

    def discard(self, step: int, trash: Path) -> None:
        """Out of sight at once, so that a kill never leaves half a checkpoint under its name."""
        trash.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(trash / str(step), ignore_errors=True)
        self.path(step).rename(trash / str(step))

    def beyond(self, keep: int, kept_for_good: Collection[int]) -> list[int]:
        best = self.best()
        return [step for step in self.steps()[keep:] if step != best and step not in kept_for_good]

    def best(self, up_to: float = math.inf) -> int | None:
        for step in (steps := [step for step in self.steps() if step <= up_to]):
            with suppress(DamagedCheckpoint):
                best = manifest_of(self.path(step)).best
                return best if best in steps else None
        return None

    def choose(self, at: str | None) -> int:
        """A step, `best`, or None for the newest."""
        steps = self.steps()
        if not steps:
            raise NoCheckpoint("it has no checkpoint")
        if at == "best":
            manifest_of(self.path(steps[0]))  # An older checkpoint may name one that has been beaten since.
            best = self.best()
            if best is None:
                raise NoCheckpoint("it has no best checkpoint: that takes a validation, and checkpoint.best")
            return best
        if at is not None and int(at) not in steps:
            listed = ", ".join(map(str, sorted(steps)[:100]))
            raise BadInput(f"it has no checkpoint of step {at}; it has {listed}. checkpoint.at keeps others")
        return steps[0] if at is None else int(at)

    def take_from(self, other: "CheckpointFolder", step: int) -> None:
        """The files are shared where the disk allows it. None is ever changed in place."""
        if self.path(step).exists():
            return
        staged = self._root.with_name("inherited")
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir(parents=True)
        for path in other.path(step).iterdir():
            link_or_copy(path, staged / path.name)
        self.flush(staged)
        self.commit(staged, step)
