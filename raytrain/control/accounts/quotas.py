"""Holds a user's runs to the limits that the admin set. Each refusal names its limit."""

from functools import cache
from pathlib import Path

from raytrain.data.sources.access_policy import AccessPolicy
from raytrain.errors import BadInput, Forbidden
from raytrain.home import Home
from raytrain.store import Store
from raytrain.store.runs import JobSize
from raytrain.types.lifecycle import State
from raytrain.types.runs import Priority
from raytrain.types.users import Caller
from raytrain.utils import formatting as fmt
from raytrain.utils.files import size_of


def access_policy_of(home: Home, store: Store, member: str | None) -> AccessPolicy | None:
    """Returns what a member may read. An admin, who is given as None, has no policy."""
    if member is None:
        return None
    bundles = bundle_folders(home, store, member)
    return AccessPolicy(store.cluster.settings().allowed, bundles, home.root)


def access_policy_for(home: Home, store: Store, caller: Caller) -> AccessPolicy | None:
    return access_policy_of(home, store, None if caller.is_admin else caller.name)


def bundle_folders(home: Home, store: Store, member: str) -> list[Path]:
    """Returns the folders of a member's uploads."""
    return [home.bundles / name for name in store.uploads.bundle_ids(member)]


class OverLimit(BadInput):
    def __init__(self, owner: str, option: str, limit: str, excess: str) -> None:
        super().__init__(f"{owner}'s limit {option} is {limit}, and {excess}")


class Quotas:
    def __init__(self, home: Home, store: Store, owner: str) -> None:
        self._home = home
        self._store = store
        self._owner = owner
        self._policy = store.users.account(owner).policy
        # Sizes are cached, so that a check in a transaction can reuse what was measured before it.
        self._size_of = cache(size_of)

    def check_run(self, size: JobSize, run_id: str) -> None:
        """Checks an admitted run whose size has changed."""
        self.check_size(size)
        self.check_storage(size.kept_bytes, "the run's checkpoints", but_run=run_id)

    def check_size(self, size: JobSize) -> None:
        self._check_parameters(size.parameters)
        self._check_tokens(size)
        self._check_gpus(size.demand.gpus)

    def _check_parameters(self, parameters: int) -> None:
        limit = self._policy.max_parameters
        if limit is not None and parameters > limit:
            raise OverLimit(self._owner, "max-parameters", f"{limit:,}", f"the model has {parameters:,}")

    def _check_tokens(self, size: JobSize) -> None:
        limit = self._policy.max_tokens
        if limit is None or not size.tokens_per_step:  # A command's tokens are not known.
            return
        if size.last_step is None or size.is_estimated:
            excess = "the run has no end in tokens: stop.tokens gives it one"
            raise OverLimit(self._owner, "max-tokens", f"{limit:,}", excess)
        tokens = size.last_step * size.tokens_per_step
        if tokens > limit:
            raise OverLimit(self._owner, "max-tokens", f"{limit:,}", f"the run takes {tokens:,}")

    def _check_gpus(self, gpus: float) -> None:
        limit = self._policy.max_gpus
        if limit is not None and gpus > limit:
            raise OverLimit(self._owner, "max-gpus", f"{limit:g}", f"the run needs {gpus:g}")

    @property
    def max_seconds(self) -> float:
        """The longest time that a command or a lease may ask for."""
        return self._policy.max_time_seconds or self._store.cluster.settings().max_time_seconds

    def check_time(self, seconds: float) -> None:
        limit = self.max_seconds
        if seconds > limit:
            excess = f"this asks for {fmt.duration(seconds)}"
            raise OverLimit(self._owner, "max-time", fmt.duration(limit), excess)

    def allowed_priority(self, wanted: Priority) -> Priority:
        return min(wanted, self._policy.max_priority or wanted, key=list(Priority).index)

    def check_priority(self, priority: str) -> None:
        allowed = self.allowed_priority(Priority(priority))
        if allowed != priority:
            raise OverLimit(self._owner, "max-priority", allowed, f"{priority} is above it")

    def check_queue(self, more: int = 1) -> None:
        limit = self._policy.max_queued
        if limit is None:
            return
        counts = self._store.users.unfinished_runs()
        waiting = sum(counts.get((self._owner, state), 0) for state in (State.PREPARING, State.QUEUED))
        if waiting + more > limit:
            excess = f"this would make {waiting + more:,} wait"
            raise OverLimit(self._owner, "max-queued", f"{limit:,}", excess)

    def stored_bytes(self, but_run: str | None = None) -> int:
        """Returns 0 for an owner without a storage limit, since measuring is slow."""
        if self._policy.max_storage_bytes is None:
            return 0
        return self.measure_storage(but_run)

    def measure_storage(self, but_run: str | None = None) -> int:
        """Adds up the owner's uploads and runs. A run with an expected size counts with that size."""
        total = sum(self._store.uploads.files(self._owner).values())
        for run_id, expected in self._store.users.kept_bytes(self._owner).items():
            if run_id != but_run:
                total += self._size_of(self._home.runs / run_id) if expected is None else expected
        return total

    def check_storage(self, more: int, what: str, but_run: str | None = None) -> None:
        limit = self._policy.max_storage_bytes
        used = self.stored_bytes(but_run)
        if limit is not None and used + more > limit:
            excess = (
                f"{what} would add {fmt.size(more)} to {fmt.size(used)}. `raytrain rm` and `gc` free some"
            )
            raise OverLimit(self._owner, "max-storage", fmt.size(limit), excess)


def may_run_code(store: Store, caller: Caller) -> bool:
    return caller.is_admin or store.users.account(caller.name or "").policy.may_run_code


def require_trust_for_own_model(store: Store, caller: Caller) -> None:
    """For scoring such a model, or talking to it."""
    if not may_run_code(store, caller):
        raise Forbidden(
            "a model of its own code runs only for those whom the admin trusts: `user set --may-run-code`"
        )
