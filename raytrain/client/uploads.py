"""Sends the local files that a spec names to a remote service, and points the spec at the copies."""

import hashlib
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from raytrain.artifacts.code import code_files
from raytrain.client.transport import Connection
from raytrain.data.sources.listing import TOKENIZER_SUFFIXES, companions_of, list_files
from raytrain.errors import DataError, RaytrainError
from raytrain.spec import Spec
from raytrain.spec.evaluation import Evaluation
from raytrain.spec.traits import Names, Setting, naming
from raytrain.types.request_sizes import MAX_UPLOAD_BYTES

Progress = Callable[[str, int, int], None]  # what is being done, and the bytes done of those in all
BLOCK_BYTES = 2**20
S = TypeVar("S", Spec, Evaluation)


def with_uploads(connection: Connection, spec: S, progress: Progress, sent: dict[Any, str]) -> S:
    """A path that is not here is left for the service to find. `sent` remembers what was sent."""
    spec, me = spec.model_copy(deep=True), connection.identity
    shared = [Path(each) for each in me.allowed if each.startswith("/") and me.host == socket.gethostname()]
    sender = Sender(connection, progress, sent)

    for setting in naming(spec, Names.DATA, Names.TOKENIZER, Names.MODEL, Names.CODE):
        name, colon, function = (
            setting.value.rpartition(":") if setting.names is Names.CODE else (setting.value, "", "")
        )
        is_own = name.startswith("/") and not any(map(Path(name).is_relative_to, shared))
        if is_own and (files := _files_of(setting, Path(name))):
            setting.set(f"{sender.send(Path(name), files)}{colon}{function}")
    return spec


def _files_of(setting: Setting, path: Path) -> list[Path]:
    """Empty if it is not on this machine."""
    if setting.names is Names.DATA:
        try:
            return [Path(name) for file in list_files(setting.section).files for name in companions_of(file)]
        except DataError:
            if os.path.lexists(path):
                raise
            return []
    if setting.names is Names.TOKENIZER and path.exists():
        folder = path.parent if path.name == "tokenizer.json" else path
        return _beside(folder, TOKENIZER_SUFFIXES) if folder.is_dir() else [path]
    if setting.names is Names.MODEL and path.is_dir():
        return _beside(path, (*TOKENIZER_SUFFIXES, ".safetensors"))
    return code_files(path.parent) if setting.names is Names.CODE and path.is_file() else []


def _beside(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    def is_wanted(path: Path) -> bool:
        is_weights = path.suffix != ".safetensors" or path.name.startswith("model")
        return path.suffix in suffixes and is_weights and path.is_file()

    if not (files := sorted(filter(is_wanted, folder.iterdir()))):
        raise DataError(f"{folder} holds no model and no tokenizer")
    return files


class Sender:
    def __init__(self, connection: Connection, progress: Progress, sent: dict[Any, str]) -> None:
        self._connection, self._progress, self._sent = connection, progress, sent
        self._done = self._total = 0

    def send(self, named: Path, files: list[Path]) -> str:
        """Returns what stands for `named` on the service. It may be a folder or a pattern."""
        if (key := (named, *files)) not in self._sent:
            self._sent[key] = self._send(named, files)
        return self._sent[key]

    def _send(self, named: Path, files: list[Path]) -> str:
        root = Path(os.path.commonpath([named.parent, *(file.parent for file in files)]))
        sizes = {file: file.stat().st_size for file in files}
        if large := [file for file in files if sizes[file] > MAX_UPLOAD_BYTES]:
            raise DataError(
                f"{large[0]} is larger than the {MAX_UPLOAD_BYTES // 2**30} GiB of one upload: split it"
            )
        self._done, self._total = 0, sum(sizes.values())
        digests = {file: self._digest(file, f"checking {named.name}") for file in files}
        by_digest = {digest: file for file, digest in digests.items()}
        offer = {"sizes": {digest: sizes[file] for digest, file in by_digest.items()}}
        missing = self._connection.call(list[str], "POST", "/uploads/missing", offer)
        self._done, self._total = 0, sum(sizes[by_digest[digest]] for digest in missing)
        for digest in missing:
            file = by_digest[digest]
            blocks = self._blocks(file, f"uploading {named.name}", sizes[file])
            if self._connection.send_file("/uploads", blocks, sizes[file])["sha256"] != digest:
                raise RaytrainError(f"{file} changed while it was uploaded; submit again")
        names = {str(file.relative_to(root)): digest for file, digest in digests.items()}
        folder = self._connection.call(dict[str, str], "POST", "/uploads/bundles", {"files": names})["folder"]
        return str(Path(folder, named.relative_to(root)))

    def _digest(self, file: Path, doing: str) -> str:
        digest = hashlib.sha256()
        for block in self._blocks(file, doing, file.stat().st_size):
            digest.update(block)
        return digest.hexdigest()

    def _blocks(self, path: Path, doing: str, size: int) -> Iterator[bytes]:
        with path.open("rb") as file:
            while size:
                if not (block := file.read(min(size, BLOCK_BYTES))):
                    raise RaytrainError(f"{path} changed while it was read; submit again")
                size, self._done = size - len(block), self._done + len(block)
                self._progress(doing, self._done, self._total)
                yield block
