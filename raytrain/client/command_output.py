"""Fetches what a command wrote on a node. A folder gets all of an attempt's files or none."""

import filecmp
import logging
import os
import tarfile
import time
from http.client import HTTPException
from pathlib import Path
from typing import Any

from raytrain.client.transport import Connection
from raytrain.errors import BadInput, RaytrainError
from raytrain.types.commands import CommandOutput
from raytrain.utils.backoff import pauses
from raytrain.utils.scratch import clear_abandoned, scratch_folder

log = logging.getLogger(__name__)

QUIET_SECONDS = 5.0  # of waiting, before it says why


def fetch_output(connection: Connection, run_id: str, folder: Path) -> list[Path]:
    """The newest attempt's files go into the folder, and each earlier one's under `attempt-N`."""
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} is a file, not a folder")
    path = f"/runs/{run_id}/output"
    outputs = _once_collected(connection, path)
    fetched = []
    for output in reversed(outputs):
        if output.files:
            target = folder if output is outputs[-1] else folder / f"attempt-{output.attempt}"
            with connection.open("GET", f"{path}/tar", attempt=output.attempt) as response:
                fetched += unpack_tree(response, target.resolve(), output.files)
            connection.call(CommandOutput, "POST", f"{path}/fetched", attempt=output.attempt)
    stuck = [each for each in outputs if each.files is None]
    if stuck:
        others = [f"The files of its other attempts are in {folder}"] if fetched else []
        raise RaytrainError("\n".join([*map(_why_stuck, stuck), *others]))
    if not fetched:
        raise RaytrainError(f"run {run_id} wrote no file into its copy of the folder")
    return fetched


def _why_stuck(output: CommandOutput) -> str:
    where = f"{output.host}:{output.folder}/work" if output.folder else output.host
    return f"what attempt {output.attempt} wrote has not come from {where}: {output.trouble}"


def _once_collected(connection: Connection, path: str) -> list[CommandOutput]:
    tell_at: float | None = time.monotonic() + QUIET_SECONDS
    for pause in pauses(0.05):
        outputs = connection.call(list[CommandOutput], "GET", path)
        if all(each.files is not None or each.trouble for each in outputs):
            break
        if tell_at and time.monotonic() > tell_at:
            log.warning("Waiting for the service to bring the files from their node.")
            tell_at = None
        time.sleep(pause)
    return outputs


def unpack_tree(stream: Any, target: Path, count: int) -> list[Path]:
    """Writes all of the tar's `count` files, or none if the folder has another under one of their names."""
    clear_abandoned(target)
    with scratch_folder(target) as staging:
        names = _unpack(stream, staging, count)
        for name in names:
            if os.path.lexists(target / name) and not _is_same(target / name, staging / name):
                raise BadInput(f"{target} holds another {name}: choose a new folder")
        for name in names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(target / name)
    return [target / name for name in sorted(names)]


def _unpack(stream: Any, folder: Path, count: int) -> list[str]:
    names = []
    seen = 0
    try:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=2**20) as archive:
            for entry in archive:
                seen += 1
                try:
                    archive.extract(entry, folder, filter="data")
                except (tarfile.AbsoluteLinkError, tarfile.LinkOutsideDestinationError):
                    log.warning("Left out %a, a link to %a on its node.", entry.name, entry.linkname)
                else:
                    names.append(entry.name.lstrip("/"))
    except (tarfile.TarError, HTTPException, ConnectionError) as error:
        raise RaytrainError(f"the download broke off, so nothing was written: {error}") from None
    if seen != count:
        raise RaytrainError(f"only {seen} of its {count} files came, so nothing was written")
    return names


def _is_same(existing: Path, new: Path) -> bool:
    if existing.is_symlink() or new.is_symlink():
        return existing.is_symlink() and new.is_symlink() and existing.readlink() == new.readlink()
    return filecmp.cmp(existing, new, shallow=False)
