"""Unpacks a tar file from the service. A folder gets all of its files or none."""

import filecmp
import shutil
import tarfile
from http.client import HTTPException
from pathlib import Path
from typing import Any

from raytrain.errors import BadInput, RaytrainError
from raytrain.types.provenance import PROVENANCE_FILE
from raytrain.utils.scratch import clear_abandoned, scratch_folder


def unpack_into(stream: Any, folder: Path, *, overwrite: bool) -> list[Path]:
    target = folder.resolve()
    if target.exists() and not target.is_dir():
        raise BadInput(f"{folder} is a file, not a folder")
    clear_abandoned(target)
    with scratch_folder(target) as staging:
        files = _unpack(stream, staging)
        for file in (each for each in files if each.name != PROVENANCE_FILE):  # it follows the weights
            if not overwrite and _differs(target / file.name, file):
                raise BadInput(f"{folder} holds another {file.name}: choose a new folder, or overwrite")
        return [file.replace(target / file.name) for file in files]


def _unpack(stream: Any, folder: Path) -> list[Path]:
    try:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=2**20) as archive:
            for member in archive:
                content: Any = archive.extractfile(member)
                with (folder / Path(member.name).name).open("wb") as file:
                    shutil.copyfileobj(content, file)
        stream.read()  # raises if the answer was cut short between two files
    except (tarfile.TarError, HTTPException, ConnectionError) as error:
        raise RaytrainError(f"the download broke off, so nothing was written: {error}") from None
    return sorted(folder.iterdir())


def _differs(existing: Path, new: Path) -> bool:
    return existing.exists() and not filecmp.cmp(existing, new, shallow=False)
