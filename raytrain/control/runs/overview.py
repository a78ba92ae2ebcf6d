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

RECENT_RUNS = 10
RECENT_SWEEPS = 5


def cache_entries(store: Store, index: CacheIndex) -> list[CacheEntry]:
    wanted: dict[str, tuple[int, int]] = {}  # the most tokens and shards that anybody needs of each entry
    for key, _, tokens, shards in store.tokens.needs():
        most_tokens, most_shards = wanted.get(key, (0, 0))
        wanted[key] = max(tokens, most_tokens), max(shards, most_shards)
    return [_cache_entry(entry, wanted.get(entry.key)) for entry in index.summaries()]


def _cache_entry(entry: EntrySummary, wanted: tuple[int, int] | None) -> CacheEntry:
    tokens, shards = wanted or (0, 0)
    is_met = entry.complete or (entry.tokens >= tokens and entry.shards >= shards)
    target = entry.tokens if is_met else _target_tokens(entry, tokens)
    return CacheEntry(
        key=entry.key,
        source=entry.source,
        tokenizer=entry.tokenizer,
        state=_state_of(entry, is_met),
        reason=entry.trouble,
        tokens=entry.tokens,
        target=target,
        percent=100.0 if is_met else _percent_built(entry, target),
        bytes=entry.file_bytes,
        shards=entry.shards,
        shards_built=entry.shards_built,
        hits=entry.hits,
        transfers=entry.transfers,
        in_use=wanted is not None,
        used_at=entry.used_at,
    )


def _target_tokens(entry: EntrySummary, wanted_tokens: int) -> int | None:
    """A small source ends long before the tokens that were asked of it, so the smaller bound counts."""
    bounds = (max(wanted_tokens, entry.tokens), entry.expected_tokens)
    return min((bound for bound in bounds if bound and bound < UNBOUNDED // 2), default=None)


def _percent_built(entry: EntrySummary, target: int | None) -> float | None:
    if not target:
        return None
    return min(99.9, round(100 * entry.tokens / target, 1))


def _state_of(entry: EntrySummary, is_met: bool) -> Literal["building", "ready", "partial", "failed"]:
    if entry.complete:
        return "ready"
    if entry.trouble:
        return "failed"
    return "partial" if is_met else "building"


def status(home: Home, store: Store, index: CacheIndex, limit: int) -> Status:
    loops = health_of_loops(home)
    with store.snapshot():
        view = store.cluster.view() or ClusterView()
        cache = cache_entries(store, index)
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
    """A sweep has the first state in `precedence` that any of its members has."""
    counts = store.sweeps.counts(row.id)
    precedence = (State.RUNNING, State.QUEUED, State.PAUSED, State.PREPARING, State.CANCELLED, *FINISHED_WELL)
    state = next((state for state in precedence if state in counts), State.FAILED)
    mostly_succeeded = state is State.CANCELLED and counts.get(State.SUCCEEDED, 0) > counts[state]
    if state is State.STOPPED or mostly_succeeded:
        state = State.SUCCEEDED
    return SweepSummary(**row._asdict(), state=state, counts=counts)


def _storage(home: Home, store: Store, cache_bytes: int) -> Storage:
    archive = store.archiving.state()
    budget = store.cluster.settings().cache_budget_bytes
    local = Storage(str(home.root), shutil.disk_usage(home.root).free, cache_bytes, budget)
    if not archive.url:
        return replace(local, warning=_warning_without_an_archive(store))
    return replace(
        local,
        archive=archive.url,
        restored_runs=archive.restored_runs,
        pending_runs=store.archiving.pending_runs(),
        damaged=archive.damaged,
        warning=f"uploads wait, and are tried again: {archive.trouble}" if archive.trouble else None,
    )


def _warning_without_an_archive(store: Store) -> str:
    runs = sum(store.views.counts().values())
    accounts = sum(bool(account.role) for account in store.users.accounts().values())
    lost = f"{plural(runs, 'run')} with {'its model' if runs == 1 else 'their models'}"
    if accounts:
        lost += f", and {plural(accounts, 'account')}"
    return f"a restart that wipes this disk would lose {lost}"
