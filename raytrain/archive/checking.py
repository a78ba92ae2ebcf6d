"""Checks each kind of thing that a home keeps against its checksums."""

from collections.abc import Collection
from functools import lru_cache
from pathlib import Path

from raytrain.artifacts.checkpoints import verify
from raytrain.data.tokenizers.store import TokenizerStore
from raytrain.errors import Damage
from raytrain.home import Home
from raytrain.utils.checksums import CHECKSUMS, sha256_of, verify_folder


def check(home: Home, place: Path, names: Collection[str] | None = None) -> None:
    """`place` is a checkpoint, a base model, a tokenizer, a task, a run's code or an uploaded file.

    Of a checkpoint, `names` limits the check to those files and the manifest.
    """
    kind = place.parent
    if kind.name == "checkpoints":
        verify(place, names)
    elif kind == home.tokenizers:
        TokenizerStore(home.tokenizers).get(place.name)
    elif not place.exists():
        raise Damage(f"{home.name_of(place)} is missing")
    elif kind == home.base_models:
        # A model that a release before 0.3.0 stored gets its checksums when a run next starts from it.
        if (place / CHECKSUMS).exists():
            verify_folder(place)
    elif kind in (home.code, home.tasks, home.uploads):
        _check_against_its_name(home, place)


def _check_against_its_name(home: Home, place: Path) -> None:
    """It is one file, or a folder with one file, under the start of that file's SHA-256."""
    files = [place] if place.is_file() else place.glob("[!.]*")
    digest_of = _sha256_of_upload if place.parent == home.uploads else sha256_of
    if not any(str(digest_of(file)).startswith(place.name) for file in files):
        raise Damage(f"{home.name_of(place)} does not match its checksum")


def _sha256_of_upload(path: Path) -> str | None:
    """A corpus may have many gigabytes and a hundred runs, so it is read again only once it has changed."""
    status = path.stat()
    return _remembered_sha256(path, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=10_000)
def _remembered_sha256(path: Path, size: int, changed_at: int) -> str | None:
    return sha256_of(path)
