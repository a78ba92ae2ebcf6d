"""Proves that the archive can give a checkpoint back, before the home's copy is deleted."""

import hashlib
from collections.abc import Collection

import xxhash

from raytrain.archive.entries import Entry, folder_of, generations, read_entry
from raytrain.archive.object_store import ObjectStore
from raytrain.artifacts.checkpoints import MANIFEST, CheckpointFolder, manifest_of
from raytrain.errors import Damage
from raytrain.home import Home
from raytrain.store import Store


def sound_checkpoints(home: Home, store: Store, url: str, run_id: str, steps: Collection[int]) -> set[int]:
    """Those of the steps that an empty home could restore. What is damaged there is sent again."""
    objects = ObjectStore(url)
    entries = generations(objects.listing(folder_of(run_id))).get(run_id)
    if not entries:
        store.archiving.note_change(run_id)
        return set()
    try:
        entry = read_entry(objects, entries[0][1])
        objects.verify(entry.rows, entry.files[entry.rows])
    except Damage as damage:
        store.history.warn_once(
            run_id, f"its entry in the archive is damaged, and is written again: {damage}"
        )
        store.archiving.note_change(run_id)
        return set()
    return {step for step in steps if _is_sound(home, store, objects, entry, run_id, step)}


def _is_sound(home: Home, store: Store, objects: ObjectStore, entry: Entry, run_id: str, step: int) -> bool:
    folder = CheckpointFolder(home.checkpoints(run_id)).path(step)
    try:
        checksums: dict[str, str | None] = {**manifest_of(folder).files, MANIFEST: None}
    except Damage:
        return False
    is_sound = True
    for name, checksum in checksums.items():
        path = home.name_of(folder / name)
        known = store.archiving.file(path)
        if not known or path not in entry.files or entry.files[path].sha256 != known.sha256:
            return False
        try:
            _read_back(objects, path, known.sha256, checksum)
        except Damage as damage:
            is_sound = False
            store.history.warn_once(run_id, f"{damage}, so the home keeps what it has of that checkpoint")
            if (folder / name).exists():
                store.archiving.distrust(path)
    return is_sound


def _read_back(objects: ObjectStore, path: str, sha256: str, checksum: str | None) -> None:
    """Against both what was uploaded and what the trainer wrote."""
    as_uploaded = hashlib.sha256()
    as_written = xxhash.xxh3_128()
    for block in objects.blocks(path):
        as_uploaded.update(block)
        as_written.update(block)
    if as_uploaded.hexdigest() != sha256 or checksum not in (None, as_written.hexdigest()):
        raise Damage(f"{path} in the archive does not match its checksum")
