"""`data.transform`: the spec's own function changes each training document's tokens for the cache."""

import importlib
import random
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from raytrain.data.cache.entries import Transform
from raytrain.data.cache.shards import Ids
from raytrain.data.sources.pieces import Piece
from raytrain.data.tokenizers.store import StoredTokenizer
from raytrain.data.tokenizers.text import TextEncoder
from raytrain.errors import DataError
from raytrain.types.token_flags import NOT_A_TARGET
from raytrain.utils.formatting import first_words
from raytrain.utils.scratch import scratch_folder
from raytrain.utils.tracebacks import place_under

MAX_GROWTH = 100  # times a document's tokens, which bounds a shard's size
_importing = threading.Lock()


def transformed(
    transform: Transform, tokenizer: StoredTokenizer, shard: int, pieces: Sequence[Piece], ids: Sequence[Ids]
) -> list[Ids]:
    """The ids of each piece. A document's first piece gets all of its new ones. Held-out text stays."""
    encoder = TextEncoder(tokenizer)  # The function gets its backend, and may change that.
    result = list(ids)

    def change(function: Callable[..., Any], document: Ids, generator: np.random.Generator) -> Ids:
        leading = encoder.leading_ids
        start = len(leading) if document[: len(leading)].tolist() == leading else 0
        stop = len(document) - (document[-1:].tolist() == [tokenizer.eos_id])
        if start >= stop:
            return document
        answer = function(document[start:stop].tolist(), generator, encoder.backend, **transform.options)
        body = _flagged(answer, len(document), tokenizer.size, transform.function)
        return np.concatenate([document[:start], body, document[stop:]]) if len(body) else body

    with _function_of(transform) as function:
        # A function may draw from these instead of its generator, and a shard must come out the same again.
        random.seed(f"{transform.seed}:{shard}")
        np.random.seed([transform.seed % 2**32, shard])
        for first, end in _documents(pieces):
            generator = np.random.default_rng([transform.seed, shard, first])
            whole = np.concatenate(ids[first:end])
            # A text file may hold many documents, with an end token after each.
            documents = np.split(whole, np.flatnonzero(whole[:-1] == tokenizer.eos_id) + 1)
            result[first:end] = [whole[:0]] * (end - first)
            result[first] = np.concatenate([change(function, each, generator) for each in documents])
    return result


def _documents(pieces: Sequence[Piece]) -> Iterator[tuple[int, int]]:
    """The range of each one's pieces. One that is cut by a shard's end or a held-out part comes in parts."""
    first = None
    for index, piece in enumerate(pieces):
        if first is not None and (piece.starts_document or piece.held_out):
            yield first, index
            first = None
        if first is None and not piece.held_out:
            first = index
    if first is not None:
        yield first, len(pieces)


def _flagged(answer: Any, length: int, vocabulary: int, name: str) -> Ids:
    is_a_pair = isinstance(answer, tuple) and len(answer) == 2 and np.ndim(answer[0]) > 0
    tokens = np.asarray(answer[0] if is_a_pair else answer)
    if tokens.ndim != 1 or (len(tokens) and tokens.dtype.kind not in "iu"):
        found = f"a list with {_first_stranger(tokens)!r:.60}" if tokens.ndim == 1 else f"{answer!r:.60}"
        raise DataError(f"data.transform: {name} gave {found}, not ids. data.special_tokens adds a new token")
    if len(tokens) > MAX_GROWTH * length:
        raise DataError(f"data.transform: {name} made a document over {MAX_GROWTH} times as long")
    outside = tokens[(tokens < 0) | (tokens >= vocabulary)]
    if len(outside):
        raise DataError(
            f"data.transform: {name} gave the id {outside[0]:,}, and the tokenizer has {vocabulary:,}. "
            "data.special_tokens adds more"
        )
    flagged = tokens.astype(np.uint32)
    if is_a_pair:
        has_loss = np.asarray(answer[1], bool)
        if has_loss.shape != tokens.shape:
            raise DataError(
                f"data.transform: {name} gave {len(tokens):,} ids, and a mask of {has_loss.size:,}"
            )
        flagged[~has_loss] |= np.uint32(NOT_A_TARGET)
    return flagged


def _first_stranger(values: Ids) -> object:
    return next((value for value in values.tolist() if type(value) is not int), None)


@contextmanager
def _function_of(transform: Transform) -> Iterator[Callable[..., Any]]:
    """Its modules are forgotten afterwards. An error in them names its line."""
    file, _, name = transform.function.rpartition(":")
    with _importing, scratch_folder() as folder:
        for path, source in transform.sources.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(source)
        sys.path.insert(0, str(folder))
        try:
            function = getattr(importlib.import_module(Path(file).stem), name, None)
            if not callable(function):
                raise DataError(f"data.transform: {file} has no function {name}")
            yield function
        except DataError:
            raise
        except (Exception, SystemExit) as error:
            place = place_under(folder, error) or transform.function
            raise DataError(
                f"data.transform: {place}: {type(error).__name__}: {first_words(error, 400)}"
            ) from None
        finally:
            sys.path.remove(str(folder))
            for module_name, module in list(sys.modules.items()):
                if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(folder)):
                    del sys.modules[module_name]
