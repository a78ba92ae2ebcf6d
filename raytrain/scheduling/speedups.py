"""How fast an elastic run trains at each size: as it was measured, or else as the nearest sizes suggest."""

import math
from collections.abc import Mapping, Sequence

from raytrain.scheduling.snapshot import Elastic, Node
from raytrain.types.runs import Place, Slot

# These two guesses only decide which size is tried next. A gang has no CUDA graph, so launching its kernels
# takes about this long in each step, however many workers share the batch.
GANG_STEP_SECONDS = 0.01
ASSUMED_EFFICIENCY = 0.8  # of the workers that are added


def useful_sizes(least: int, most: int, batch_size: int) -> tuple[int, ...]:
    """A step waits for the worker with the most sequences, so a size counts only if it lowers that number."""
    sizes = [least]
    while sizes[-1] < batch_size:
        sequences = math.ceil(batch_size / sizes[-1])
        size = math.ceil(batch_size / (sequences - 1))
        if size > most:
            break
        sizes.append(size)
    return tuple(sizes)


def place_of(slots: Sequence[Slot], nodes: Mapping[str, Node]) -> Place | None:
    """None if one of the nodes is gone."""
    node_ids = {slot.node for slot in slots}
    if not node_ids <= nodes.keys():
        return None
    first = slots[0]
    kinds = [device.kind for device in nodes[first.node].devices if device.index == first.device]
    hosts = sorted(nodes[node].host or node for node in node_ids)
    return Place(kinds[0], tuple(hosts)) if kinds else None


class Speedups:
    """A speed is counted in workers: at its least size, a run of two workers has a speed of 2."""

    def __init__(self, elastic: Elastic, own_place: Place) -> None:
        self._elastic = elastic
        self._own_place = own_place
        self._least = elastic.sizes[0]
        at_home = elastic.step_seconds.get(own_place, {})
        self._unit = self._least * at_home[self._least] if self._least in at_home else None

    def of(self, place: Place, size: int) -> float | None:
        """None for a size that is not to be tried there."""
        if size == self._least:
            return float(size)
        failed_size = self._elastic.failed_sizes.get(place, math.inf)
        if self._unit is None or size >= failed_size:
            return None
        measured = self._elastic.step_seconds.get(place, {})
        if size in measured:
            return self._unit / measured[size]
        # A gang crosses to another machine only at a size that has been measured there. After a failure
        # it does not try each smaller size in turn, since each of them might hang too.
        if place != self._own_place or 2 * size > failed_size:
            return None
        return self._expected(measured, size, self._unit)

    def _expected(self, measured: Mapping[int, float], size: int, unit: float) -> float | None:
        smaller = [each for each in measured if self._least <= each < size]
        below = max(smaller)
        above = min((each for each in measured if each > size), default=None)
        speed = unit / measured[below]
        if above is not None:
            return speed + (unit / measured[above] - speed) * (size - below) / (above - below)
        has_stopped_gaining = any(measured[each] < measured[below] for each in smaller)
        if has_stopped_gaining or size > 2 * below:
            return None
        batch_size = self._elastic.batch_size
        share_of_work = math.ceil(batch_size / size) / math.ceil(batch_size / below)
        ideal_seconds = GANG_STEP_SECONDS + max(0.0, measured[below] - GANG_STEP_SECONDS) * share_of_work
        return speed + ASSUMED_EFFICIENCY * (unit / ideal_seconds - speed)
