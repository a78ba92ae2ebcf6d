"""How long one scheduling cycle takes on 256 GPUs, for a queue of 10,000 runs and one ten times as long."""

import random
import time
from statistics import median

from raytrain.scheduling import plan
from raytrain.scheduling.snapshot import Device, Elastic, Node, Running, Snapshot, UserShare, Waiting
from raytrain.scheduling.speedups import useful_sizes
from raytrain.types.runs import Demand, Place, Priority, Slot

NOW = 10**6
GIB = 2**30
NODES = [Node(f"node-{n}", 64, tuple(Device(i, "A100", 80 * GIB) for i in range(8))) for n in range(32)]
USERS = {f"user-{n}": UserShare(usage=n * 3600.0) for n in range(50)}


def queue(count: int, seed: int) -> list[Waiting]:
    rng = random.Random(seed)
    return [
        Waiting(
            f"{seed}-{n}",
            rng.choice(list(USERS)),
            Demand(
                rng.choice([1] * 12 + [2, 4, 8]),
                0,
                share := rng.choice([1 / 8, 1 / 4, 1 / 2, 1]),
                int(share * 60) * GIB,
            ),
            rng.lognormvariate(7, 1.5),
            NOW - rng.uniform(0, 36_000),
            rng.choice([Priority.LOW, Priority.HIGH, *[Priority.NORMAL] * 8]),
        )
        for n in range(count)
    ]


def full_cluster() -> list[Running]:
    runs = {run.id: run for run in queue(900, seed=1)}
    rng = random.Random(2)
    return [
        Running(start.run, run.user, start.slots, NOW - rng.uniform(0, 7200), run.seconds, run.priority)
        for start in plan(Snapshot(NODES, list(runs.values())), NOW).starts
        if (run := runs[start.run])
    ]


def lent_cluster() -> list[Running]:
    """Two elastic runs on each node, each of which has borrowed three of its four GPUs."""
    runs = []
    for node in NODES:
        speeds = {Place("A100", (node.id,)): {size: 1 / size**0.9 for size in (1, 2, 4)}}
        for first in (0, 4):
            own, *borrowed = (Slot(node.id, 0, index, 1.0, 80 * GIB) for index in range(first, first + 4))
            elastic = Elastic(
                demand=Demand(1, 0, 1.0, 60 * GIB),
                sizes=useful_sizes(1, 64, 64),
                batch_size=64,
                sized_at=NOW - 3600,
                is_measured=True,
                borrowed=tuple(borrowed),
                step_seconds=speeds,
            )
            user = f"user-{len(runs) % len(USERS)}"
            runs.append(Running(f"{node.id}-{first}", user, (own,), NOW - 3600, 36_000, elastic=elastic))
    return runs


def milliseconds(snapshot: Snapshot) -> float:
    times = []
    for _ in range(7):
        began = time.perf_counter()
        plan(snapshot, NOW)
        times.append(1000 * (time.perf_counter() - began))
    return median(times)


def main() -> None:
    for name, running in (("full", full_cluster()), ("empty", []), ("lent", lent_cluster())):
        short, long = (
            milliseconds(Snapshot(NODES, queue(count, 0), running, USERS)) for count in (10_000, 100_000)
        )
        print(
            f"{name} cluster: {short:.0f} ms for 10,000 runs, {long:.0f} ms for 100,000 ({long / short:.1f}x)"
        )


if __name__ == "__main__":
    main()
