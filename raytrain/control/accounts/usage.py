"""How much of the cluster each user has used, and what their fair share is."""

import time
from collections import defaultdict

from raytrain.scheduling.usage import accrued, decayed, rate_of
from raytrain.store import Store
from raytrain.store.accounts.users import Account
from raytrain.types.lifecycle import State
from raytrain.types.users import Usage


def current_accounts(store: Store, now: float) -> dict[str, Account]:
    """Returns each user's account with its usage up to now, including that of open attempts."""
    accounts = defaultdict(Account, store.users.accounts())
    for name, account in accounts.items():
        accounts[name] = account.plus(decayed(account.usage, now - account.usage_at), now)
    for attempt in store.attempts.open():
        account = accounts[attempt.owner]
        seconds = max(0.0, now - attempt.started_at)
        usage = account.usage + accrued(rate_of(attempt.slots), seconds)
        accounts[attempt.owner] = account.plus(usage, now, attempt.slots, seconds)
    return accounts


def usage_of_all(store: Store) -> list[Usage]:
    with store.snapshot():
        accounts = current_accounts(store, time.time())
        counts = store.users.unfinished_runs()
        owners = store.users.owners()
    active = {owner for owner, _ in counts}
    accounts = {owner: Account() for owner, _ in counts} | accounts
    # A mistyped name or a removed member gets no weight, so that it does not shrink the others' shares.
    weights = {
        name: account.policy.weight
        for name, account in accounts.items()
        if account.role or name in active or (name in owners and not account.was_removed)
    }
    total_weight = sum(weights.values())
    total_usage = sum(account.usage for account in accounts.values())
    return [
        Usage(
            name,
            account.policy,
            fair_share=weights[name] / total_weight if name in weights else 0.0,
            recent_share=account.usage / total_usage if total_usage else 0.0,
            gpu_hours=account.gpu_seconds / 3600,
            cpu_hours=account.cpu_seconds / 3600,
            running=counts.get((name, State.RUNNING), 0),
            waiting=counts.get((name, State.QUEUED), 0) + counts.get((name, State.PREPARING), 0),
        )
        for name, account in sorted(accounts.items())
    ]
