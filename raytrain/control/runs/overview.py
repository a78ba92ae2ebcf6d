"""The service at a glance, for `status` and the page."""

import shutil
from dataclasses import replace
from typing import Literal

from raytrain.control.fitting import unusable_gpus
from raytrain.control.upkeep.health import health_of_loops, warnings_about
from raytrain.data.cache.index import CacheIndex, EntrySummary
from raytrain.data.loading.order import UNBOUNDED
from raytrain.home import Home
from raytrain.store import Store
from raytrain.store.sweeps import SweepRow
from raytrain.types.lifecycle import FINISHED_WELL, State
from raytrain.types.status import CacheEntry, ClusterView, Status, Storage
from raytrain.types.sweeps import SweepSummary
from raytrain.utils.formatting import plural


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


RECENT_RUNS, RECENT_SWEEPS = 10, 5


def status(home: Home, store: Store, index: CacheIndex, limit: int) -> Status:
    loops = health_of_loops(home)
    with store.snapshot():
        view, cache = store.cluster.view() or ClusterView(), cache_entries(store, index)
        return Status(
            running=store.views.search([State.RUNNING])[::-1],
            queued=store.views.waiting(limit),
            paused=store.views.search([State.PAUSED], limit=limit),
            recent=store.views.recent(RECENT_RUNS),
            workers=view.workers,
            coming=view.coming,
            sweeps=[summary_of(store, row) for row in store.sweeps.newest(RECENT_SWEEPS)],
            totals=store.views.totals(),
            cache=cache,
            storage=_storage(home, store, sum(entry.bytes for entry in cache)),
            loops=loops,
            warnings=[*warnings_about(loops), *unusable_gpus.warnings_of(view)],
        )


def summary_of(store: Store, row: SweepRow) -> SweepSummary:
    counts = store.sweeps.counts(row.id)
    order = (State.RUNNING, State.QUEUED, State.PAUSED, State.PREPARING, State.CANCELLED, *FINISHED_WELL)
    state = next((state for state in order if state in counts), State.FAILED)
    if state is State.STOPPED or (
        state is State.CANCELLED and counts.get(State.SUCCEEDED, 0) > counts[state]
    ):
        state = State.SUCCEEDED
    return SweepSummary(**row._asdict(), state=state, counts=counts)


def _storage(home: Home, store: Store, cache_bytes: int) -> Storage:
    archive, budget = store.archiving.state(), store.cluster.settings().cache_budget_bytes
    local = Storage(str(home.root), shutil.disk_usage(home.root).free, cache_bytes, budget)
    if archive.url:
        pending = store.archiving.pending_runs()
        return replace(
            local,
            archive=archive.url,
            restored_runs=archive.restored_runs,
            pending_runs=pending,
            damaged=archive.damaged,
            warning=archive.trouble and f"uploads wait, and are tried again: {archive.trouble}",
        )
    runs = sum(store.views.counts().values())
    accounts = sum(bool(account.role) for account in store.users.accounts().values())
    lost = f"{plural(runs, 'run')} with {'its model' if runs == 1 else 'their models'}" + (
        f", and {plural(accounts, 'account')}" if accounts else ""
    )
    return replace(local, warning=f"a restart that wipes this disk would lose {lost}")
