"""A run's weights and its tokenizer, as a folder that stock `transformers` loads."""

import io
import json
import os
import tarfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from raytrain.artifacts.checkpoints import CheckpointFolder, DamagedCheckpoint, manifest_of, open_verified
from raytrain.errors import Damage
from raytrain.spec.families import FAMILIES

MODEL_FILES = ("config.json", "generation_config.json", "model.safetensors")
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
CUSTOM_MODEL_FILES = {"factory.json", "modeling_raytrain.py"}
BLOCK_BYTES = 2**20
_TOKENIZER_CONFIG = "tokenizer_config.json"


@dataclass(frozen=True)
class Export:
    """The files are open, so a running run may rotate the checkpoint away meanwhile."""

    step: int
    files: dict[str, BinaryIO]

    def close(self) -> None:
        for file in self.files.values():
            file.close()


def with_its_own_tokenizer(export: Export, family: str) -> Export:
    """A family's class keeps only the vocabulary of tokenizer.json, and brings its own split and decoder.

    With `trust_remote_code` in the tokenizer's config, it takes the whole file. There the key does nothing
    else: it is not the caller's argument of that name, and no code is named.
    """
    file = export.files.get(_TOKENIZER_CONFIG)
    forced = FAMILIES[family].forced_tokenizer
    if not (file and forced):
        return export
    with file:
        file.seek(0)
        content = file.read()
    config = json.loads(content)
    if str(config.get("tokenizer_class")).removesuffix("Fast") != forced:
        # The class would also add its usual tokens for these two, past the model's vocabulary.
        config = {"unk_token": None, "pad_token": None} | config
        config |= {"tokenizer_class": "PreTrainedTokenizerFast", "trust_remote_code": True}
        content = json.dumps(config, indent=2).encode()
    return Export(export.step, export.files | {_TOKENIZER_CONFIG: io.BytesIO(content)})


def as_tar(files: dict[str, BinaryIO]) -> Iterator[bytes]:
    """It closes the files. Of one that is still growing, it takes what is there."""
    with ExitStack() as stack:
        for file in files.values():
            stack.enter_context(file)
        for name, file in files.items():
            header = tarfile.TarInfo(name)
            header.size = file.seek(0, os.SEEK_END)
            header.mtime = int(time.time())
            file.seek(0)
            yield header.tobuf()
            for offset in range(0, header.size, BLOCK_BYTES):
                yield file.read(min(BLOCK_BYTES, header.size - offset))
            yield bytes(-header.size % tarfile.BLOCKSIZE)
        yield bytes(2 * tarfile.BLOCKSIZE)


def open_export(
    checkpoints: CheckpointFolder,
    tokenizer_files: Sequence[Path],
    at: str | None = None,
    adapter: bool = False,
) -> Export:
    """A damaged checkpoint is an error: older weights are another model."""
    while True:
        step = checkpoints.choose(at)
        with ExitStack() as stack:
            try:
                folder = checkpoints.path(step)
                names: tuple[str, ...] = ADAPTER_FILES if adapter else MODEL_FILES
                names += tuple(sorted(CUSTOM_MODEL_FILES & manifest_of(folder).files.keys()))
                files = {name: stack.enter_context(open_verified(folder, name)) for name in names}
            except DamagedCheckpoint as damage:
                if checkpoints.choose(at) != step:
                    continue
                raise Damage(f"the checkpoint of step {step:,} is damaged: {damage}") from None
            files |= {path.name: stack.enter_context(path.open("rb")) for path in tokenizer_files}
            stack.pop_all()
            return Export(step, files)
