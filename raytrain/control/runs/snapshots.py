"""Builds the snapshot that the scheduler's `plan` decides on."""

import json
from collections.abc import Mapping, Sequence
from types import MappingProxyType

from raytrain.control.accounts.usage import current_accounts
from raytrain.control.fitting.estimates import Timing
from raytrain.scheduling.estimates import START_SECONDS
from raytrain.scheduling.snapshot import Elastic, Node, Policy, Running, Snapshot, UserShare, Waiting
from raytrain.store import Store
from raytrain.store.accounts.users import Account
from raytrain.store.attempts import OpenAttempt
from raytrain.store.queue import Scheduled
from raytrain.types.runs import KEPT


def snapshot_of(
    store: Store,
    waiting: Sequence[Scheduled],
    nodes: Sequence[Node],
    reserved: frozenset[str],
    now: float,
    elastic: Mapping[str, Elastic] = MappingProxyType({}),
) -> Snapshot:
    with store.snapshot():
        timing = Timing(store)
        attempts = store.attempts.open()
        accounts = current_accounts(store, now)
        policy = Policy(min_run_seconds=store.cluster.settings().min_run_seconds)
    running = [_running(attempt, timing, policy, elastic.get(attempt.id.run)) for attempt in attempts]
    queue = [_waiting(run, timing) for run in waiting]
    users = {name: _share(account) for name, account in accounts.items()}
    return Snapshot(nodes, queue, running, users, reserved, policy)


def _running(attempt: OpenAttempt, timing: Timing, policy: Policy, elastic: Elastic | None) -> Running:
    run = timing.on_workers[attempt.id.run]
    # Until a run has been measured, a guess that it is about to end must not shield it from preemption.
    least_seconds = 0.0 if run.step_seconds or attempt.holding else 2 * policy.leaving_seconds
    slots = attempt.slots
    if elastic:
        slots = slots[: elastic.sizes[0]]
    elif attempt.next_slots:
        slots = tuple(dict.fromkeys((*slots, *attempt.next_slots)))
    return Running(
        id=run.id,
        user=run.owner,
        slots=slots,
        started_at=attempt.held_since or attempt.started_at,
        seconds_left=max(least_seconds, timing.seconds_left(run)),
        priority=run.priority,
        parameters=run.parameters,
        stopping=attempt.is_leaving,
        borrowed_from=attempt.borrowed_from,
        was_overdue=attempt.was_overdue,
        is_preemptible=run.is_preemptible,
        has_only_a_limit=run.kind in KEPT and run.reported_seconds_left is None,
        measured_seconds_left=run.reported_seconds_left if run.kind in KEPT else None,
        elastic=elastic,
    )


def _waiting(run: Scheduled, timing: Timing) -> Waiting:
    return Waiting(
        id=run.id,
        user=run.owner,
        demand=run.demand,
        seconds=START_SECONDS + timing.seconds_left(run),
        queued_at=run.queued_at,
        priority=run.priority,
        not_before=run.not_before,
        avoid=tuple(json.loads(run.full_nodes)) if run.full_nodes else (),
        is_preemptible=run.is_preemptible,
        has_only_a_limit=run.kind in KEPT,
    )


def _share(account: Account) -> UserShare:
    return UserShare(
        weight=account.policy.weight,
        usage=account.usage,
        max_gpus=account.policy.max_gpus,
        max_running=account.policy.max_running,
        last_overdue_start=account.last_overdue_start,
    )
