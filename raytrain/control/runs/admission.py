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


def snapshot_code(home: Home, store: Store, spec: Spec, caller: Caller, access: AccessPolicy | None) -> None:
    """Copies the user's own code and names it in the spec by its hash, so that later edits reach no run."""
    factories = spec.factories
    if not factories:
        spec.code = None
        return
    require_trust(store, spec, caller)
    files = {name: Path(str(section.factory).rpartition(":")[0]) for name, section in factories.items()}
    folders = {file.parent for file in files.values()}
    if len(folders) > 1:
        raise SpecError.at((next(iter(factories)), "factory"), "all factories must be in one folder")
    folder = folders.pop()
    if not folder.is_absolute():  # The spec names an earlier copy, as that of a fork or a rerun does.
        _require_stored_code(home, store, str(spec.code))
        return
    for name, file in files.items():
        if access:
            access.require(str(file), str(file))
        if not file.is_file():
            raise SpecError.at((name, "factory"), f"{file}: no such file")
        factories[name].factory = str(factories[name].factory).rpartition("/")[2]
    spec.code = keep_code(home, folder)


def _require_stored_code(home: Home, store: Store, digest: str) -> None:
    path = home.code / digest / CODE_FILE
    Fetcher(home, store).files([path])
    if not path.exists():
        raise SpecError.at(("code",), "this service does not have that code: leave this key out")


class Admission:
    """Checks one owner's runs against their quotas, at one caller's request."""

    def __init__(self, home: Home, store: Store, owner: str, caller: Caller) -> None:
        self._store = store
        self._caller = caller
        self._quotas = Quotas(home, store, owner)

    def measure(self) -> None:
        """Measures the owner's storage. Call it first, so that no check reads the disk in a transaction."""
        self._quotas.stored_bytes()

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
