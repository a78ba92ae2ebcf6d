"""The archive's format. An entry counts once its `entry-N.json` is there, which is written last."""

import hashlib
import io
import re
import secrets
from collections.abc import Iterable
from pathlib import PurePosixPath

import msgspec

from raytrain.archive.object_store import ObjectStore
from raytrain.errors import Damage, NewerFormat
from raytrain.store.archiving import ACCOUNTS, Stored

ARCHIVE_VERSION = 2  # It has the entries of version 1, and whoever writes to it must hold its lease.
MARKER = "raytrain-archive.json"
_ENTRY = re.compile(r"(?:runs/)?([0-9a-z]+)/entry-([0-9]+)\.json")
_FOLDERS = ("runs", "tokenizers", "models", "code", "tasks", "uploads", ACCOUNTS)


class Marker(msgspec.Struct):
    version: int
    id: str = ""  # tells a moved archive from another


class Entry(msgspec.Struct):
    created_at: float
    home: str  # that paths in its rows begin with
    rows: str  # the path of its extract of the store
    files: dict[str, Stored]
    manifests: dict[str, str]  # each checkpoint's, by path, so that a restore fetches no more


class _Sealed(msgspec.Struct):
    sha256: str
    entry: msgspec.Raw


def folder_of(name: str) -> str:
    return name if name == ACCOUNTS else f"runs/{name}"


def read_marker(objects: ObjectStore) -> Marker | None:
    if not objects.has(MARKER):
        return None
    try:
        marker = msgspec.json.decode(objects.read(MARKER), type=Marker)
    except msgspec.DecodeError:
        return None
    if marker.version > ARCHIVE_VERSION:
        raise NewerFormat(f"the archive {objects.url}", marker.version, ARCHIVE_VERSION)
    return marker


def write_marker(objects: ObjectStore, archive_id: str | None = None) -> Marker:
    marker = Marker(ARCHIVE_VERSION, secrets.token_hex(8) if archive_id is None else archive_id)
    for folder in _FOLDERS:  # In version 1 they were as open as the umask let them be.
        objects.close_to_other_accounts(folder)
    objects.put(MARKER, io.BytesIO(msgspec.json.encode(marker)))
    return marker


def generations(paths: Iterable[str]) -> dict[str, list[tuple[int, str]]]:
    """Of each entry, the newest first."""
    found: dict[str, list[tuple[int, str]]] = {}
    for match in filter(None, map(_ENTRY.fullmatch, paths)):
        found.setdefault(match[1], []).append((int(match[2]), match[0]))
    return {name: sorted(each, reverse=True) for name, each in found.items()}


def entry_path(name: str, generation: int) -> str:
    return f"{folder_of(name)}/entry-{generation}.json"


def rows_path(name: str, generation: int) -> str:
    return f"{folder_of(name)}/store-{generation}.db.gz"


def sealed(entry: Entry) -> bytes:
    body = msgspec.json.encode(entry)
    return msgspec.json.encode(_Sealed(hashlib.sha256(body).hexdigest(), msgspec.Raw(body)))


def read_entry(objects: ObjectStore, path: str) -> Entry:
    try:
        content = msgspec.json.decode(objects.read(path), type=_Sealed)
        if hashlib.sha256(content.entry).hexdigest() != content.sha256:
            raise Damage(f"{path} does not match its checksum")
        entry = msgspec.json.decode(content.entry, type=Entry)
    except (msgspec.DecodeError, UnicodeError):
        raise Damage(f"{path} is unreadable") from None
    places = [PurePosixPath(each).parts for each in (*entry.files, *entry.manifests)]
    if entry.rows not in entry.files or any(
        ".." in parts or not parts or parts[0] not in _FOLDERS for parts in places
    ):
        raise Damage(f"{path} names files that no entry has")
    return entry
