"""The one gate into the queue. Submits, sweeps, retries, resumes and restarts all pass it."""

from collections.abc import Sequence
from pathlib import Path

from raytrain.archive.fetching import Fetcher
from raytrain.artifacts.code import CODE_FILE, keep_code
from raytrain.control.accounts.quotas import Quotas
from raytrain.control.kinds import kind_of
from raytrain.control.kinds.training import require_trust
from raytrain.data.sources.access_policy import AccessPolicy
from raytrain.errors import SpecError
from raytrain.home import Home
from raytrain.spec import Spec
from raytrain.store import Store
from raytrain.store.runs import JobSize
from raytrain.types.runs import KEPT
from raytrain.types.users import Caller


def take_code(home: Home, store: Store, spec: Spec, caller: Caller, access: AccessPolicy | None) -> None:
    """Keeps a copy, and has the spec name it by its hash. A later edit then reaches no run."""
    if not (factories := spec.factories):
        spec.code = None
        return
    key = (next(iter(factories)), "factory")
    require_trust(store, spec, caller)
    files = {name: Path(str(part.factory).rpartition(":")[0]) for name, part in factories.items()}
    if len(folders := {file.parent for file in files.values()}) > 1:
        raise SpecError.at(key, "all factories must be in one folder")
    if not (folder := folders.pop()).is_absolute():
        Fetcher(home, store).files([kept := home.code / str(spec.code) / CODE_FILE])
        if not kept.exists():
            raise SpecError.at(("code",), "this service does not have that code: leave this key out")
        return
    for name, file in files.items():
        if access:
            access.require(str(file), str(file))
        if not file.is_file():
            raise SpecError.at((name, "factory"), f"{file}: no such file")
        factories[name].factory = str(factories[name].factory).rpartition("/")[2]
    spec.code = keep_code(home, folder)


class Admission:
    """For one owner's runs, at one caller's request."""

    def __init__(self, home: Home, store: Store, owner: str, caller: Caller) -> None:
        self._store, self._caller = store, caller
        self._quotas = Quotas(home, store, owner)

    def measure(self) -> None:
        """Call it before the transaction, so that no check reads the disk under the store's lock."""
        self._quotas.stored_bytes()

    def check_new(self, sizes: Sequence[JobSize], priorities: Sequence[str]) -> None:
        self._check(sizes)
        for priority in () if self._caller.is_admin else set(priorities):
            self._quotas.check_priority(priority)

    def check_again(self, run_id: str) -> None:
        """Its owner's limits and trust may have changed since it was submitted."""
        self._check([self._store.runs.size(run_id)], run_id)
        if self._store.runs.kind(run_id) in KEPT and not self._caller.is_admin:
            self._quotas.check_time(self._store.runs.size(run_id).max_seconds or 0)
        kind_of(self._store, run_id).check_trust(self._store, run_id, self._caller)

    def cap_priority(self, run_id: str) -> None:
        """A priority that an admin gave does not last into a member's retry."""
        priority = self._store.views.get(run_id).priority
        if not self._caller.is_admin and (allowed := self._quotas.allowed_priority(priority)) != priority:
            self._store.runs.set_priority(run_id, allowed)

    def _check(self, sizes: Sequence[JobSize], run_id: str | None = None) -> None:
        self._quotas.check_queue(len(sizes))
        for size in sizes:
            self._quotas.check_size(size)
        what = "the run's checkpoints" if len(sizes) == 1 else "the sweep's checkpoints"
        self._quotas.check_storage(sum(size.kept_bytes for size in sizes), what, run_id)
