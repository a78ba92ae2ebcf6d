"""What a model would see of a spec's data. It runs the cache's own code, in a folder that is thrown away."""

import json
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any

import numpy as np

from raytrain.data.base_models import CONFIG, BaseModels, stored_id
from raytrain.data.cache.cutting import Cut, cut_shards
from raytrain.data.cache.documents import document_of, sides_of
from raytrain.data.cache.encoding import task_for
from raytrain.data.cache.entries import CacheEntrySpec
from raytrain.data.cache.index import CacheIndex
from raytrain.data.cache.packing import mark_examples
from raytrain.data.cache.pinning import Pinner
from raytrain.data.cache.readiness import check_trainable, reading_of
from raytrain.data.cache.shards import Ids
from raytrain.data.cache.tasks import Tasks
from raytrain.data.cache.transforms import transformed
from raytrain.data.loading.loader import Layout
from raytrain.data.selection.contamination import TaskReader
from raytrain.data.sources.access_policy import AccessPolicy
from raytrain.data.sources.notes import columns_in
from raytrain.data.sources.pieces import Piece
from raytrain.data.tokenizers.store import STORED_PREFIX, StoredTokenizer, TokenizerStore
from raytrain.data.tokenizers.text import encoder_of
from raytrain.errors import DataError
from raytrain.spec import Spec
from raytrain.spec.configs import config_of
from raytrain.spec.sections.references import RUN_PREFIX
from raytrain.types.previews import Document, Preview, SourcePreview
from raytrain.types.token_flags import NOT_A_TARGET
from raytrain.utils.scratch import scratch_folder

SECONDS = 10.0  # for reading on past the documents that are shown, over all sources
MAX_SHOWN_SHARDS = 8
SHOWN_IDS = 512  # of each piece of tokenized data


def preview(
    spec: Spec,
    read_task: TaskReader,
    count: int,
    seconds: float = SECONDS,
    access: AccessPolicy | None = None,
    inherited: StoredTokenizer | None = None,
    transform_code: Mapping[str, bytes] | None = None,
) -> Preview:
    """Raises what would fail the run. `inherited` is the tokenizer that the spec takes from another run."""
    return preview_with_its_tokenizer(spec, read_task, count, seconds, access, inherited, transform_code)[0]


def run_with_its_tokenizer(spec: Spec) -> str | None:
    """The reference to the run whose tokenizer a resolved spec takes, if it takes one's."""
    teacher = spec.distill.teacher if spec.distill and not spec.data.tokenizer else ""
    name = spec.checkpoint.start or spec.model.base or teacher
    return name if spec.checkpoint.start or name.startswith(RUN_PREFIX) else None


def _without_other_weights(spec: Spec, inherited: StoredTokenizer | None) -> Spec:
    """A preview reads no weights. Of a teacher it needs only the tokenizer, and of a base only the shape."""
    run = run_with_its_tokenizer(spec)
    if run and not (inherited or spec.data.tokenizer == "none" or (spec.model.base and spec.model.is_known)):
        raise DataError(f"the spec starts from {run}, and no service has that run, or its tokenizer yet")
    spec = spec.model_copy(deep=True)
    if inherited and (spec.checkpoint.start or not spec.model.base):
        spec.data.tokenizer = f"{STORED_PREFIX}{inherited.id}"
    if spec.distill and not spec.model.base:
        spec.data.tokenizer = spec.data.tokenizer or spec.distill.teacher
    spec.distill = None
    if run:
        spec.model.keep_layers = None
    return spec


def preview_with_its_tokenizer(
    spec: Spec,
    read_task: TaskReader,
    count: int,
    seconds: float = SECONDS,
    access: AccessPolicy | None = None,
    inherited: StoredTokenizer | None = None,
    transform_code: Mapping[str, bytes] | None = None,
) -> tuple[Preview, StoredTokenizer | None]:
    spec = _without_other_weights(spec, inherited)
    with scratch_folder() as folder:
        tokenizers = TokenizerStore(folder / "tokenizers")
        bases = BaseModels(folder / "models")
        if inherited:
            tokenizers.add(inherited)
        if spec.model.base and spec.model.base.startswith((RUN_PREFIX, STORED_PREFIX)):
            config = config_of(spec, None) | {"model_type": spec.model.family}
            (folder / CONFIG).write_text(json.dumps(config))
            own = inherited.id if inherited else None
            bases.add(stored_id(spec.model.base), {CONFIG: folder / CONFIG}, immutable=False, tokenizer=own)
        pinner = Pinner(
            CacheIndex(folder / "cache"),
            tokenizers,
            bases,
            Tasks(_at_once, 1),
            read_task,
            is_preview=True,
            measured_shards=MAX_SHOWN_SHARDS if math.isfinite(seconds) else None,
        )
        pinned = pinner.pin(spec, access=access, transform_code=transform_code)
        tokenizer = tokenizers.get(pinned.plan.tokenizer) if pinned.plan.tokenizer else None
    plan = pinned.plan
    layouts = dict[str, Layout]()
    sources = []
    planned = {"sources": plan.sources, "validation": plan.validation, "test": plan.test}
    listed = [(section, source) for section, each in planned.items() for source in each]
    for (section, source), recipe in zip(listed, pinned.recipes, strict=True):
        patience = 0 if recipe.corpus.hub and math.isfinite(seconds) else seconds / len(listed)
        layout, documents = _read(recipe, read_task, tokenizer, count, time.monotonic() + patience)
        layouts[source.key] = layout
        column = "; ".join(columns_in(layout.notes)) or None
        reading = reading_of(source, layout)
        sources.append(
            SourcePreview(source.name, section, reading, column, documents, layout.complete, layout.counts)
        )
    warnings = pinned.warnings + check_trainable(layouts.__getitem__, pinned.spec, plan)
    return Preview(sources, warnings, pinned.notes), tokenizer


def _at_once(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    done: Future[Any] = Future()
    done.set_result(function(*arguments))
    return done


def _read(
    recipe: CacheEntrySpec,
    read_task: TaskReader,
    tokenizer: StoredTokenizer | None,
    count: int,
    deadline: float,
) -> tuple[Layout, list[Document]]:
    shards = []
    documents = list[Document]()
    cuts = cut_shards(recipe, read_task)
    for cut in cuts:
        encode, *arguments = task_for(cut, recipe, tokenizer if recipe.tokenizer else None)
        shards.append(encode(*arguments).info)
        if len(documents) < count:
            documents += islice(_documents(cut, recipe, tokenizer), count - len(documents))
        wants_more = len(documents) < count and len(shards) < MAX_SHOWN_SHARDS
        if not cut.following or (time.monotonic() > deadline and not wants_more):
            break
    return Layout(shards, complete=not cut.following), documents


def _documents(cut: Cut, recipe: CacheEntrySpec, tokenizer: StoredTokenizer | None) -> Iterator[Document]:
    """Those that begin in this shard, and are trained on."""
    decode = encoder_of(tokenizer).decode if tokenizer else lambda ids: " ".join(map(str, ids))
    if tokenizer is None or recipe.corpus.tokenized:
        for piece in (piece for piece in cut.pieces if len(piece.content) and not piece.held_out):
            ids = np.asarray(piece.content[:SHOWN_IDS], np.uint32)
            is_whole = piece.starts_document and piece.ends_document and len(piece.content) <= SHOWN_IDS
            yield replace(document_of(ids, decode), is_partial=not is_whole)
        return
    if recipe.transform:
        plain = encoder_of(tokenizer).piece_ids(cut.pieces, recipe.corpus.preparation)
        changed = transformed(recipe.transform, tokenizer, cut.number, cut.pieces, plain)
        for piece, ids in zip(cut.pieces, changed, strict=True):
            if len(ids) and not piece.held_out:
                is_whole = piece.starts_document and ids[-1] == tokenizer.eos_id
                yield replace(document_of(ids, decode), is_partial=not is_whole)
        return
    for pieces in _by_document(cut.pieces):
        if all(piece.held_out for piece in pieces):
            continue
        ids = _flagged(pieces, recipe, tokenizer)
        if not recipe.corpus.preferences:
            yield replace(document_of(ids, decode), is_partial=not pieces[-1].ends_document)
        elif (ids < NOT_A_TARGET).any():  # Otherwise the pair is left out.
            chosen, rejected = sides_of(ids)
            yield replace(document_of(chosen, decode), rejected=document_of(rejected, decode))


def _by_document(pieces: Sequence[Piece]) -> Iterator[Sequence[Piece]]:
    starts = [index for index, piece in enumerate(pieces) if piece.starts_document]
    return (pieces[start:end] for start, end in pairwise([*starts, len(pieces)]))


def _flagged(pieces: Sequence[Piece], recipe: CacheEntrySpec, tokenizer: StoredTokenizer) -> Ids:
    preparation = recipe.corpus.preparation
    if recipe.row_length:
        return mark_examples(tokenizer, pieces, recipe.row_length, preparation, Counter())[0].ids
    encoded = zip(encoder_of(tokenizer).piece_ids(pieces, preparation), pieces, strict=True)
    return np.concatenate([ids | np.uint32(NOT_A_TARGET * piece.held_out) for ids, piece in encoded])
