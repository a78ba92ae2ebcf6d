"""From the store to what `plan` is given."""

import json
from collections.abc import Sequence

from raytrain.control.accounts.usage import current_accounts
from raytrain.control.fitting.estimates import Timing
from raytrain.scheduling.estimates import START_SECONDS
from raytrain.scheduling.snapshot import Node, Policy, Running, Snapshot, UserShare, Waiting
from raytrain.store import Store
from raytrain.store.queue import Scheduled


def snapshot_of(
    store: Store, waiting: Sequence[Scheduled], nodes: Sequence[Node], reserved: frozenset[str], now: float
) -> Snapshot:
    with store.snapshot():
        timing, attempts, accounts = Timing(store), store.attempts.open(), current_accounts(store, now)
        policy = Policy(min_run_seconds=store.cluster.settings().min_run_seconds)
    running = []
    for attempt in attempts:
        run = timing.on_workers[attempt.id.run]
        # Until a run has been measured, a guess that it is about to end must not shield it from preemption.
        least = 0.0 if run.step_seconds or attempt.holding else 2 * policy.leaving_seconds
        running.append(
            Running(
                id=run.id,
                user=run.owner,
                slots=attempt.slots,
                started_at=attempt.started_at,
                seconds_left=max(least, timing.seconds_left(run)),
                priority=run.priority,
                parameters=run.parameters,
                stopping=attempt.is_yielding or not attempt.is_current,
                borrowed_from=attempt.borrowed_from,
                was_overdue=attempt.was_overdue,
                is_preemptible=run.is_preemptible,
            )
        )
    queue = [
        Waiting(
            id=run.id,
            user=run.owner,
            demand=run.demand,
            seconds=START_SECONDS + timing.seconds_left(run),
            queued_at=run.queued_at,
            priority=run.priority,
            not_before=run.not_before,
            avoid=tuple(json.loads(run.full_nodes)) if run.full_nodes else (),
            is_preemptible=run.is_preemptible,
        )
        for run in waiting
    ]
    users = {
        name: UserShare(
            a.policy.weight, a.usage, a.policy.max_gpus, a.policy.max_running, a.last_overdue_start
        )
        for name, a in accounts.items()
    }
    return Snapshot(nodes, queue, running, users, reserved, policy)
