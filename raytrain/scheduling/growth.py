"""Lends the GPUs that the queue leaves idle to the elastic runs that gain most from them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from raytrain.scheduling.ledger import Ledger
from raytrain.scheduling.loans import Loan, Loans
from raytrain.scheduling.snapshot import RANKS, Snapshot
from raytrain.types.runs import Place, Slot

# Gains are speeds for each GPU, counted in workers. The gaps between these two and `KEEP_GAIN` keep the
# noise of a measurement from sending a run back and forth.
GROW_GAIN = 0.15
MOVE_GAIN = 0.25  # by which one run must beat another to get a GPU that the other has borrowed

PAUSE_SECONDS = 5.0  # of a resize, without its checkpoint
CHECKPOINT_SECONDS_PER_PARAMETER = 24 / 1e9  # 12 bytes are written and read, at 1 GB/s
START_UP_SECONDS = 30.0  # of new ranks, while the old ones train
REPAY_FACTOR = 10  # A resize must save this many times its pause.
MIN_REGROW_SECONDS = 5.0  # In this time the run for which another one shrank takes its GPUs.


class _Offer(NamedTuple):
    loan: Loan
    added: list[Slot]
    gain: float  # in speed

    @property
    def rank(self) -> tuple[int, float, float]:
        """Of two runs that gain about as much, the one that ends sooner frees its GPUs sooner."""
        run = self.loan.run
        return RANKS[run.priority], round(self.gain / len(self.added), 1), -run.seconds_left


class Growth:
    """A GPU is idle if it is free in all of the ledgers: now, and beside each claim and reservation.

    `headroom` says how many more GPUs a user may hold.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        now: float,
        loans: Loans,
        ledgers: Sequence[Ledger],
        headroom: Callable[[str], float],
    ) -> None:
        self._policy = snapshot.policy
        self._nodes = snapshot.nodes
        self._now = now
        self._loans = loans
        self._ledgers = ledgers
        self._headroom = headroom

    def lend(self) -> None:
        neighbours = defaultdict[str, list[Loan]](list)
        for loan in self._loans.by_run.values():
            neighbours[loan.run.slots[0].node].append(loan)
        for loans in neighbours.values():
            settled = [loan for loan in loans if self._is_settled(loan)]
            while offer := self._best_offer(settled):
                self._accept(offer)
            if not any(loan.is_resizing for loan in loans):
                self._rebalance(settled)

    def reason_for_its_size(self, loan: Loan) -> str:
        """Other members read it too, so it quotes nothing of the run."""
        elastic = loan.elastic
        size_now = len(loan.run.slots) + len(elastic.borrowed)
        if loan.is_resizing and loan.size != size_now:
            return f"it is {'growing' if loan.size > size_now else 'shrinking'} to {loan.size}"
        if loan.size >= elastic.sizes[-1]:
            return "its range and its batch allow no more"
        if not elastic.is_measured:
            return "its speed is being measured"
        speed = loan.speed_with(loan.borrowed) or 0.0
        larger = [size for size in elastic.sizes if size > loan.size]
        speeds = {size: loan.speedups.of(loan.own_place, size) or 0.0 for size in larger}
        gainful = [size for size in larger if speeds[size] - speed >= GROW_GAIN * (size - loan.size)]
        if not gainful:
            failed_size = elastic.failed_sizes.get(loan.own_place)
            return f"a gang of {failed_size} failed here" if failed_size else "more would gain too little"
        if not any(self._repays(loan, speeds[size]) for size in gainful):
            return "it ends too soon to repay more"
        if self._headroom(loan.run.user) < gainful[0] - loan.size:
            return "its owner's limit on GPUs allows no more"
        if not self._is_settled(loan):
            return "it has only just got them"
        return "too few other GPUs are idle"

    def _pause_seconds(self, loan: Loan) -> float:
        return PAUSE_SECONDS + loan.run.parameters * CHECKPOINT_SECONDS_PER_PARAMETER

    def _is_settled(self, loan: Loan) -> bool:
        """It has trained at its size for a while. That is longer after a shrink, and with a longer pause."""
        elastic = loan.elastic
        seconds = self._policy.min_run_seconds * self._pause_seconds(loan) / PAUSE_SECONDS
        if elastic.has_shrunk:
            seconds = max(MIN_REGROW_SECONDS, 4 * seconds)
        return elastic.is_measured and not loan.is_resizing and self._now >= elastic.sized_at + seconds

    def _repays(self, loan: Loan, new_speed: float) -> bool:
        speed = loan.speed_with(loan.elastic.borrowed) or new_speed
        saved_seconds = (loan.run.seconds_left - START_UP_SECONDS) * (1 - speed / new_speed)
        return new_speed > speed and saved_seconds >= REPAY_FACTOR * self._pause_seconds(loan)

    def _best_offer(self, loans: Sequence[Loan]) -> _Offer | None:
        offers = [offer for loan in loans for offer in self._offers(loan)]
        return max(offers, key=lambda offer: offer.rank, default=None)

    def _offers(self, loan: Loan) -> Iterator[_Offer]:
        """Yields each larger size that pays."""
        speed = loan.speed_with(loan.borrowed)
        if speed is None or loan.size >= loan.elastic.sizes[-1]:
            return
        headroom = self._headroom(loan.run.user)
        for place in self._places_for(loan):
            idle = self._idle_slots(loan, place)
            for size in loan.elastic.sizes:
                count = size - loan.size
                if not 0 < count <= min(len(idle), headroom + 1e-6):
                    continue
                new_speed = loan.speed_with([*loan.borrowed, *idle[:count]])
                if new_speed and new_speed - speed >= GROW_GAIN * count and self._repays(loan, new_speed):
                    yield _Offer(loan, idle[:count], new_speed - speed)

    def _places_for(self, loan: Loan) -> list[Place]:
        """Where it is, and each wider set of machines on which a gang of its shape has been measured."""
        current = loan.place_with(loan.borrowed)
        wider = [
            place
            for place in loan.elastic.step_seconds
            if place.gpu_kind == current.gpu_kind
            and len(place.hosts) > len(current.hosts)
            and set(place.hosts) >= set(current.hosts)
        ]
        return [current, *wider]

    def _idle_slots(self, loan: Loan, place: Place) -> list[Slot]:
        """Those on the nodes where the run is come first."""
        held = [*loan.run.slots, *loan.borrowed]
        node_ids = list(dict.fromkeys(slot.node for slot in held))
        if len(place.hosts) > len(node_ids):
            others = [node for node in self._nodes if node.id not in node_ids]
            node_ids += [node.id for node in others if (node.host or node.id) in place.hosts]
        first, *more = self._ledgers
        idle = []
        for node in node_ids:
            # The new ranks start while the old ones train, so for a while the host holds both.
            old_ranks = sum(slot.node == node for slot in (*loan.run.slots, *loan.elastic.borrowed))
            idle += first.idle_gpus(node, place.gpu_kind, loan.elastic.demand, old_ranks, also_in=more)
        return idle

    def _accept(self, offer: _Offer) -> None:
        for ledger in self._ledgers:
            ledger.take(offer.added)
        offer.loan.borrowed += offer.added
        offer.loan.cause = "nobody waits for the GPUs that it borrows"

    def _rebalance(self, loans: Sequence[Loan]) -> None:
        """One run gives up GPUs that a neighbour gains clearly more from. A later cycle lends them on."""
        moves = []
        for donor in loans:
            takers = [loan for loan in loans if RANKS[loan.run.priority] >= RANKS[donor.run.priority]]
            takers.remove(donor)
            speeds = dict(donor.smaller_sizes())
            speed = speeds.pop(len(donor.borrowed), None)
            if speed is None or not takers:
                continue
            for count, lower_speed in speeds.items():
                freed = donor.borrowed[count:]
                for offer in self._offers_with(freed, takers):
                    needed = speed - lower_speed + _edge_needed(offer.loan, donor) * len(freed)
                    if offer.gain > needed and len(offer.added) >= len(freed):
                        moves.append((offer.gain - needed, donor, count, offer.loan))
        if moves:
            _, donor, count, taker = max(moves, key=lambda move: move[0])
            self._loans.cut(donor, count, f"run {taker.run.id} has more use for the GPUs that it borrowed")

    def _offers_with(self, freed: Sequence[Slot], loans: Sequence[Loan]) -> list[_Offer]:
        """If these slots were free too."""
        for ledger in self._ledgers:
            ledger.give_back(freed)
        offers = [offer for loan in loans for offer in self._offers(loan)]
        for ledger in self._ledgers:
            ledger.take(freed)
        return offers


def _edge_needed(taker: Loan, donor: Loan) -> float:
    """By how much the taker must gain more than the donor loses, for each GPU.

    Runs end sooner on average if the one with far less work left goes first, so that one may even gain a
    little less. Its lead only grows once it has the GPUs, so they do not come back.
    """
    if 2 * taker.work_left < donor.work_left:
        return -MOVE_GAIN
    return 2 * MOVE_GAIN if taker.work_left > 1.5 * donor.work_left else MOVE_GAIN
