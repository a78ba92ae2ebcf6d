"""The figures by which a policy is judged."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from msgspec import structs

from raytrain.scheduling.plan import plan
from raytrain.scheduling.simulation.replay import (
    Assumptions,
    Decide,
    ReplayResult,
    first_come_first_served,
    replay,
)
from raytrain.scheduling.simulation.workload import HOUR, SimulatedRun
from raytrain.scheduling.snapshot import Device, Node, Policy

# The second differs from the first in its policy alone, and the third from the second in packing alone.
ARMS: dict[str, tuple[Decide, bool]] = {
    "first come, whole GPUs": (first_come_first_served, False),
    "raytrain, whole GPUs": (plan, False),
    "raytrain, packed": (plan, True),
}


@dataclass(frozen=True)
class Figures:
    allocated: float  # the share of the GPUs that runs held, while something waited
    short_wait: float  # mean seconds
    long_wait: float
    longest_wait: float
    unfairness: float  # how far the furthest user's GPU time was from the mean, as a share of it
    makespan: float
    preemptions: int


def gpu_nodes(count: int, gpus_each: int) -> list[Node]:
    return [Node(f"node-{n}", 32, tuple(map(Device, range(gpus_each)))) for n in range(count)]


@dataclass(frozen=True)
class LabFigures:
    long_turnaround: float  # mean seconds from the submit to the end, of runs of over an hour on one GPU
    short_wait: float
    unfairness: float
    resizes: float  # of such a long run, on average


def judge_sizes(
    runs: Sequence[SimulatedRun], nodes: Sequence[Node], workers: int | None, assume: Assumptions
) -> LabFigures:
    """Each run on one whole GPU asks for that many workers instead. None stands for `auto`."""
    gpus = sum(len(node.devices) for node in nodes)
    asked = []
    for run in runs:
        if run.demand.gpus != 1 or run.demand.workers != 1:
            asked.append(run)
        elif workers is None:
            asked.append(replace(run, most_workers=gpus))
        else:
            demand = structs.replace(run.demand, workers=workers)
            asked.append(replace(run, demand=demand, seconds=run.seconds / assume.speed(workers)))
    outcome = replay(asked, nodes, plan, assume)
    long = [run for run in runs if run.seconds > HOUR]
    return LabFigures(
        long_turnaround=fmean(outcome.ended_at[run.id] - run.arrives_at for run in long),
        short_wait=fmean(outcome.waits[run.id] for run in runs if run.seconds <= Policy().short_seconds),
        unfairness=_unfairness(outcome),
        resizes=fmean(outcome.resizes[run.id] for run in long),
    )


def _unfairness(outcome: ReplayResult) -> float:
    use = outcome.contested_use.values()
    return max(abs(seconds / fmean(use) - 1) for seconds in use)


def judge(
    runs: Sequence[SimulatedRun], nodes: Sequence[Node], decide: Decide, assume: Assumptions
) -> Figures:
    outcome = replay(runs, nodes, decide, assume)
    short = Policy().short_seconds
    gpus = sum(len(node.devices) for node in nodes)
    return Figures(
        allocated=outcome.contended_gpu_seconds / (gpus * outcome.contended_seconds),
        short_wait=fmean(outcome.waits[run.id] for run in runs if run.seconds <= short),
        long_wait=fmean(outcome.waits[run.id] for run in runs if run.seconds > short),
        longest_wait=max(outcome.waits.values()),
        unfairness=_unfairness(outcome),
        makespan=outcome.makespan,
        preemptions=outcome.preemptions,
    )
