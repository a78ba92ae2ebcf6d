"""A run's model as files to export or to publish. They come from the home, or else from the archive."""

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
from raytrain.artifacts.export import (
    ADAPTER_FILES,
    CUSTOM_MODEL_FILES,
    MODEL_FILES,
    Export,
    open_export,
    with_its_own_tokenizer,
)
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
from raytrain.types.runs import PublishedCode, Quantization, Run, RunDetail, gguf_name
from raytrain.utils.formatting import some_of
from raytrain.utils.scratch import scratch_folder

CARD_POINTS = 500
_conversion_slots = threading.Semaphore(2)


def open_model(home: Home, store: Store, run_id: str, at: str | None = None, adapter: bool = False) -> Export:
    spec = spec_of(store, run_id)
    if adapter and not spec.model.lora:
        raise BadInput(f"run {run_id} has no adapter, because its spec has no model.lora")
    if adapter and spec.model.is_own:
        raise BadInput(f"run {run_id} has a patch, which peft would leave out: export the whole model")
    checkpoints = CheckpointFolder(home.checkpoints(run_id))
    names = (*(ADAPTER_FILES if adapter else MODEL_FILES), *CUSTOM_MODEL_FILES)
    try:
        Weights(home, store).for_export(run_id, at, names)
    except (NoCheckpoint, BadInput) as error:
        raise type(error)(f"run {run_id} is {store.runs.state(run_id)}, and {error}") from None
    plan = store.runs.data_plan(run_id)
    tokenizer = DataPlan.from_json(plan).tokenizer if plan else None
    extra_files = TokenizerStore(home.tokenizers).files(tokenizer) if tokenizer else []
    if spec.model.is_own and spec.code:
        extra_files.append(home.code / spec.code / CODE_FILE)
    return open_export(checkpoints, extra_files, at, adapter)


def as_download(home: Home, store: Store, run_id: str, export: Export) -> Export:
    """The export as others get it: with its provenance, and with a tokenizer that stays as it was trained."""
    from raytrain.artifacts import card

    spec = card.shareable(without_preparation_key(store.runs.spec(run_id)))
    facts = provenance.shareable(provenance.of(home, store, run_id))
    values = {"run": run_id, "step": export.step, "spec": spec} | msgspec.to_builtins(facts)
    del values["libraries"]  # Only a command has them.
    del values["lineage"]  # The spec names its parents, and the model card tells of the rest.
    if not spec_of(store, run_id).resources.is_elastic:  # Exports of earlier releases stay the same.
        del values["sizes"]
    for source in values["sources"]:
        if not source["counts"]:  # An earlier release counted nothing, and its runs' exports stay the same.
            for name in ("cleaning", "counts", "is_counted_whole"):
                del source[name]
    content = msgspec.json.encode(values)
    export = with_its_own_tokenizer(export, spec_of(store, run_id).model.family)
    return Export(export.step, export.files | {PROVENANCE_FILE: io.BytesIO(msgspec.json.format(content))})


def put_into(folder: Path, export: Export) -> None:
    """Links the export's files into the folder, or else copies them. The files stay open."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, file in export.files.items():
        try:
            (folder / name).hardlink_to(file.name)
        except OSError:  # The disk has no hard links, or the checkpoint has just been rotated away.
            with (folder / name).open("wb") as copy:
                shutil.copyfileobj(file, copy)
            file.seek(0)


def as_gguf(
    home: Home, store: Store, run: Run, export: Export, quantization: Quantization
) -> dict[str, BinaryIO]:
    """A subprocess converts the model, so that the API neither stalls nor grows in memory."""
    with _conversion_slots, scratch_folder(home.scratch) as folder:
        put_into(folder, export)
        if not DataPlan.from_json(store.runs.data_plan(run.id)).knows_chats:
            (folder / "chat_template.jinja").unlink(missing_ok=True)
        target = folder / gguf_name(quantization)
        arguments = [str(folder), str(target), str(quantization), run.name.replace("\0", "")]
        command = [sys.executable, "-P", "-m", "raytrain.control.models.gguf_conversion", *arguments]
        result = subprocess.run(command, capture_output=True, check=False)
        if result.returncode:
            cause = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            error_type = BadInput if result.returncode == 2 else RaytrainError
            raise error_type(f"run {run.id} cannot be a GGUF file: {cause}")
        return {target.name: target.open("rb")}


def published_code(home: Home, store: Store, run_id: str, include: Sequence[str] = ()) -> PublishedCode:
    """Picks the modules that the run's functions import, and those in `include`. A stock model has none."""
    spec = spec_of(store, run_id)
    if not (spec.model.is_own and spec.code):
        if include:
            raise BadInput(
                "this run has no model.patch or factory, so no code is published and none can be included"
            )
        return PublishedCode([], [])
    code_file = home.code / spec.code / CODE_FILE
    Fetcher(home, store).files([code_file])
    sources = unzipped(code_file)
    unknown = [name for name in include if name not in sources]
    if unknown:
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
    """Opens all that goes to the Hub: the model, its card, its curves, its code and its provenance."""
    code = published_code(home, store, run_id, include)
    export = open_model(home, store, run_id)
    run = store.views.detail(run_id)
    contents = _card_and_curves(home, store, run, export.step)
    if CODE_FILE in export.files:
        with export.files[CODE_FILE] as all_code:
            sources = unzipped(all_code)
        contents[CODE_FILE] = zipped({name: sources[name] for name in code.modules})
    files: dict[str, BinaryIO] = {name: io.BytesIO(content) for name, content in contents.items()}
    if gguf:
        files |= as_gguf(home, store, run, export, gguf)
    return as_download(home, store, run_id, Export(export.step, export.files | files))


def _card_and_curves(home: Home, store: Store, run: RunDetail, step: int) -> dict[str, bytes]:
    """Returns the model card, its picture of the loss, and TensorBoard events, each up to that step."""
    from raytrain.artifacts import card, events
    from raytrain.experiments.pictures import curve_picture

    records = [record for record in from_json(store.curves.as_json(run.id)) if record["step"] <= step]
    thinned = store.curves.thinned(run.id, CARD_POINTS).records
    thinned = [record for record in thinned if (record["step"] or 0) <= step]
    scores = [stored.score for stored in store.scores.of(run.id) if stored.number == step]
    at = run.finished_at or time.time()
    facts = provenance.shareable(provenance.of(home, store, run.id))
    run = replace(run, spec=without_preparation_key(run.spec))  # The card's reader submits this spec.
    return {
        "README.md": card.model_card(run, step, scores, facts).encode(),
        card.CURVE_FILE: curve_picture(thinned, "svg"),
        events.file_name(run.created_at, run.id, 0): events.beginning(0, at) + events.events_of(records, at),
    }
