"""The figures by which a policy is judged."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from raytrain.scheduling.plan import plan
from raytrain.scheduling.simulation.replay import Assumptions, Decide, first_come_first_served, replay
from raytrain.scheduling.simulation.workload import SimulatedRun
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


def judge(
    runs: Sequence[SimulatedRun], nodes: Sequence[Node], decide: Decide, assume: Assumptions
) -> Figures:
    outcome, short = replay(runs, nodes, decide, assume), Policy().short_seconds
    gpus, use = sum(len(node.devices) for node in nodes), outcome.contested_use.values()
    return Figures(
        allocated=outcome.contended_gpu_seconds / (gpus * outcome.contended_seconds),
        short_wait=fmean(outcome.waits[run.id] for run in runs if run.seconds <= short),
        long_wait=fmean(outcome.waits[run.id] for run in runs if run.seconds > short),
        longest_wait=max(outcome.waits.values()),
        unfairness=max(abs(seconds / fmean(use) - 1) for seconds in use),
        makespan=outcome.makespan,
        preemptions=outcome.preemptions,
    )
