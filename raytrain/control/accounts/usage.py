"""What each user has had of the cluster."""

import time
from collections import defaultdict

from raytrain.scheduling.usage import accrued, decayed, rate_of
from raytrain.store import Store
from raytrain.store.accounts.users import Account
from raytrain.types.lifecycle import State
from raytrain.types.users import Usage


def current_accounts(store: Store, now: float) -> dict[str, Account]:
    """Each user's use up to now, open attempts included."""
    accounts = defaultdict(Account, store.users.accounts())
    for name, account in accounts.items():
        accounts[name] = account.plus(decayed(account.usage, now - account.usage_at), now)
    for attempt in store.attempts.open():
        account, seconds = accounts[attempt.owner], max(0.0, now - attempt.started_at)
        usage = account.usage + accrued(rate_of(attempt.slots), seconds)
        accounts[attempt.owner] = account.plus(usage, now, attempt.slots, seconds)
    return accounts


def usage_of_all(store: Store) -> list[Usage]:
    with store.snapshot():
        accounts, counts = current_accounts(store, time.time()), store.users.unfinished_runs()
        owners = store.users.owners()
    accounts = (active := {owner: Account() for owner, _ in counts}) | accounts
    # A name that was mistyped, or a member who is gone, takes nothing from the others.
    weights = {
        name: account.policy.weight
        for name, account in accounts.items()
        if account.role or name in active or (name in owners and not account.was_removed)
    }
    total, used = sum(weights.values()), sum(account.usage for account in accounts.values())
    return [
        Usage(
            name,
            account.policy,
            fair_share=weights[name] / total if name in weights else 0.0,
            recent_share=account.usage / used if used else 0.0,
            gpu_hours=account.gpu_seconds / 3600,
            cpu_hours=account.cpu_seconds / 3600,
            running=counts.get((name, State.RUNNING), 0),
            waiting=counts.get((name, State.QUEUED), 0) + counts.get((name, State.PREPARING), 0),
        )
        for name, account in sorted(accounts.items())
    ]
