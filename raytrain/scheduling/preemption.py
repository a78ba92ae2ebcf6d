"""Who may be preempted for a waiting run, and the fewest and cheapest of them that will do."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

from raytrain.scheduling.ledger import Ledger
from raytrain.scheduling.ordering import Turn
from raytrain.scheduling.snapshot import RANKS, Running, Snapshot
from raytrain.scheduling.usage import rate_of

FAR_BELOW = 2.0  # a user is far below their share when another has had this many times as much


class Entitlements:
    """Which users hold more, and which less, than their weights give them right now."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.held: defaultdict[str, float] = defaultdict(float)
        for run in snapshot.running:
            self.held[run.user] += 0 if run.stopping else rate_of(run.slots)
        users = {run.user for run in snapshot.waiting} | self.held.keys()
        per_weight = sum(self.held.values()) / (sum(snapshot.user(name).weight for name in users) or 1)
        self.due: Mapping[str, float] = {name: snapshot.user(name).weight * per_weight for name in users}

    def surplus(self, user: str) -> float:
        return round(self.held[user] - self.due[user], 6)


def grounds(turn: Turn, victim: Running, snapshot: Snapshot, shares: Entitlements, now: float) -> str | None:
    """Why the waiting run may take the victim's place, if it may."""
    run = turn.run
    policy = snapshot.policy
    age = now - victim.started_at
    if not victim.is_preemptible:
        return None
    if victim.borrowed_from == run.id:
        return f"gave back the space that was reserved for run {run.id}"
    if age < (policy.overdue_run_seconds if victim.was_overdue else policy.min_run_seconds):
        return None
    if RANKS[run.priority] > RANKS[victim.priority]:
        return f"preempted for run {run.id}, which has a higher priority"
    owner = snapshot.user(victim.user)
    if (
        run.priority == victim.priority
        and age >= policy.fair_run_seconds
        and victim.seconds_left > policy.short_seconds
        and shares.surplus(run.user) < 0 < shares.surplus(victim.user)
        and FAR_BELOW * turn.standing < owner.usage / owner.weight
    ):
        return f"preempted for run {run.id}, whose owner is far below their share"
    return None


def choose_victims(candidates: Sequence[Running], ledger: Ledger, fits: Callable[[], bool]) -> list[Running]:
    """Gives the victims' slots back to the ledger. With no answer, the ledger is left as it was."""
    cheapest_first = sorted(candidates, key=_cost)
    for victim in cheapest_first:
        ledger.give_back(victim.slots)
        if fits():
            return [victim]
        ledger.take(victim.slots)

    # Clear the places that have the fewest runs first, and in each the largest runs first.
    crowd = Counter(place for run in candidates for place in _places(run))
    by_place = sorted(
        cheapest_first,
        key=lambda run: (
            RANKS[run.priority],
            max(crowd[place] for place in _places(run)),
            -rate_of(run.slots) if all(crowd[place] == 1 for place in _places(run)) else 0,
            _places(run)[0] if crowd[_places(run)[0]] > 1 else ("", 0),
            -rate_of(run.slots),
        ),
    )
    taken: list[Running] = []
    for victim in by_place:
        ledger.give_back(victim.slots)
        taken.append(victim)
        if fits():
            return _spare_the_unneeded(taken, ledger, fits)
    for victim in taken:
        ledger.take(victim.slots)
    return []


def _spare_the_unneeded(taken: list[Running], ledger: Ledger, fits: Callable[[], bool]) -> list[Running]:
    needed = []
    for victim in sorted(taken, key=_cost, reverse=True):
        ledger.take(victim.slots)
        if not fits():
            ledger.give_back(victim.slots)
            needed.append(victim)
    return needed


def _cost(run: Running) -> tuple[int, float, int, float]:
    """No step is lost, so the cost is the work held up and the checkpoint to write."""
    return RANKS[run.priority], rate_of(run.slots), run.parameters, -run.started_at


def _places(run: Running) -> list[tuple[str, int]]:
    return [(slot.node, -1 if slot.device is None else slot.device) for slot in run.slots]
