"""The service at a glance, for `status` and the page."""

import shutil
from dataclasses import replace

from raytrain.data.index import CacheIndex
from raytrain.heartbeats import health_of_loops, warnings_about
from raytrain.home import Home
from raytrain.lifecycle import FINISHED_WELL, State
from raytrain.runs import Run
from raytrain.server.cache_view import cache_entries
from raytrain.server.callers import NOBODY, Caller
from raytrain.status import ClusterView, Status, Storage
from raytrain.store import Store
from raytrain.store.sweeps import SweepRow
from raytrain.sweeps import SweepSummary
from raytrain.words import plural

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
            warnings=warnings_about(loops),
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


def for_anyone(runs: list[Run]) -> list[Run]:
    """A reason may name files."""
    return [
        replace(run, reason=run.reason if run.place else None, workers=[], publishing=None, warning=None)
        for run in runs
    ]


def as_seen_by(caller: Caller, status: Status) -> Status:
    if caller is not NOBODY:
        return status
    lists = {name: for_anyone(getattr(status, name)) for name in ("running", "queued", "paused", "recent")}
    storage = replace(
        status.storage, home="", archive=status.storage.archive and "an archive", damaged=[], warning=None
    )
    return replace(status, **lists, cache=[], storage=storage)  # type: ignore[arg-type]
