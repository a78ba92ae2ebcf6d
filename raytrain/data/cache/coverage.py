"""Decides how each source is read, so that a short run and a validation draw on all parts of it."""

from typing import NamedTuple

from raytrain.data.cache.cutting import FILE_VALIDATION_SHARDS, HUB_VALIDATION_SHARDS, shards_covering
from raytrain.data.loading.plans import ALL_SHARDS
from raytrain.data.sources.readers.blocks import divide
from raytrain.data.sources.recipes import Corpus
from raytrain.spec import Source
from raytrain.utils.formatting import size

# The first shuffle window in tokens. A corpus of so many bytes fits into it with any tokenizer.
FILE_WINDOW = 32_000_000
HUB_WINDOW = 2_000_000
MAX_AWAITED_BYTES = 8 * 2**30  # of a source that a run waits for by default, before its first step
SCORED_FROM_BYTES = 16 * 2**20  # of the sources of `data.validation`, and of those of `data.test`


class Coverage(NamedTuple):
    blocks: tuple[int, ...]  # of each file, if they are read in a spread order
    window_tokens: int | None  # None: the whole source is one window
    scored_shards: int  # the leading ones, from which held-out text is scored
    note: str | None = None
    warning: str | None = None
    is_scored_whole: bool = False


def of_training(source: Source, corpus: Corpus) -> Coverage:
    def window(default: int | None) -> int | None:
        return None if source.shuffle_window == "all" else source.shuffle_window or default

    if corpus.hub:
        return Coverage((), window(HUB_WINDOW), HUB_VALIDATION_SHARDS)
    if corpus.preparation < 3:
        return Coverage((), window(FILE_WINDOW), FILE_VALIDATION_SHARDS)
    division = divide(corpus)
    if division.size <= FILE_WINDOW:
        return Coverage((), window(None), ALL_SHARDS)
    spread = Coverage(division.blocks, window(FILE_WINDOW), FILE_VALIDATION_SHARDS)
    if not division.unseekable or isinstance(source.shuffle_window, int):
        return spread
    cause = f"{division.unseekable} can be read only from its start"
    if source.shuffle_window == "all":
        return Coverage((), None, ALL_SHARDS)
    if division.size <= MAX_AWAITED_BYTES:
        note = (
            f"{cause}, so the run waits until all of {source.name} is tokenized. If it is shuffled already, "
            "`shuffle_window: 32M` starts sooner"
        )
        return Coverage((), None, ALL_SHARDS, note=note)
    warning = (
        f"{cause}, and {source.name} has more than {size(MAX_AWAITED_BYTES)}, so a short run and the "
        "validation see only some of its files. If it is sorted, set `shuffle_window: all`"
    )
    return spread._replace(warning=warning)


def of_scored(corpus: Corpus, room_bytes: int, sources: int) -> Coverage:
    """For one of the sources of `data.validation` or `data.test`. `room_bytes` of it are scored."""
    if corpus.hub or corpus.preparation < 3:
        return Coverage((), None, shards_covering(room_bytes))
    division = divide(corpus)
    enough = max(room_bytes, SCORED_FROM_BYTES // sources)
    if division.size <= enough:
        return Coverage((), None, ALL_SHARDS, is_scored_whole=division.size <= room_bytes)
    return Coverage(division.blocks, None, shards_covering(enough))
