"""The order of the queue: priority first, then fair share, with short runs ahead of long ones."""

from collections import defaultdict
from operator import attrgetter

from msgspec import Struct

from raytrain.scheduling.snapshot import RANKS, Snapshot, Waiting
from raytrain.scheduling.usage import rate_asked, rate_of

# How much of a run's future counts against its user. Without it, whoever has used least would
# get every GPU that is free at one moment.
HORIZON_SECONDS = 3600.0
_OVERDUE = 100  # the tier above every priority


class Turn(Struct, frozen=True, gc=False):
    run: Waiting
    standing: float  # the user's usage for each unit of weight, with their runs ahead of this one
    is_overdue: bool
    rank: float  # within its tier, the lowest goes first


def fair_order(snapshot: Snapshot, now: float) -> list[Turn]:
    policy = snapshot.policy
    promised: defaultdict[str, float] = defaultdict(float)
    for running in snapshot.running:
        promised[running.user] += rate_of(running.slots) * min(running.seconds_left, HORIZON_SECONDS)
    by_user: defaultdict[str, list[Waiting]] = defaultdict(list)
    for run in sorted(snapshot.waiting, key=attrgetter("queued_at")):
        by_user[run.user].append(run)

    tiers: defaultdict[int, list[Turn]] = defaultdict(list)
    for name, runs in by_user.items():
        user = snapshot.user(name)
        # One overdue run for each user at a time. Otherwise a long backlog would all become
        # overdue, and the queue would turn into first come, first served.
        due_at = max(runs[0].queued_at, user.last_overdue_start) + policy.overdue_seconds
        overdue = runs[0] if now >= due_at else None
        standing = (user.usage + promised[name]) / user.weight
        runs.sort(key=lambda run: (run.seconds > policy.short_seconds) - 2 * RANKS[run.priority])
        for run in runs:
            seconds = run.seconds
            if run is overdue:
                tiers[_OVERDUE].append(Turn(run, standing, True, due_at))
            else:
                credit = policy.short_credit if seconds <= policy.short_seconds else 0.0
                tier = 2 * RANKS[run.priority] + (run.id in snapshot.reserved)
                tiers[tier].append(Turn(run, standing, False, standing - credit))
            counted = seconds if seconds < HORIZON_SECONDS else HORIZON_SECONDS
            standing += rate_asked(run.demand) * counted / user.weight
    # Users are in the order of their oldest runs, and the sort is stable, so that breaks ties.
    return [
        turn for tier in sorted(tiers, reverse=True) for turn in sorted(tiers[tier], key=attrgetter("rank"))
    ]
