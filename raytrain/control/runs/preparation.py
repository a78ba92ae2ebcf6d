"""Takes each preparing run, and each `cache build`, from its sources to its first tokens."""

import logging
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import partial

from raytrain.control.accounts.quotas import Quotas, access_policy_of
from raytrain.control.fitting.resources import refitted
from raytrain.control.kinds import KINDS
from raytrain.control.models.forks import reset_inherited_validation
from raytrain.control.models.weights import Weights
from raytrain.control.specs import spec_of
from raytrain.control.upkeep.ballast import drop_ballast
from raytrain.data.cache.pinning import Pinned
from raytrain.data.cache.readiness import check_trainable, descriptions, progress_towards, whole
from raytrain.data.cache.token_cache import TokenCache
from raytrain.data.loading.plans import DataPlan, Need, needs_to_finish, needs_to_start
from raytrain.errors import Outage, RaytrainError, SpecError
from raytrain.home import Home
from raytrain.spec import Spec, parse_spec
from raytrain.store import Store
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


@dataclass
class _Work:
    fetching: Future[None] | None = None
    pinning: Future[Pinned] | None = None
    pinned: tuple[Spec, DataPlan, list[Need]] | None = None  # with the needs that end the order
    said: str | None = None
    not_before: float = 0.0  # after a full disk


class Preparation:
    def __init__(self, home: Home, store: Store, cache: TokenCache) -> None:
        self._home, self._store, self._cache = home, store, cache
        self._threads = ThreadPoolExecutor(PINNING_THREADS)
        self._work: dict[PrepareRequest, _Work] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._work)

    @property
    def is_pinning(self) -> bool:
        """An entry that is being pinned is not yet known to be needed."""
        return any(work.pinning for work in self._work.values())

    def advance(self, heartbeat: Callable[[], None] = lambda: None) -> None:
        orders = self._store.tokens.open_orders()
        self._work = {order: self._work.get(order) or _Work() for order in orders}
        for order, work in self._work.items():
            heartbeat()
            try:
                if time.monotonic() >= work.not_before:
                    self._advance(order, work)
            except Exception as error:
                self._handle(order, error)
        self._cache.want(Need(*row) for row in self._store.tokens.needs())

    def _has_files_to_gather(self, order: PrepareRequest) -> bool:
        """A command has none, and so never waits for a thread behind runs that fetch their weights."""
        if not order.is_run:
            return False
        kind = KINDS[order.kind]
        return kind.needs_tokens or kind.pinning(self._home, self._store, order) is not None

    def _gather(self, order: PrepareRequest) -> None:
        """What a run starts from, other than its tokens. It waits for an archive that is away."""
        while self._store.tokens.is_open(order):
            try:
                Weights(self._home, self._store).prepare(order.id)
                break
            except Outage as outage:
                self._say(order, f"waiting for its files: {outage}")
                time.sleep(OUTAGE_SECONDS)
        if pin := KINDS[order.kind].pinning(self._home, self._store, order):
            pin(partial(self._say, order))

    def _advance(self, order: PrepareRequest, work: _Work) -> None:
        if not work.fetching:
            if self._has_files_to_gather(order):
                work.fetching = self._threads.submit(self._gather, order)
            else:
                work.fetching = _NOTHING_TO_FETCH
        if not work.fetching.done():
            return
        work.fetching.result()
        if order.is_run and not KINDS[order.kind].needs_tokens:
            with self._store.transaction():
                if self._store.tokens.is_open(order):
                    self._store.runs.transition(order.id, Trigger.READY, "waiting for the scheduler")
            return
        if work.pinning:
            if not work.pinning.done():
                return
            pinning, work.pinning = work.pinning, None
            self._record(order, pinning.result())
        if not work.pinned:
            values, stored_plan = self._store.tokens.spec_and_plan(order)
            spec = parse_spec(values)
            if stored_plan is None:
                access = access_policy_of(self._home, self._store, order.member)
                work.pinning = self._threads.submit(self._cache.pin, spec, partial(self._say, order), access)
                return
            plan = DataPlan.from_json(stored_plan)
            self._cache.look_again(needs_to_finish(spec, plan))
            needs = needs_to_start(spec, plan, order.step) if order.is_run else _all_needs(order, spec, plan)
            work.pinned = spec, plan, needs
        spec, plan, needs = work.pinned
        progress = progress_towards(self._cache, needs)
        if progress.ready:
            self._finish(order, spec, plan)
        elif work.said != str(progress):
            work.said = str(progress)
            self._say(order, work.said)

    def _record(self, order: PrepareRequest, pinned: Pinned) -> None:
        needs = [astuple(need) for need in _all_needs(order, pinned.spec, pinned.plan)]
        recipes = {recipe.id: recipe for recipe in pinned.recipes}
        with self._store.transaction():
            if self._store.tokens.is_open(order):
                self._store.tokens.pin(order, pinned.spec.to_json(), pinned.plan, recipes, needs)
                if order.is_run and pinned.spec.checkpoint.start:
                    reset_inherited_validation(self._store, order.id, pinned.spec, pinned.plan)
                for note in pinned.notes if order.is_run else ():
                    self._store.history.add_event(order.id, "data", note)
                for warning in pinned.warnings if order.is_run else ():
                    self._store.history.add_event(order.id, "warning", warning)

    def _finish(self, order: PrepareRequest, spec: Spec, plan: DataPlan) -> None:
        store, warnings = self._store, check_trainable(self._cache.layout, spec, plan)
        if not order.is_run:
            with store.transaction():
                if store.tokens.is_open(order):
                    store.tokens.end_build(order.id, None)
            return
        if not store.cluster.view() or store.sweeps.is_waiting(order.id):
            return
        run, size = store.views.get(order.id), None
        if not run.attempts:  # the vocabulary is known now
            spec = spec_of(store, order.id)
            try:
                size = refitted(store, order.id, spec)
            except SpecError as refusal:
                if store.runs.machines(order.id):
                    raise
                self._say(order, f"waiting for machines: {refusal}")  # it may have been admitted for more
                return
            Quotas(self._home, store, run.owner).check_run(size, order.id)
        with store.transaction():
            if not store.tokens.is_open(order) or store.sweeps.is_waiting(order.id):
                return
            if size:
                size.spec["priority"] = store.views.get(order.id).priority  # it may have changed meanwhile
                store.runs.set_size(order.id, size)
                described = descriptions(self._cache.layout, plan)
                store.history.add_lines(order.id, [(time.time(), f"data: {line}") for line in described])
                for warning in warnings:
                    store.history.add_event(order.id, "warning", warning)
            store.runs.transition(
                order.id, Trigger.READY, "waiting for the scheduler", "its first tokens are ready"
            )

    def _say(self, order: PrepareRequest, reason: str) -> None:
        if order.is_run:
            self._store.runs.set_reason(order.id, State.PREPARING, reason)
        else:
            self._store.tokens.set_build_reason(order.id, reason)

    def _handle(self, order: PrepareRequest, error: Exception) -> None:
        try:
            if is_disk_full(error):
                raise error
            self._fail(order, error)
        except Exception as cause:  # recording a failure needs space too
            if not is_disk_full(cause):
                raise
            self._wait_for_space(order, cause)

    def _wait_for_space(self, order: PrepareRequest, error: Exception) -> None:
        """It starts anew after a pause. The orders behind it go on, and may need less space."""
        if not self._work[order].not_before:
            log.warning("%s waits for disk space: %s", order.id, error)
        self._work[order] = _Work(not_before=time.monotonic() + OUTAGE_SECONDS)
        drop_ballast(self._home)
        with suppress(sqlite3.OperationalError):  # not even the reason fits
            self._say(order, DISK_FULL)

    def _fail(self, order: PrepareRequest, error: Exception) -> None:
        cause = str(error)
        if not isinstance(error, RaytrainError):
            log.exception("preparing %s failed", order.id)
            cause = f"preparing its data failed: {type(error).__name__}: {error}"
        with self._store.transaction():
            if not self._store.tokens.is_open(order):
                return
            if order.is_run:
                self._store.runs.transition(order.id, Trigger.FAIL, storable(cause))
            else:
                self._store.tokens.end_build(order.id, storable(cause))


def _all_needs(order: PrepareRequest, spec: Spec, plan: DataPlan) -> list[Need]:
    needs = needs_to_finish(spec, plan)
    return whole(needs) if order.whole else needs
