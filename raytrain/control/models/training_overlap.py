"""Counts the items of tasks that occur in the text that a run was trained on."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from raytrain.control.models.ancestry import lineage_of
from raytrain.control.models.provenance import entries_of
from raytrain.control.specs import spec_of
from raytrain.data.cache.cutting import Cut, cut_shards
from raytrain.data.cache.entries import CacheEntrySpec
from raytrain.data.cache.index import CacheIndex, shard_path
from raytrain.data.cache.shards import DamagedShard, map_shard
from raytrain.data.loading.plans import DataPlan, mixture_of, orders_of
from raytrain.data.loading.scoring import stretches_of
from raytrain.data.selection.contamination import ItemIndex, ItemText
from raytrain.data.selection.sections import Section, sections_of
from raytrain.data.sources.recipes import digest_of
from raytrain.data.tokenizers.store import TokenizerStore
from raytrain.data.tokenizers.text import encoder_of
from raytrain.errors import DataError, RaytrainError
from raytrain.evaluation.reading import item_texts
from raytrain.home import Home
from raytrain.store import Store
from raytrain.types.scores import TrainingOverlap
from raytrain.types.token_flags import ID_BITS

MAX_SEARCHED_TOKENS = 250_000_000  # of each source
ASSUMED_CHARS_PER_TOKEN = 8  # where the cache no longer tells. Too many is the safer mistake.


class _Unreadable(Exception):
    pass


class OverlapCounter:
    def __init__(self, home: Home, store: Store, texts: Mapping[str, Sequence[ItemText]]) -> None:
        """`texts` has the items of each task, by its digest."""
        self._home = home
        self._store = store
        self._cache = CacheIndex(home.cache)
        self._digests = [digest for digest, items in texts.items() for _ in items]
        self._items = [item for items in texts.values() for item in items]

    @cached_property
    def _index(self) -> ItemIndex:
        return ItemIndex(self._items)

    def of(self, run_id: str) -> TrainingOverlap:
        """A model has also seen the text of the runs that it starts from or learns from."""
        lineage = lineage_of(self._store, run_id)
        steps = {each.run: int(each.at) for each in lineage if each.run and each.at and each.at.isdecimal()}
        steps[run_id] = self._store.views.get(run_id).step
        found: set[int] = set()
        notes = []
        for each, step in steps.items():
            try:
                numbers, is_whole = self._found_in_a_run(each, step)
            except _Unreadable:
                if each == run_id:
                    return TrainingOverlap(
                        {}, "Its training text is gone or changed, so it was not searched."
                    )
                notes.append(f"The training text of {each} is gone or changed, so it was not searched.")
                continue
            found |= numbers
            if not is_whole:
                notes.append(
                    f"Only {MAX_SEARCHED_TOKENS:,} tokens of each source were searched for the items."
                )
        if any(not each.run for each in lineage):
            notes.append("It comes from a model whose own training text is not known, and was not searched.")
        counts = dict.fromkeys(self._digests, 0)
        for number in found:
            counts[self._digests[number]] += 1
        return TrainingOverlap(counts, " ".join(dict.fromkeys(notes)))

    def _found_in_a_run(self, run_id: str, step: int) -> tuple[set[int], bool]:
        """Each source is searched as far as the shuffle windows that the run has drawn from by that step."""
        spec = spec_of(self._store, run_id)
        plan = DataPlan.from_json(self._store.runs.data_plan(run_id))
        draws = mixture_of(spec).counts(step * spec.train.batch_size)
        entries = [entry for use, _, _, entry in entries_of(self._store, run_id) if use == "training"]
        found: set[int] = set()
        are_all_whole = True
        for entry, order, drawn in zip(entries, orders_of(spec, plan), draws, strict=False):
            numbers, is_whole = self._found_in(entry, order.tokens_needed(drawn), plan.tokenizer)
            found.update(numbers)
            are_all_whole &= is_whole
        return found, are_all_whole

    def _found_in(self, entry: CacheEntrySpec, tokens: int, tokenizer: str | None) -> tuple[list[int], bool]:
        """The numbers of the items, and whether all of those tokens were searched."""
        name = f"overlap:{digest_of(entry.key, tokens, list(dict.fromkeys(self._digests)))}"
        known = self._cache.recall(name)
        if known is None:
            known = json.dumps(self._search(entry, tokens, tokenizer))
            self._cache.remember(name, known)
        numbers, is_whole = json.loads(known)
        return numbers, is_whole

    def _search(self, entry: CacheEntrySpec, tokens: int, tokenizer: str | None) -> tuple[list[int], bool]:
        # Files are faster to read than tokens are to decode, but a stream would be downloaded again.
        readers = [self._read_from_the_source(entry), self._decoded_from_the_cache(entry, tokenizer)]
        for shards in reversed(readers) if entry.corpus.hub else readers:
            with suppress(RaytrainError, DamagedShard):
                found: set[int] = set()
                searched = 0
                for texts, length in shards if tokens else ():
                    if searched >= MAX_SEARCHED_TOKENS:
                        return sorted(found), False
                    found |= self._index.items_in(texts)
                    searched += length
                    if searched >= tokens:
                        break
                return sorted(found), True
        raise _Unreadable

    def _read_from_the_source(self, entry: CacheEntrySpec) -> Iterator[tuple[list[str], int]]:
        """The training text of each shard, and its tokens."""
        if entry.corpus.tokenized:
            raise DataError("it holds no text")
        known = self._cache.layout(entry.key).shards
        for cut in cut_shards(entry, item_texts):
            texts = _training_texts(cut)
            assumed = sum(map(len, texts)) // ASSUMED_CHARS_PER_TOKEN
            yield texts, known[cut.number].train_tokens if cut.number < len(known) else assumed

    def _decoded_from_the_cache(
        self, entry: CacheEntrySpec, tokenizer: str | None
    ) -> Iterator[tuple[list[str], int]]:
        layout = self._cache.layout(entry.key)
        if tokenizer:
            encoder = encoder_of(TokenizerStore(self._home.tokenizers).get(tokenizer))
            for number, info in enumerate(layout.shards):
                rows = map_shard(shard_path(self._home.cache, entry.key, number), info.checksum).train
                texts = [
                    encoder.decode((ids.astype("u4") & ID_BITS).tolist()) for ids, _ in stretches_of([rows])
                ]
                yield texts, info.train_tokens
        if not (tokenizer and layout.complete):
            raise DataError("the cache has too little of it")


def _training_texts(cut: Cut) -> list[str]:
    sections = sections_of(piece for piece in cut.pieces if not piece.held_out)
    return [str(section.content) for section in sections if isinstance(section, Section)]
