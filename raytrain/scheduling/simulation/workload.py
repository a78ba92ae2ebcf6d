"""A seeded mix of runs, in which every user asks for the same but at times of their own."""

import math
import random
from dataclasses import dataclass, replace

from raytrain.types.runs import Demand, Priority

MINUTE = 60.0
HOUR = 3600.0


@dataclass(frozen=True)
class SimulatedRun:
    id: str
    user: str
    demand: Demand
    seconds: float  # alone on whole GPUs
    arrives_at: float = 0.0
    priority: Priority = Priority.NORMAL
    estimate_error: float = 1.0  # the estimate over the truth, until the run has been measured
    most_workers: int = 0  # With more than its demand has, it is elastic.


def seeded_mix(seed: int, users: int = 10, runs_each: int = 100, hours: float = 24) -> list[SimulatedRun]:
    """Each user submits in bursts of ten, at random moments of the first `hours`."""
    rng = random.Random(seed)
    wanted = [_draw(rng, index / runs_each) for index in range(runs_each)]
    runs = []
    for user in range(users):
        bursts = [rng.uniform(0, hours * HOUR) for _ in range(math.ceil(runs_each / 10))]
        for index, run in enumerate(rng.sample(wanted, runs_each)):
            runs.append(
                replace(
                    run,
                    id=f"{user}-{index}",
                    user=f"user-{user}",
                    arrives_at=bursts[index // 10] + index % 10,
                    estimate_error=rng.lognormvariate(0, 0.3),
                )
            )
    return sorted(runs, key=lambda run: run.arrives_at)


def half_loaded_lab(seed: int, gpus: int = 8, users: int = 6, runs_each: int = 120) -> list[SimulatedRun]:
    """Runs arrive one by one, at a rate that would keep half of the GPUs busy at one worker each.

    Every user submits the same: three short runs on a part of a GPU for each long one on a whole GPU.
    """
    rng = random.Random(seed)
    wanted = []
    for index in range(runs_each):
        if index % 4:
            demand = Demand(gpu=rng.choice([0.125, 0.25, 0.5]))
            wanted.append(SimulatedRun("", "", demand, rng.uniform(MINUTE, 10 * MINUTE)))
        else:
            wanted.append(SimulatedRun("", "", Demand(gpu=1), HOUR * 16 ** rng.random()))
    period = users * sum(run.demand.gpus * run.seconds for run in wanted) / (gpus / 2)
    runs = [
        replace(
            run,
            id=f"{user}-{index}",
            user=f"user-{user}",
            arrives_at=rng.uniform(0, period),
            estimate_error=rng.lognormvariate(0, 0.3),
        )
        for user in range(users)
        for index, run in enumerate(wanted)
    ]
    return sorted(runs, key=lambda run: run.arrives_at)


def _draw(rng: random.Random, position: float) -> SimulatedRun:
    if position < 0.70:
        demand = Demand(gpu=rng.choice([0.125, 0.25, 0.5]))
        seconds = rng.uniform(MINUTE, 10 * MINUTE)
    elif position < 0.92:
        demand = Demand(gpu=rng.choice([0.25, 0.5, 1]))
        seconds = rng.uniform(HOUR / 2, 3 * HOUR)
    elif position < 0.97:
        demand = Demand(gpu=1)
        seconds = rng.uniform(4 * HOUR, 10 * HOUR)
    else:
        demand = Demand(workers=rng.choice([2, 4]), gpu=1)
        seconds = rng.uniform(HOUR, 4 * HOUR)
    return SimulatedRun("", "", demand, seconds)
