"""The one gate into the queue. Submits, sweeps, retries, resumes and restarts all pass it."""

from collections.abc import Sequence

from raytrain.home import Home
from raytrain.server.callers import Caller
from raytrain.server.factories import require_trust
from raytrain.server.quotas import Quotas
from raytrain.spec import parse_spec
from raytrain.store import Store
from raytrain.store.runs import Shape


class Admission:
    """For one owner's runs, at one caller's request."""

    def __init__(self, home: Home, store: Store, owner: str, caller: Caller) -> None:
        self._store, self._caller = store, caller
        self._quotas = Quotas(home, store, owner)

    def measure(self) -> None:
        """Call it before the transaction, so that no check reads the disk under the store's lock."""
        self._quotas.stored_bytes()

    def check_new(self, shapes: Sequence[Shape], priorities: Sequence[str]) -> None:
        self._check(shapes)
        for priority in () if self._caller.is_admin else set(priorities):
            self._quotas.check_priority(priority)

    def check_again(self, run_id: str) -> None:
        """Its owner's limits and trust may have changed since it was submitted."""
        self._check([self._store.runs.shape(run_id)], run_id)
        if not self._caller.is_admin:
            require_trust(self._store, parse_spec(self._store.runs.spec(run_id)), self._caller)

    def cap_priority(self, run_id: str) -> None:
        """A priority that an admin gave does not last into a member's retry."""
        priority = self._store.views.get(run_id).priority
        if not self._caller.is_admin and (allowed := self._quotas.allowed_priority(priority)) != priority:
            self._store.runs.set_priority(run_id, allowed)

    def _check(self, shapes: Sequence[Shape], run_id: str | None = None) -> None:
        self._quotas.check_queue(len(shapes))
        for shape in shapes:
            self._quotas.check_size(shape)
        what = "the run's checkpoints" if len(shapes) == 1 else "the sweep's checkpoints"
        self._quotas.check_storage(sum(shape.kept_bytes for shape in shapes), what, run_id)
