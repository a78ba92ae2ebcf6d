"""Copies a model from a folder or the Hub, without anything that could make transformers run code."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from raytrain.data.base_models import CONFIG, ModelOrigin, read_object
from raytrain.data.tokenizers.store import load_pretrained
from raytrain.errors import DataError
from raytrain.spec.families import FAMILIES
from raytrain.utils.files import link_or_copy

# With these keys in a config, transformers would download a kernel or a class and run it.
_KEYS_THAT_LOAD_CODE = re.compile("^_|_implementation$|^auto_map$")


def copy_model(name: str, origin: ModelOrigin, folder: Path, *, any_family: bool, may_link: bool) -> None:
    """Only its configs, its safetensors and its tokenizer. Weights that can change must not be linked."""
    for file, path in origin.files().items():
        copy = link_or_copy if may_link and path.suffix != ".json" else shutil.copyfile
        copy(path.resolve(), folder / file)
    config = read_object(folder / CONFIG)
    _check_config(name, config, any_family=any_family)
    safe_config = {key: value for key, value in config.items() if not _KEYS_THAT_LOAD_CODE.search(key)}
    (folder / CONFIG).write_text(json.dumps(safe_config))
    for file, text in load_pretrained(origin.name).files.items():
        (folder / file).write_text(text, encoding="utf-8")


def _check_config(name: str, config: dict[str, Any], *, any_family: bool) -> None:
    unsupported = sorted(config.keys() & {"quantization_config", "transformers_weights"})
    if unsupported:
        raise DataError(f"{name}: its config has {unsupported[0]}, and only plain safetensors are loaded")
    if "raytrain" in str(config.get("auto_map")):
        raise DataError(f"{name} is a model of its own code, and no folder's code is run: name its run")
    if not any_family and str(config.get("model_type")) not in FAMILIES:
        raise DataError(
            f"{name}: a member's own model must be of one of these families: {', '.join(FAMILIES)}"
        )
