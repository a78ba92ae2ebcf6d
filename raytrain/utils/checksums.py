"""Checksums of files, and folders that carry the checksums of theirs."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import msgspec
import xxhash

from raytrain.errors import Damage
from raytrain.utils.files import write_atomically

CHECKSUMS = "checksums.json"
BLOCK_BYTES = 2**22


def checksum(file: BinaryIO) -> str:
    """XXH3 keeps up with any disk, so weights can be checked each time that they are loaded."""
    digest = xxhash.xxh3_128()
    while block := file.read(BLOCK_BYTES):
        digest.update(block)
    return digest.hexdigest()


def checksum_of(path: Path) -> str | None:
    """None if the file is missing."""
    try:
        with path.open("rb") as file:
            return checksum(file)
    except FileNotFoundError:
        return None


def sha256_of(path: Path) -> str | None:
    """None if the file is missing."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except FileNotFoundError:
        return None


def write_checksums(folder: Path, known: Mapping[str, str] | None = None) -> None:
    """A checksum that is `known` is taken as it is, so a file that was damaged before now still shows."""
    checksums: dict[str, str | None] = dict(known or {})
    for path in sorted(folder.glob("[!.]*")):
        if path.name != CHECKSUMS and path.name not in checksums:
            checksums[path.name] = checksum_of(path)
    write_atomically(folder / CHECKSUMS, json.dumps(checksums, indent=1).encode())


def read_checksums(folder: Path) -> dict[str, str]:
    try:
        return msgspec.json.decode((folder / CHECKSUMS).read_bytes(), type=dict[str, str])
    except (FileNotFoundError, msgspec.DecodeError, UnicodeError):
        raise Damage(f"{CHECKSUMS} is missing or unreadable") from None


def verify_folder(folder: Path) -> None:
    for name, expected in read_checksums(folder).items():
        found = checksum_of(folder / name)
        if found is None:
            raise Damage(f"{name} is missing")
        if found != expected:
            raise Damage(f"{name} does not match its checksum")
