"""A run's newest weights and its tokenizer, as a folder that stock `transformers` loads."""

import os
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from raytrain.artifacts.checkpoints import CheckpointFolder, DamagedCheckpoint, open_verified
from raytrain.errors import RaytrainError

MODEL_FILES = ("config.json", "generation_config.json", "model.safetensors")


@dataclass(frozen=True)
class Export:
    """The files are open, so a running run may rotate the checkpoint away meanwhile."""

    step: int
    files: dict[str, BinaryIO]

    def as_tar(self) -> Iterator[bytes]:
        with ExitStack() as stack:
            for file in self.files.values():
                stack.enter_context(file)
            for name, file in self.files.items():
                header, stat = tarfile.TarInfo(name), os.fstat(file.fileno())
                header.size, header.mtime = stat.st_size, int(stat.st_mtime)
                yield header.tobuf()
                while block := file.read(2**20):
                    yield block
                yield bytes(-header.size % tarfile.BLOCKSIZE)
            yield bytes(2 * tarfile.BLOCKSIZE)


def open_export(checkpoints: CheckpointFolder, tokenizer_files: Sequence[Path]) -> Export | None:
    """None if there is no checkpoint yet. A damaged one is an error: older weights are another model."""
    while steps := checkpoints.steps():
        with ExitStack() as stack:
            try:
                folder = checkpoints.path(steps[0])
                files = {name: stack.enter_context(open_verified(folder, name)) for name in MODEL_FILES}
            except DamagedCheckpoint as damage:
                if checkpoints.steps()[:1] != steps[:1]:
                    continue
                raise RaytrainError(
                    f"the checkpoint of step {steps[0]:,} is damaged: {damage}. "
                    "`raytrain retry` makes it again from the one before"
                ) from None
            files |= {path.name: stack.enter_context(path.open("rb")) for path in tokenizer_files}
            stack.pop_all()
            return Export(steps[0], files)
    return None
