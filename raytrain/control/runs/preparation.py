"""Takes each preparing run, and each `cache build`, from its sources to its first tokens.

A request passes three stages: fetching the files that it starts from, pinning its data, and waiting until the
cache has built the tokens that it needs. The first two run in threads, so `advance` never waits for them.
"""

import logging
import sqlite3
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import partial
from typing import NamedTuple

from raytrain.control.accounts.quotas import Quotas, access_policy_of
from raytrain.control.fitting.estimates import Timing, with_its_time_settled
from raytrain.control.fitting.resources import admitted_machines, refitted, steps_in_its_time
from raytrain.control.kinds import KINDS
from raytrain.control.models.forks import reset_inherited_validation
from raytrain.control.models.inherited_data import check_held_out_data
from raytrain.control.models.weights import Weights
from raytrain.control.runs.own_code import transform_code
from raytrain.control.runs.parents import take_from_parents
from raytrain.control.specs import spec_of
from raytrain.control.upkeep.ballast import drop_ballast
from raytrain.data.cache.pinning import Pinned
from raytrain.data.cache.readiness import (
    check_trainable,
    descriptions,
    progress_towards,
    samples_of_sources,
    validation_tokens,
    whole,
)
from raytrain.data.cache.token_cache import TokenCache
from raytrain.data.loading.plans import DataPlan, Need, needs_to_finish, needs_to_start
from raytrain.errors import BadInput, Outage, RaytrainError, SpecError
from raytrain.home import Home
from raytrain.scheduling.estimates import Speeds
from raytrain.spec import Spec, parse_spec
from raytrain.spec.budgets import with_samples
from raytrain.spec.intervals import resolve_intervals
from raytrain.store import Store
from raytrain.store.runs import JobSize
from raytrain.store.tokens import PrepareRequest
from raytrain.types.lifecycle import State, Trigger
from raytrain.utils.files import is_disk_full
from raytrain.utils.formatting import storable

log = logging.getLogger(__name__)

PINNING_THREADS = 16
OUTAGE_SECONDS = 3.0
DISK_FULL = "the service's disk is full: free some space, and it goes on by itself"
_NOTHING_TO_FETCH: Future[None] = Future()
_NOTHING_TO_FETCH.set_result(None)


class _Target(NamedTuple):
    """A request's pinned data, and the tokens that the cache must have before the request is done."""

    spec: Spec
    plan: DataPlan
    needs: list[Need]


@dataclass
class _Work:
    """How far one request has come. After a restart it is rebuilt from the store."""

    fetching: Future[None] | None = None
    pinning: Future[Pinned] | None = None
    target: _Target | None = None
    last_reason: str | None = None
    not_before: float = 0.0  # It is set after a full disk.


class Preparation:
    def __init__(self, home: Home, store: Store, cache: TokenCache) -> None:
        self._home = home
        self._store = store
        self._cache = cache
        self._threads = ThreadPoolExecutor(PINNING_THREADS)
        self._work: dict[PrepareRequest, _Work] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._work)

    @property
    def is_pinning(self) -> bool:
        """While data is being pinned, the store does not yet know which cache entries it needs."""
        return any(work.pinning for work in self._work.values())

    def advance(self, heartbeat: Callable[[], None] = lambda: None) -> None:
        requests = self._store.tokens.open_requests()
        self._work = {request: self._work.get(request) or _Work() for request in requests}
        for request, work in self._work.items():
            heartbeat()
            try:
                if time.monotonic() >= work.not_before:
                    self._advance(request, work)
            except Exception as error:
                self._handle_error(request, error)
        self._cache.want(Need(*row) for row in self._store.tokens.needs())
        for key, recipes in self._cache.take_grown().items():
            self._record_counts(key, recipes)

    def _record_counts(self, key: str, recipes: Iterable[str]) -> None:
        layout = self._cache.index.layout(key)
        if layout.counts:
            self._store.tokens.set_counts(recipes, layout.counts, is_whole=layout.complete)

    def _advance(self, request: PrepareRequest, work: _Work) -> None:
        if not work.fetching:
            work.fetching = self._start_fetching(request)
        if not work.fetching.done():
            return
        work.fetching.result()  # This raises the thread's error.
        if request.is_run and not KINDS[request.kind].needs_tokens:
            self._queue_without_tokens(request)
            return

        if work.pinning:
            if not work.pinning.done():
                return
            pinning = work.pinning
            work.pinning = None
            self._record_pinned(request, pinning.result())
        if not work.target:
            values, stored_plan = self._store.tokens.spec_and_plan(request)
            spec = parse_spec(values)
            if stored_plan is None:
                work.pinning = self._start_pinning(request, spec)
                return
            work.target = self._target_of(request, spec, DataPlan.from_json(stored_plan))

        progress = progress_towards(self._cache, work.target.needs)
        if progress.ready:
            self._finish(request, work.target.spec, work.target.plan)
        elif work.last_reason != str(progress):
            work.last_reason = str(progress)
            self._set_reason(request, work.last_reason)

    # Fetching

    def _start_fetching(self, request: PrepareRequest) -> Future[None]:
        """A command has no files, and so never waits for a thread behind runs that fetch their weights."""
        if request.is_run:
            kind = KINDS[request.kind]
            if kind.needs_tokens or kind.pinning(self._home, self._store, request) is not None:
                return self._threads.submit(self._fetch, request)
        return _NOTHING_TO_FETCH

    def _fetch(self, request: PrepareRequest) -> None:
        """Fetches all that a run starts from but its tokens. It waits while the archive is unreachable."""
        while self._store.tokens.is_open(request):
            try:
                take_from_parents(self._home, self._store, request)
                Weights(self._home, self._store).prepare(request.id)
                break
            except Outage as outage:
                self._set_reason(request, f"waiting for its files: {outage}")
                time.sleep(OUTAGE_SECONDS)
        pin = KINDS[request.kind].pinning(self._home, self._store, request)
        if pin:
            pin(partial(self._set_reason, request))

    def _queue_without_tokens(self, request: PrepareRequest) -> None:
        with self._store.transaction():
            if self._store.tokens.is_open(request):
                self._store.runs.transition(request.id, Trigger.READY, "waiting for the scheduler")

    # Pinning

    def _start_pinning(self, request: PrepareRequest, spec: Spec) -> Future[Pinned]:
        access = access_policy_of(self._home, self._store, request.member)

        def pin() -> Pinned:
            code = transform_code(self._home, self._store, spec)
            return self._cache.pin(spec, partial(self._set_reason, request), access, code)

        return self._threads.submit(pin)

    def _record_pinned(self, request: PrepareRequest, pinned: Pinned) -> None:
        needs = [astuple(need) for need in self._all_needs(request, pinned.spec, pinned.plan)]
        recipes = {recipe.id: recipe for recipe in pinned.recipes}
        warnings = pinned.warnings + check_held_out_data(self._store, pinned)
        with self._store.transaction():
            if not self._store.tokens.is_open(request):
                return
            self._store.tokens.pin(request, pinned.spec.to_json(), pinned.plan, recipes, needs)
            if not request.is_run:
                return
            if pinned.spec.checkpoint.start:
                reset_inherited_validation(self._store, request.id, pinned.spec, pinned.plan)
            for note in pinned.notes:
                self._store.history.add_event(request.id, "data", note)
            for warning in warnings:
                self._store.history.add_event(request.id, "warning", warning)

    def _target_of(self, request: PrepareRequest, spec: Spec, plan: DataPlan) -> _Target:
        """A run waits only for its first tokens, unless it counts epochs. A `cache build` waits for all."""
        self._cache.look_again(needs_to_finish(spec, plan))
        if request.is_run and not _counts_its_tokens(spec):
            return _Target(spec, plan, needs_to_start(spec, plan, request.step))
        return _Target(spec, plan, self._all_needs(request, spec, plan))

    def _all_needs(self, request: PrepareRequest, spec: Spec, plan: DataPlan) -> list[Need]:
        needs = needs_to_finish(spec, plan)
        if request.whole:
            return whole(needs)
        if not _counts_its_tokens(spec):
            return needs
        limit = self._store.users.account(request.member).policy.max_tokens if request.member else None
        count = len(plan.sources)
        return whole(needs[:count], limit) + needs[count:]

    # Finishing

    def _finish(self, request: PrepareRequest, spec: Spec, plan: DataPlan) -> None:
        warnings = check_trainable(self._cache.layout, spec, plan)
        for source in (*plan.sources, *plan.validation, *plan.test):
            self._record_counts(source.key, [source.recipe])
        if request.is_run:
            self._queue_run(request, plan, warnings)
            return
        with self._store.transaction():
            if self._store.tokens.is_open(request):
                self._store.tokens.end_build(request.id, None)

    def _queue_run(self, request: PrepareRequest, plan: DataPlan, warnings: list[str]) -> None:
        store = self._store
        run_id = request.id
        if not store.cluster.view() or store.sweeps.is_waiting(run_id):
            return
        run = store.views.get(run_id)
        size = None
        if not run.attempts:
            size = self._refit(request, plan, run.owner)
            if size is None:
                return
        with store.transaction():
            if not store.tokens.is_open(request) or store.sweeps.is_waiting(run_id):
                return
            if size:
                size.spec["priority"] = store.views.get(run_id).priority  # It may have changed meanwhile.
                store.runs.set_size(run_id, size)
                lines = descriptions(self._cache.layout, plan)
                store.history.add_lines(run_id, [(time.time(), f"data: {line}") for line in lines])
                for warning in warnings:
                    store.history.add_event(run_id, "warning", warning)
            store.runs.transition(
                run_id, Trigger.READY, "waiting for the scheduler", event="its first tokens are ready"
            )

    def _refit(self, request: PrepareRequest, plan: DataPlan, owner: str) -> JobSize | None:
        """Sizes a run again now that its data is known. Returns None if it must wait for machines."""
        store = self._store
        spec = spec_of(store, request.id)
        if _counts_its_tokens(spec):
            spec = with_samples(spec, samples_of_sources(self._cache.layout, spec, plan))
            if request.step >= spec.last_step:
                raise BadInput(f"step {request.step:,} leaves nothing to train: raise train.epochs")
        try:
            expected_steps = None
            speeds = None
            if spec.train.time:
                spec = with_its_time_settled(spec, admitted_machines(store, request.id))
                demand = refitted(store, request.id, spec).demand
                expected_steps = steps_in_its_time(spec, demand, Speeds([]))
                speeds = Timing(store).speeds
            resolve_intervals(spec, validation_tokens(self._cache.layout, spec, plan), expected_steps)
            size = refitted(store, request.id, spec, speeds=speeds)
        except SpecError as refusal:
            if self._store.runs.machines(request.id):
                raise
            # The machines that it was admitted for are not recorded, and may have been larger.
            self._set_reason(request, f"waiting for machines: {refusal}")
            return None
        Quotas(self._home, self._store, owner).check_run(size, request.id)
        return size

    def _set_reason(self, request: PrepareRequest, reason: str) -> None:
        if request.is_run:
            self._store.runs.set_reason(request.id, State.PREPARING, reason)
        else:
            self._store.tokens.set_build_reason(request.id, reason)

    # Errors

    def _handle_error(self, request: PrepareRequest, error: Exception) -> None:
        if is_disk_full(error):
            self._wait_for_space(request, error)
            return
        try:
            self._fail(request, error)
        except Exception as store_error:  # Recording a failure needs disk space too.
            if not is_disk_full(store_error):
                raise
            self._wait_for_space(request, store_error)

    def _wait_for_space(self, request: PrepareRequest, error: Exception) -> None:
        """The request starts anew after a pause. Those behind it go on, since they may need less space."""
        if not self._work[request].not_before:
            log.warning("%s waits for disk space: %s", request.id, error)
        self._work[request] = _Work(not_before=time.monotonic() + OUTAGE_SECONDS)
        drop_ballast(self._home)
        with suppress(sqlite3.OperationalError):  # There may be no room even for the reason.
            self._set_reason(request, DISK_FULL)

    def _fail(self, request: PrepareRequest, error: Exception) -> None:
        cause = str(error)
        if not isinstance(error, RaytrainError):
            log.exception("preparing %s failed", request.id)
            cause = f"preparing its data failed: {type(error).__name__}: {error}"
        with self._store.transaction():
            if not self._store.tokens.is_open(request):
                return
            if request.is_run:
                self._store.runs.transition(request.id, Trigger.FAIL, storable(cause))
            else:
                self._store.tokens.end_build(request.id, storable(cause))


def _counts_its_tokens(spec: Spec) -> bool:
    return bool(spec.train.epochs) and not spec.train.samples
