"""A run's model as files, from the home or else from the archive: to export, and to publish."""

import io
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import msgspec

from raytrain.archive.fetching import Fetcher
from raytrain.artifacts.checkpoints import CheckpointFolder, NoCheckpoint
from raytrain.artifacts.code import CODE_FILE, imported_by, unzipped, zipped
from raytrain.artifacts.export import ADAPTER_FILES, CUSTOM_MODEL_FILES, MODEL_FILES, Export, open_export
from raytrain.control.models import provenance
from raytrain.control.models.weights import Weights
from raytrain.control.specs import spec_of
from raytrain.data.loading.plans import DataPlan
from raytrain.data.tokenizers.store import TokenizerStore
from raytrain.errors import BadInput, RaytrainError
from raytrain.home import Home
from raytrain.spec.loading import without_preparation_key
from raytrain.store import Store
from raytrain.store.columns import from_json
from raytrain.types.provenance import PROVENANCE_FILE
from raytrain.types.runs import PublishedCode, Quantization, Run, gguf_name
from raytrain.utils.formatting import some_of
from raytrain.utils.scratch import scratch_folder

CARD_POINTS = 500
_converting = threading.Semaphore(2)


def open_model(home: Home, store: Store, run_id: str, at: str | None = None, adapter: bool = False) -> Export:
    spec = spec_of(store, run_id)
    if adapter and not spec.model.lora:
        raise BadInput(f"run {run_id} has no adapter, because its spec has no model.lora")
    checkpoints = CheckpointFolder(home.checkpoints(run_id))
    names = (*(ADAPTER_FILES if adapter else MODEL_FILES), *CUSTOM_MODEL_FILES)
    try:
        Weights(home, store).for_export(run_id, at, names)
    except (NoCheckpoint, BadInput) as error:
        raise type(error)(f"run {run_id} is {store.runs.state(run_id)}, and {error}") from None
    plan = store.runs.data_plan(run_id)
    tokenizer = plan and DataPlan.from_json(plan).tokenizer
    beside = TokenizerStore(home.tokenizers).files(tokenizer) if tokenizer else []
    if spec.model.factory and spec.code:
        beside.append(home.code / spec.code / CODE_FILE)
    return open_export(checkpoints, beside, at, adapter)


def with_provenance(home: Home, store: Store, run_id: str, export: Export) -> Export:
    from raytrain.artifacts.card import shareable

    made_by = {
        "run": run_id,
        "step": export.step,
        "spec": shareable(without_preparation_key(store.runs.spec(run_id))),
    }
    content = msgspec.json.encode(made_by | vars(provenance.shareable(provenance.of(home, store, run_id))))
    return Export(export.step, export.files | {PROVENANCE_FILE: io.BytesIO(msgspec.json.format(content))})


def put_into(folder: Path, export: Export) -> None:
    """As links, where that can be. The files stay open."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, file in export.files.items():
        try:
            (folder / name).hardlink_to(file.name)
        except OSError:  # the disk has no links, or the checkpoint has just been rotated away
            with (folder / name).open("wb") as copy:
                shutil.copyfileobj(file, copy)
            file.seek(0)


def as_gguf(home: Home, run: Run, export: Export, quantization: Quantization) -> dict[str, BinaryIO]:
    """A process of its own writes it, so that the API neither stalls nor grows."""
    with _converting, scratch_folder(home.scratch) as folder:
        put_into(folder, export)
        target = folder / gguf_name(quantization)
        command = [sys.executable, "-P", "-m", "raytrain.artifacts.gguf_file", folder, target, quantization]
        done = subprocess.run(
            [*map(str, command), run.name.replace("\0", "")], capture_output=True, check=False
        )
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise (BadInput if done.returncode == 2 else RaytrainError)(
                f"run {run.id} cannot be a GGUF file: {cause}"
            )
        return {target.name: target.open("rb")}


def published_code(home: Home, store: Store, run_id: str, include: Sequence[str] = ()) -> PublishedCode:
    """The modules that its factories import, and those in `include`. A stock model is published with none."""
    spec = spec_of(store, run_id)
    if not (spec.model.factory and spec.code):
        if include:
            raise BadInput("this run has no model.factory, so no code is published and none can be included")
        return PublishedCode([], [])
    Fetcher(home, store).files([kept := home.code / spec.code / CODE_FILE])
    sources = unzipped(kept)
    if unknown := [name for name in include if name not in sources]:
        raise BadInput(f"the run's code has no {some_of(unknown)}. It has {some_of(sorted(sources))}")
    modules = imported_by(spec, sources, include)
    if modules.unresolved and modules.left_out and not include:
        raise BadInput(
            f"{modules.unresolved[0]} imports a module by a computed name, so the model may need any of "
            f"{some_of(modules.left_out)}. Name those that it needs with `--include` or `publish.include`, "
            f"or {modules.imported[0]} if it needs none"
        )
    return PublishedCode(modules.imported, modules.left_out)


def open_publication(
    home: Home, store: Store, run_id: str, gguf: Quantization | None = None, include: Sequence[str] = ()
) -> Export:
    """The model, with its card and its curve as TensorBoard events."""
    from raytrain.artifacts import card, events
    from raytrain.experiments.pictures import curve_picture

    code = published_code(home, store, run_id, include)
    export, run = open_model(home, store, run_id), store.views.detail(run_id)
    run = replace(run, spec=without_preparation_key(run.spec))
    records = [each for each in from_json(store.curves.as_json(run_id)) if each["step"] <= export.step]
    thinned = [
        each
        for each in store.curves.thinned(run_id, CARD_POINTS).records
        if (each["step"] or 0) <= export.step
    ]
    scores = [each.score for each in store.scores.of(run_id) if each.number == export.step]
    at = run.finished_at or time.time()
    more = {
        "README.md": card.model_card(
            run, export.step, scores, provenance.shareable(provenance.of(home, store, run_id))
        ).encode(),
        card.CURVE_FILE: curve_picture(thinned, "svg"),
        events.file_name(run.created_at, run_id, 0): events.beginning(0, at) + events.events_of(records, at),
    }
    if CODE_FILE in export.files:
        with export.files[CODE_FILE] as whole:
            sources = unzipped(whole)
        more[CODE_FILE] = zipped({name: sources[name] for name in code.modules})
    files: dict[str, BinaryIO] = {name: io.BytesIO(content) for name, content in more.items()}
    files |= as_gguf(home, run, export, gguf) if gguf else {}
    return with_provenance(home, store, run_id, Export(export.step, export.files | files))
