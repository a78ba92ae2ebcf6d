"""The models that runs are fine-tuned from. Each is copied once, so that no later change reaches a run."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from raytrain.data.tokenizers.store import STORED_PREFIX
from raytrain.errors import DataError
from raytrain.spec.sections.references import run_and_step
from raytrain.utils.checksums import sha256_of, write_checksums
from raytrain.utils.files import link_or_copy, sync
from raytrain.utils.formatting import first_words
from raytrain.utils.scratch import scratch_folder

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
_TOKENIZER_ID = "tokenizer.id"  # beside the weights of a run
_OPTIONAL_FILES = ("generation_config.json", "tokenizer.json")
MAX_CONFIG_BYTES = 16 * 2**20


class BaseModels:
    def __init__(self, root: Path) -> None:
        self._root = root

    def folder(self, model_id: str) -> Path:
        return self._root / model_id

    def add(
        self,
        model_id: str,
        files: Mapping[str, Path],
        *,
        immutable: bool,
        tokenizer: str | None = None,
        checksums: Mapping[str, str] | None = None,
    ) -> None:
        """`checksums` are those that the files are known to have had when they were written."""
        if self.folder(model_id).is_dir():
            os.utime(self.folder(model_id))
            return
        with scratch_folder(self._root) as staging:
            for name, path in files.items():
                _require_as_downloaded(path)
                (link_or_copy if immutable else shutil.copyfile)(path.resolve(), staging / name)
            if tokenizer:
                (staging / _TOKENIZER_ID).write_text(tokenizer)
            write_checksums(staging, checksums)
            for path in (*staging.iterdir(), staging):
                sync(path)
            if not self.folder(model_id).is_dir():
                staging.rename(self.folder(model_id))
            sync(self._root)

    def tokenizer_of(self, model_id: str) -> str | None:
        path = self.folder(model_id) / _TOKENIZER_ID
        return path.read_text() if path.exists() else None


def _require_as_downloaded(path: Path) -> None:
    """The Hub's cache keeps each large file under its SHA-256."""
    blob = path.resolve()
    is_named_by_hash = blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name)
    if is_named_by_hash and sha256_of(blob) != blob.name:
        raise DataError(f"{path.name} is damaged in the Hub's cache: delete {blob}, and try again")


def kept_as(name: object) -> str | None:
    """The id in a spec's `model.from` or `data.tokenizer`, if it names something that the service keeps."""
    if isinstance(name, str) and (name.startswith(STORED_PREFIX) or run_and_step(name)):
        return stored_id(name)
    return None


@contextmanager
def blaming(key: str) -> Iterator[None]:
    """Puts the key of the spec that named a model before each error about that model's files."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{key}: {error}") from None


def stored_id(reference: str) -> str:
    """From `run:ID@STEP` or `stored:ID`."""
    return re.sub(r"[^0-9a-z]", "-", reference.removeprefix(STORED_PREFIX))


@dataclass(frozen=True)
class ModelOrigin:
    """A folder, or a repository on the Hub at one commit. Only its config and safetensors are ever read."""

    name: str  # as the resolved spec has it

    @classmethod
    def pinned(cls, name: str) -> "ModelOrigin":
        if Path(name).is_absolute():
            return cls(name)
        return cls(f"{name.partition('@')[0]}@{cls(name).file(CONFIG).parent.name}")

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    def file(self, name: str) -> Path:
        path = self._find(name)
        if path is None:
            hint = "; raytrain loads no pickle, so save it as safetensors" if name == WEIGHTS else ""
            raise DataError(f"{self.name} has no {name}{hint}")
        return path

    def config(self) -> dict[str, Any]:
        return read_object(self.file(CONFIG))

    def vocabulary(self) -> dict[str, int] | None:
        """None if it has no tokenizer.json, which alone can be read without transformers."""
        path = self._find("tokenizer.json")
        if path is None:
            return None
        try:
            return Tokenizer.from_str(path.read_text(encoding="utf-8-sig")).get_vocab()
        except Exception as error:  # The tokenizers library raises plain Exception.
            cause = first_words(error, 200)
            raise DataError(f"the tokenizer.json of {self.name} is damaged: {cause}") from None

    def files(self) -> dict[str, Path]:
        names = [CONFIG, *(["generation_config.json"] if self._find("generation_config.json") else [])]
        if self._find(WEIGHTS) or not (index := self._find(WEIGHTS_INDEX)):
            return {name: self.file(name) for name in (*names, WEIGHTS)}
        places = read_object(index).get("weight_map")
        shards = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
        if not shards or any("/" in name or not name.endswith(".safetensors") for name in shards):
            raise DataError(f"{WEIGHTS_INDEX} must list safetensors files that lie beside it")
        return {name: self.file(name) for name in (*names, WEIGHTS_INDEX, *shards)}

    def _find(self, name: str) -> Path | None:
        if self.is_local:
            path = Path(self.name, name)
            return path if path.is_file() else None
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

        repo, _, revision = self.name.partition("@")
        try:
            return Path(hf_hub_download(repo, name, revision=revision or None))
        except Exception as error:  # the client has a type for each way to fail
            is_absent = isinstance(error, RemoteEntryNotFoundError)
            if is_absent or (isinstance(error, LocalEntryNotFoundError) and name in _OPTIONAL_FILES):
                return None
            cause = first_words(error, 400)
            raise DataError(
                f'"{self.name}" is no folder and no run, and the Hub does not give it: {cause}'
            ) from None


def read_object(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(MAX_CONFIG_BYTES)
    try:
        value = json.loads(content)
        if isinstance(value, dict):
            return value
    except (ValueError, RecursionError):
        pass
    raise DataError(f"{path.name} is not a JSON object")
