"""Holds a user's runs to the limits that the admin set. Each refusal names its limit."""

from functools import cache

from raytrain.data.sources.access_policy import AccessPolicy
from raytrain.errors import BadInput
from raytrain.home import Home
from raytrain.store import Store
from raytrain.store.runs import JobSize
from raytrain.types.lifecycle import State
from raytrain.types.runs import Priority
from raytrain.utils import formatting as fmt
from raytrain.utils.files import size_of


def access_policy_of(home: Home, store: Store, member: str | None) -> AccessPolicy | None:
    if member is None:
        return None
    bundles = [home.bundles / name for name in store.uploads.bundle_ids(member)]
    return AccessPolicy(store.cluster.settings().allowed, bundles, home.root)


class OverLimit(BadInput):
    def __init__(self, owner: str, option: str, limit: str, instead: str) -> None:
        super().__init__(f"{owner}'s limit {option} is {limit}, and {instead}")


class Quotas:
    def __init__(self, home: Home, store: Store, owner: str) -> None:
        self._home, self._store, self._owner = home, store, owner
        self._policy = store.users.account(owner).policy
        self._size_of = cache(size_of)  # so that a check under the store's lock can follow one outside it

    def check_run(self, size: JobSize, run_id: str) -> None:
        """For an admitted run whose size has changed."""
        self.check_size(size)
        self.check_storage(size.kept_bytes, "the run's checkpoints", run_id)

    def check_size(self, size: JobSize) -> None:
        policy, owner = self._policy, self._owner
        if policy.max_parameters is not None and size.parameters > policy.max_parameters:
            raise OverLimit(
                owner, "max-parameters", f"{policy.max_parameters:,}", f"the model has {size.parameters:,}"
            )
        tokens = size.last_step and size.last_step * size.tokens_per_step
        is_counted = policy.max_tokens is not None and size.tokens_per_step  # a command's are not known
        if is_counted and (tokens is None or tokens > (policy.max_tokens or 0)):
            instead = "the run has no end" if tokens is None else f"the run takes {tokens:,}"
            raise OverLimit(owner, "max-tokens", f"{policy.max_tokens:,}", instead)
        if policy.max_gpus is not None and (gpus := size.demand.gpus) > policy.max_gpus:
            raise OverLimit(owner, "max-gpus", f"{policy.max_gpus:g}", f"the run needs {gpus:g}")

    @property
    def max_seconds(self) -> float:
        """Of a command or a lease."""
        return self._policy.max_time_seconds or self._store.cluster.settings().max_time_seconds

    def check_time(self, seconds: float) -> None:
        if seconds > (limit := self.max_seconds):
            raise OverLimit(
                self._owner, "max-time", fmt.duration(limit), f"this asks for {fmt.duration(seconds)}"
            )

    def allowed_priority(self, wanted: Priority) -> Priority:
        return min(wanted, self._policy.max_priority or wanted, key=list(Priority).index)

    def check_priority(self, priority: str) -> None:
        if (allowed := self.allowed_priority(Priority(priority))) != priority:
            raise OverLimit(self._owner, "max-priority", allowed, f"{priority} is above it")

    def check_queue(self, more: int = 1) -> None:
        if (limit := self._policy.max_queued) is not None:
            counts = self._store.users.unfinished_runs()
            waiting = sum(counts.get((self._owner, state), 0) for state in (State.PREPARING, State.QUEUED))
            if waiting + more > limit:
                raise OverLimit(
                    self._owner, "max-queued", f"{limit:,}", f"this would make {waiting + more:,} wait"
                )

    def stored_bytes(self, but_run: str | None = None) -> int:
        """0 for an owner without a limit, since measuring is slow."""
        return 0 if self._policy.max_storage_bytes is None else self.measure_storage(but_run)

    def measure_storage(self, but_run: str | None = None) -> int:
        return sum(self._store.uploads.files(self._owner).values()) + sum(
            self._size_of(self._home.runs / run_id) if expected is None else expected
            for run_id, expected in self._store.users.kept_bytes(self._owner).items()
            if run_id != but_run
        )

    def check_storage(self, more: int, what: str, but_run: str | None = None) -> None:
        limit, used = self._policy.max_storage_bytes, self.stored_bytes(but_run)
        if limit is not None and used + more > limit:
            instead = (
                f"{what} would add {fmt.size(more)} to {fmt.size(used)}. `raytrain rm` and `gc` free some"
            )
            raise OverLimit(self._owner, "max-storage", fmt.size(limit), instead)
