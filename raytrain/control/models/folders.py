"""Puts a model's files in a folder of their own, where neither rotation nor their owner can change them."""

import hashlib
import json
import math
import re
import shutil
from contextlib import closing
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from raytrain.artifacts.checkpoints import CheckpointFolder, manifest_of
from raytrain.control.models.exports import open_model, put_into
from raytrain.control.specs import spec_of
from raytrain.data.base_models import CONFIG, ModelOrigin, read_object
from raytrain.data.loading.plans import DataPlan
from raytrain.data.sources.recipes import digest_of
from raytrain.data.tokenizers.store import load_pretrained
from raytrain.errors import BadInput, DataError
from raytrain.home import Home
from raytrain.spec.families import FAMILIES
from raytrain.store import Store
from raytrain.types.scores import PinnedModel
from raytrain.utils.files import link_or_copy

# With these keys in a config, transformers would download a kernel or a class and run it.
_KEYS_THAT_LOAD_CODE = re.compile("^_|_implementation$|^auto_map$")


def tokenizer_of(store: Store, run_id: str) -> str:
    plan = store.runs.data_plan(run_id)
    tokenizer = DataPlan.from_json(plan).tokenizer if plan else None
    if not tokenizer:
        raise BadInput(f"run {run_id} has no tokenizer, so it knows no text")
    return tokenizer


def identity_of(home: Home, store: Store, run_id: str, step: int) -> PinnedModel:
    """Identifies a checkpoint's model by the checksums in its manifest, without reading any weights."""
    spec = spec_of(store, run_id)
    checksums = manifest_of(CheckpointFolder(home.checkpoints(run_id)).path(step)).files
    code = spec.code if spec.model.is_own else None
    contents = [checksums.get(name) for name in ("model.safetensors", "config.json", "factory.json")]
    digest = digest_of(contents, tokenizer_of(store, run_id), code)
    return PinnedModel(run_id, step, digest, store.views.get(run_id).parameters, code)


def link_run(home: Home, store: Store, run_id: str, step: int, folder: Path) -> None:
    """Links a checkpoint's model into the folder. Its files are checked, and fetched if need be."""
    with closing(open_model(home, store, run_id, str(step))) as export:
        put_into(folder, export)


def copy_origin(name: str, folder: Path, *, is_trusted: bool) -> PinnedModel:
    """Copies a model from a folder or the Hub: only its configs, its safetensors and its tokenizer."""
    folder.mkdir(parents=True)
    try:
        origin = ModelOrigin.pinned(name)
        _copy_files(origin, folder)
        config = read_object(folder / CONFIG)
    except DataError as error:
        raise DataError(str(error).removeprefix("model.from: ")) from None
    _check_config(name, config, any_family=is_trusted or not origin.is_local)
    safe_config = {key: value for key, value in config.items() if not _KEYS_THAT_LOAD_CODE.search(key)}
    (folder / CONFIG).write_text(json.dumps(safe_config))
    for file, text in load_pretrained(origin.name).files.items():
        (folder / file).write_text(text, encoding="utf-8")
    return _identity_of_folder(name, folder)


def _copy_files(origin: ModelOrigin, folder: Path) -> None:
    """Only the Hub's weights may be linked. A local file can change, and a config is rewritten here."""
    for file, path in origin.files().items():
        if origin.is_local or path.suffix == ".json":
            shutil.copyfile(path.resolve(), folder / file)
        else:
            link_or_copy(path.resolve(), folder / file)


def _check_config(name: str, config: dict[str, Any], *, any_family: bool) -> None:
    unsupported = sorted(config.keys() & {"quantization_config", "transformers_weights"})
    if unsupported:
        raise DataError(f"{name}: its config has {unsupported[0]}, and only plain safetensors are scored")
    if not any_family and str(config.get("model_type")) not in FAMILIES:
        raise DataError(
            f"{name}: a member's own model must be of one of these families: {', '.join(FAMILIES)}"
        )


def _identity_of_folder(name: str, folder: Path) -> PinnedModel:
    checksums = []
    parameters = 0
    for path in sorted(folder.iterdir()):
        with path.open("rb") as content:
            checksums.append((path.name, hashlib.file_digest(content, "sha256").hexdigest()))
        if path.suffix == ".safetensors":
            parameters += _count_parameters(name, path)
    return PinnedModel(name, step=None, digest=digest_of(checksums), parameters=parameters)


def _count_parameters(name: str, path: Path) -> int:
    try:
        with safe_open(path, "numpy") as file:
            return sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
    except SafetensorError as error:
        raise DataError(f"{name}: {path.name} is damaged: {error}") from None
