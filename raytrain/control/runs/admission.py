"""The one gate into the queue. Submits, sweeps, retries, resumes and restarts all pass it."""

from collections.abc import Sequence

from raytrain.control.accounts.quotas import Quotas
from raytrain.control.kinds import kind_of
from raytrain.home import Home
from raytrain.store import Store
from raytrain.store.runs import JobSize
from raytrain.types.runs import KEPT
from raytrain.types.users import Caller


class Admission:
    """Checks one owner's runs against their quotas, at one caller's request."""

    def __init__(self, home: Home, store: Store, owner: str, caller: Caller) -> None:
        self._store = store
        self._caller = caller
        self._quotas = Quotas(home, store, owner)

    @classmethod
    def measured(cls, home: Home, store: Store, owner: str, caller: Caller) -> "Admission":
        """Measures the owner's storage now, so that no check reads the disk in a transaction."""
        admission = cls(home, store, owner, caller)
        admission._quotas.stored_bytes()
        return admission

    def check_new(self, sizes: Sequence[JobSize], priorities: Sequence[str]) -> None:
        self._check_quotas(sizes)
        if not self._caller.is_admin:
            for priority in set(priorities):
                self._quotas.check_priority(priority)

    def check_again(self, run_id: str) -> None:
        """Checks a run that returns to the queue, since its owner's limits and trust may have changed."""
        size = self._store.runs.size(run_id)
        self._check_quotas([size], run_id)
        if self._store.runs.kind(run_id) in KEPT and not self._caller.is_admin:
            self._quotas.check_time(size.max_seconds or 0)
        kind_of(self._store, run_id).check_trust(self._store, run_id, self._caller)

    def cap_priority(self, run_id: str) -> None:
        """When a member retries a run, it loses any priority above their limit that an admin gave it."""
        if self._caller.is_admin:
            return
        priority = self._store.views.get(run_id).priority
        allowed = self._quotas.allowed_priority(priority)
        if allowed != priority:
            self._store.runs.set_priority(run_id, allowed)

    def _check_quotas(self, sizes: Sequence[JobSize], run_id: str | None = None) -> None:
        self._quotas.check_queue(len(sizes))
        for size in sizes:
            self._quotas.check_size(size)
        what = "the run's checkpoints" if len(sizes) == 1 else "the sweep's checkpoints"
        self._quotas.check_storage(sum(size.kept_bytes for size in sizes), what, but_run=run_id)
