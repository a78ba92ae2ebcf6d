"""Sends the local files that a spec names to a remote service, and points the spec at the copies."""

import hashlib
import logging
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from raytrain.artifacts.code import imported_by, sources_in
from raytrain.client.transport import Connection
from raytrain.data.base_models import CONFIG, ModelOrigin, read_object
from raytrain.data.sources.listing import TOKENIZER_SUFFIXES, companions_of, list_files
from raytrain.errors import DataError, RaytrainError
from raytrain.spec import Spec
from raytrain.spec.sections.evaluation import Evaluation, Subject
from raytrain.spec.traits import Names, Setting, naming
from raytrain.types.request_sizes import MAX_UPLOAD_BYTES
from raytrain.utils.formatting import some_of

log = logging.getLogger(__name__)

Progress = Callable[[str, int, int], None]  # what is being done, and the bytes done of those in all
BLOCK_BYTES = 2**20
S = TypeVar("S", bound=Spec | Evaluation | Subject)
# The names under which transformers looks for a tokenizer's parts.
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "entity_vocab.json",
    "tokenizer.model",
    "tiktoken.model",
    "spiece.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "spm.model",
    "spm_char.model",
)


def with_uploads(
    connection: Connection,
    spec: S,
    progress: Progress,
    sent: dict[Any, str],
    is_local: Callable[[Setting], bool] = lambda _: True,
) -> S:
    """A path that is not here is left for the service to find. `sent` remembers what was sent."""
    spec = deepcopy(spec)
    me = connection.identity
    shared = [Path(each) for each in me.allowed if each.startswith("/") and me.host == socket.gethostname()]
    sender = SpecUploader(connection, progress, sent)

    choices = []
    for setting in naming(spec, Names.DATA, Names.TOKENIZER, Names.MODEL, Names.CODE):
        name = setting.value.rpartition(":")[0] if setting.names is Names.CODE else setting.value
        path = Path(name)
        if is_local(setting) and name.startswith("/") and not any(map(path.is_relative_to, shared)):
            choices.append((setting, name, _choose(spec, setting, path)))
    going = {file for _, _, choice in choices for file in choice.files}
    for setting, name, choice in choices:
        if choice.files:
            left_out = [file for file in choice.left_out if file not in going]
            _say_left_out(left_out, choice.rule, sent)
            setting.set(sender.send(Path(name), choice.files) + setting.value.removeprefix(name))
    return spec


class _Choice(NamedTuple):
    files: list[Path]  # empty if what is named is not on this machine
    left_out: Sequence[Path] = ()
    rule: str = ""  # what is sent, and how to add to it


def _choose(spec: Spec | Evaluation | Subject, setting: Setting, path: Path) -> _Choice:
    if setting.names is Names.DATA:
        return _Choice(_data_files(setting, path))
    if setting.names is Names.TOKENIZER and path.exists():
        return _choose_tokenizer(path)
    if setting.names is Names.MODEL and path.is_dir():
        files = sorted({*ModelOrigin(str(path)).files().values(), *_tokenizer_files(path)})
        rule = "Only a model's config, weights and tokenizer are sent, under transformers' names for them."
        return _Choice(files, _others(path, files), rule)
    if isinstance(spec, Spec) and setting.names is Names.CODE and path.is_file():
        folder = path.parent
        modules = imported_by(spec, sources_in(folder))
        rule = "Only the modules that the spec's functions import are sent. To add one, import it there."
        return _Choice(
            [folder / name for name in modules.imported], [folder / name for name in modules.left_out], rule
        )
    return _Choice([])


def _data_files(setting: Setting, path: Path) -> list[Path]:
    try:
        return [Path(name) for file in list_files(setting.section).files for name in companions_of(file)]
    except DataError:
        if os.path.lexists(path):
            raise
        return []


def _choose_tokenizer(path: Path) -> _Choice:
    folder = path.parent if path.name == "tokenizer.json" else path
    if not folder.is_dir():
        return _Choice([path])
    files = _tokenizer_files(folder)
    if not files:
        raise DataError(f"{folder} holds no tokenizer: it has no tokenizer.json, and no vocabulary")
    rule = "Only a tokenizer's own files are sent. To add one, give it the name that `save_pretrained` does."
    return _Choice(files, _others(folder, files), rule)


def _tokenizer_files(folder: Path) -> list[Path]:
    files = [folder / name for name in TOKENIZER_FILES if (folder / name).is_file()]
    # A model's config tells the tokenizer's class, but any program may keep its settings under that name.
    with suppress(OSError, DataError):
        if read_object(folder / CONFIG).keys() & {"model_type", "tokenizer_class"}:
            files.append(folder / CONFIG)
    return sorted(files)


def _others(folder: Path, files: list[Path]) -> list[Path]:
    """Those that a user might take for a part of a tokenizer or a model."""
    suffixes = (*TOKENIZER_SUFFIXES, ".safetensors")
    return sorted(path for path in folder.iterdir() if path.suffix in suffixes and path not in files)


def _say_left_out(files: list[Path], rule: str, sent: dict[Any, str]) -> None:
    """Once, however many keys and members of a sweep name the folder."""
    if files and (key := ("left out", *files)) not in sent:
        sent[key] = ""
        folder = Path(os.path.commonpath([file.parent for file in files]))
        names = some_of([str(file.relative_to(folder)) for file in files])
        log.warning("note: not uploaded from %s: %s. %s", folder, names, rule)


class SpecUploader:
    def __init__(self, connection: Connection, progress: Progress, sent: dict[Any, str]) -> None:
        self._connection = connection
        self._progress = progress
        self._sent = sent
        self._done = self._total = 0

    def send(self, named: Path, files: list[Path]) -> str:
        """Returns what stands for `named` on the service. It may be a folder or a pattern."""
        key = (named, *files)
        if key not in self._sent:
            self._sent[key] = self._send(named, files)
        return self._sent[key]

    def _send(self, named: Path, files: list[Path]) -> str:
        root = Path(os.path.commonpath([named.parent, *(file.parent for file in files)]))
        sizes = {file: file.stat().st_size for file in files}
        large = [file for file in files if sizes[file] > MAX_UPLOAD_BYTES]
        if large:
            raise DataError(
                f"{large[0]} is larger than the {MAX_UPLOAD_BYTES // 2**30} GiB of one upload: split it"
            )
        self._done = 0
        self._total = sum(sizes.values())
        digests = {file: self._digest(file, f"checking {named.name}") for file in files}
        by_digest = {digest: file for file, digest in digests.items()}
        offer = {"sizes": {digest: sizes[file] for digest, file in by_digest.items()}}
        missing = self._connection.call(list[str], "POST", "/uploads/missing", offer)
        self._done = 0
        self._total = sum(sizes[by_digest[digest]] for digest in missing)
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
                block = file.read(min(size, BLOCK_BYTES))
                if not block:
                    raise RaytrainError(f"{path} changed while it was read; submit again")
                size = size - len(block)
                self._done = self._done + len(block)
                self._progress(doing, self._done, self._total)
                yield block
