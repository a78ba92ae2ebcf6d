"""A run's model as files, from the home or else from the archive: to export, and to publish."""

import io
import time
from typing import BinaryIO

from raytrain.archive.fetching import Fetcher
from raytrain.artifacts.checkpoints import CheckpointFolder, NoCheckpoint
from raytrain.artifacts.code import CODE_FILE
from raytrain.artifacts.export import ADAPTER_FILES, CUSTOM_MODEL_FILES, MODEL_FILES, Export, open_export
from raytrain.control.specs import spec_of
from raytrain.data.loading.plans import DataPlan
from raytrain.data.tokenizers.store import TokenizerStore
from raytrain.errors import BadInput
from raytrain.home import Home
from raytrain.store import Store
from raytrain.store.columns import from_json

CARD_POINTS = 500


def open_model(home: Home, store: Store, run_id: str, at: str | None = None, adapter: bool = False) -> Export:
    spec = spec_of(store, run_id)
    if adapter and not spec.model.lora:
        raise BadInput(f"run {run_id} has no adapter, because its spec has no model.lora")
    checkpoints, fetcher = CheckpointFolder(home.checkpoints(run_id)), Fetcher(home, store)
    try:
        folder = checkpoints.path(checkpoints.choose(at))
    except (NoCheckpoint, BadInput) as error:
        raise type(error)(f"run {run_id} is {store.runs.state(run_id)}, and {error}") from None
    fetcher.files(folder / name for name in (ADAPTER_FILES if adapter else MODEL_FILES))
    fetcher.files(folder / name for name in CUSTOM_MODEL_FILES)
    fetcher.under(run_id, home.tokenizers, home.code)
    plan = store.runs.data_plan(run_id)
    tokenizer = plan and DataPlan.from_json(plan).tokenizer
    beside = TokenizerStore(home.tokenizers).files(tokenizer) if tokenizer else []
    if spec.model.factory and spec.code:
        beside.append(home.code / spec.code / CODE_FILE)
    return open_export(checkpoints, beside, at, adapter)


def open_publication(home: Home, store: Store, run_id: str) -> Export:
    """The model, with its card and its curve as TensorBoard events."""
    from raytrain.artifacts import card, events
    from raytrain.experiments.pictures import curve_picture

    export, run = open_model(home, store, run_id), store.views.detail(run_id)
    records = [each for each in from_json(store.curves.as_json(run_id)) if each["step"] <= export.step]
    thinned = [
        each
        for each in store.curves.thinned(run_id, CARD_POINTS).records
        if (each["step"] or 0) <= export.step
    ]
    at = run.finished_at or time.time()
    more = {
        "README.md": card.model_card(run, export.step).encode(),
        card.CURVE_FILE: curve_picture(thinned, "svg"),
        events.file_name(run.created_at, run_id, 0): events.beginning(0, at) + events.events_of(records, at),
    }
    files: dict[str, BinaryIO] = {name: io.BytesIO(content) for name, content in more.items()}
    return Export(export.step, export.files | files)
