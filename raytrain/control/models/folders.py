"""Puts a model's files in a folder of their own, where neither rotation nor their owner can change them."""

import hashlib
import math
from contextlib import closing
from pathlib import Path

from safetensors import SafetensorError, safe_open

from raytrain.artifacts.checkpoints import CheckpointFolder, manifest_of
from raytrain.control.models.exports import open_model, put_into
from raytrain.control.specs import spec_of
from raytrain.data.base_models import CONFIG, ModelOrigin
from raytrain.data.loading.plans import DataPlan
from raytrain.data.sources.recipes import digest_of
from raytrain.data.tokenizers.store import stage_tokenizer
from raytrain.errors import BadInput, DataError
from raytrain.evaluation.model_folders import copy_model
from raytrain.home import Home
from raytrain.store import Store
from raytrain.types.scores import PinnedModel
from raytrain.utils.formatting import first_words
from raytrain.utils.scratch import scratch_folder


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
    """Copies a model from a folder or the Hub. Only the Hub's weights are linked, since they never change."""
    folder.mkdir(parents=True)
    origin = ModelOrigin.pinned(name)
    copy_model(
        name, origin, folder, any_family=is_trusted or not origin.is_local, may_link=not origin.is_local
    )
    return _identity_of_folder(name, folder)


def fetch_origin(name: str) -> tuple[PinnedModel, Path]:
    """Returns a folder's or a Hub id's model, and where its files are on this machine.

    This is asked for each prompt, so the digest is of the files' sizes and times, not of their content.
    """
    origin = ModelOrigin.pinned(name)
    files = origin.files()
    if not origin.is_local:
        _fetch_tokenizer(origin)
    source = files[CONFIG].parent
    states = {path.name: path.stat() for path in sorted(source.iterdir()) if path.is_file()}
    stamps = [(file, state.st_size, state.st_ctime_ns) for file, state in states.items()]
    weights = [path for path in files.values() if path.suffix == ".safetensors"]
    parameters = sum(_count_parameters(name, path) for path in weights)
    return PinnedModel(name, None, digest_of(str(source), stamps), parameters), source


def _fetch_tokenizer(origin: ModelOrigin) -> None:
    repo, _, commit = origin.name.partition("@")
    try:
        with scratch_folder() as unused:
            stage_tokenizer(repo, commit, unused)
    except Exception as error:  # The Hub's client has a type for each way to fail.
        raise DataError(f"the Hub does not give the tokenizer of {repo}: {first_words(error, 400)}") from None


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
