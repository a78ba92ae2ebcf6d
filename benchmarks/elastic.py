"""`resources.workers: auto` beside each fixed number, in the simulator: a half-loaded lab with 8 GPUs."""

import argparse
from dataclasses import astuple
from statistics import fmean

from raytrain.scheduling.simulation.replay import Assumptions
from raytrain.scheduling.simulation.report import LabFigures, gpu_nodes, judge_sizes
from raytrain.scheduling.simulation.workload import HOUR, half_loaded_lab

GPUS = 8


def assumptions(efficiency: float, law: str) -> Assumptions:
    """Under either law, a gang of all 8 GPUs has that efficiency."""
    if law == "flat":
        return Assumptions(efficiency=efficiency)
    return Assumptions(efficiency=1.0, serial_share=(1 / efficiency - 1) / (GPUS - 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--efficiencies", type=float, nargs="+", default=[0.6, 0.9])
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 4, 8], help="the fixed numbers above 1")
    parser.add_argument(
        "--law",
        choices=["flat", "amdahl"],
        default="flat",
        help="flat: a gang of any size has that efficiency; amdahl: smaller gangs have a higher one",
    )
    options = parser.parse_args()
    labs = [half_loaded_lab(seed, GPUS) for seed in options.seeds]
    print("efficiency  workers  long runs take  ratio  short runs wait  unfairness  resizes a run")
    for efficiency in options.efficiencies:
        assume = assumptions(efficiency, options.law)
        baseline = None
        for workers in (1, *options.workers, None):
            of_seeds = [astuple(judge_sizes(runs, gpu_nodes(1, GPUS), workers, assume)) for runs in labs]
            got = LabFigures(*map(fmean, zip(*of_seeds, strict=True)))
            baseline = baseline or got
            print(
                f"{efficiency:<11.0%} {workers or 'auto':<8} {got.long_turnaround / HOUR:>12.2f} h"
                f" {got.long_turnaround / baseline.long_turnaround:>6.2f} {got.short_wait:>14.1f} s"
                f" {got.unfairness:>11.1%} {got.resizes:>14.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
