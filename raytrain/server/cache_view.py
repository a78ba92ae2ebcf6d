"""The token cache's entries, each with how far it is towards what runs need."""

from typing import Literal

from raytrain.data.index import CacheIndex, EntrySummary
from raytrain.data.order import UNBOUNDED
from raytrain.status import CacheEntry
from raytrain.store import Store


def cache_entries(store: Store, index: CacheIndex) -> list[CacheEntry]:
    wanted: dict[str, tuple[int, int]] = {}
    for key, _, tokens, shards in store.tokens.needs():
        before = wanted.get(key, (0, 0))
        wanted[key] = max(tokens, before[0]), max(shards, before[1])
    return [_cache_entry(entry, wanted.get(entry.key)) for entry in index.summaries()]


def _cache_entry(entry: EntrySummary, wanted: tuple[int, int] | None) -> CacheEntry:
    tokens, shards = wanted or (0, 0)
    is_met = entry.complete or (entry.tokens >= tokens and entry.shards >= shards)
    target: int | None = entry.tokens
    if not is_met:
        # A small source ends long before the tokens that were asked of it.
        known = [n for n in (max(tokens, entry.tokens), entry.expected_tokens) if n and n < UNBOUNDED // 2]
        target = min(known, default=None)
    return CacheEntry(
        key=entry.key,
        source=entry.source,
        tokenizer=entry.tokenizer,
        state=_state_of(entry, is_met),
        reason=entry.trouble,
        tokens=entry.tokens,
        target=target,
        percent=100.0 if is_met else target and min(99.9, round(100 * entry.tokens / target, 1)),
        bytes=entry.file_bytes,
        shards=entry.shards,
        shards_built=entry.shards_built,
        hits=entry.hits,
        transfers=entry.transfers,
        in_use=wanted is not None,
        used_at=entry.used_at,
    )


def _state_of(entry: EntrySummary, is_met: bool) -> Literal["building", "ready", "partial", "failed"]:
    if entry.complete:
        return "ready"
    return "failed" if entry.trouble else "partial" if is_met else "building"
