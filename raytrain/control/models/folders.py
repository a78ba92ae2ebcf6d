"""A model's files in a folder of their own, where neither rotation nor their owner can change them."""

import hashlib
import json
import math
import re
import shutil
from contextlib import closing
from pathlib import Path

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

_NAMES_CODE = re.compile(
    "^_|_implementation$|^auto_map$"
)  # transformers would fetch a kernel or a class by these


def tokenizer_of(store: Store, run_id: str) -> str:
    plan = store.runs.data_plan(run_id)
    if not (tokenizer := plan and DataPlan.from_json(plan).tokenizer):
        raise BadInput(f"run {run_id} has no tokenizer, so it knows no text")
    return tokenizer


def identity_of(home: Home, store: Store, run_id: str, step: int) -> PinnedModel:
    """It reads no weights."""
    spec, sums = (
        spec_of(store, run_id),
        manifest_of(CheckpointFolder(home.checkpoints(run_id)).path(step)).files,
    )
    code = spec.code if spec.model.factory else None
    contents = [sums.get(name) for name in ("model.safetensors", "config.json", "factory.json")]
    digest = digest_of(contents, tokenizer_of(store, run_id), code)
    return PinnedModel(run_id, step, digest, store.views.get(run_id).parameters, code)


def link_run(home: Home, store: Store, run_id: str, step: int, folder: Path) -> None:
    """Its files are checked, and fetched from the archive if need be."""
    with closing(open_model(home, store, run_id, str(step))) as export:
        put_into(folder, export)


def copy_origin(name: str, folder: Path, *, is_trusted: bool) -> PinnedModel:
    """From a folder or the Hub: only its configs, its safetensors and its tokenizer."""
    folder.mkdir(parents=True)
    try:
        origin = ModelOrigin.pinned(name)
        for file, path in origin.files().items():
            is_small_or_changeable = origin.is_local or path.suffix == ".json"
            (shutil.copyfile if is_small_or_changeable else link_or_copy)(path.resolve(), folder / file)
        config = read_object(folder / CONFIG)
    except DataError as error:
        raise DataError(str(error).removeprefix("model.from: ")) from None
    if other := sorted(config.keys() & {"quantization_config", "transformers_weights"}):
        raise DataError(f"{name}: its config has {other[0]}, and only plain safetensors are scored")
    if origin.is_local and not is_trusted and str(config.get("model_type")) not in FAMILIES:
        raise DataError(
            f"{name}: a member's own model must be of one of these families: {', '.join(FAMILIES)}"
        )
    (folder / CONFIG).write_text(json.dumps({k: v for k, v in config.items() if not _NAMES_CODE.search(k)}))
    for file, text in load_pretrained(origin.name).files.items():
        (folder / file).write_text(text, encoding="utf-8")
    sums, parameters = [], 0
    for path in sorted(folder.iterdir()):
        with path.open("rb") as content:
            sums.append((path.name, hashlib.file_digest(content, "sha256").hexdigest()))
        parameters += _parameters(name, path) if path.suffix == ".safetensors" else 0
    return PinnedModel(name, None, digest_of(sums), parameters)


def _parameters(name: str, path: Path) -> int:
    try:
        with safe_open(path, "numpy") as file:
            return sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
    except SafetensorError as error:
        raise DataError(f"{name}: {path.name} is damaged: {error}") from None
