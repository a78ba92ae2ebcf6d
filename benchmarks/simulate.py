"""1,000 runs from 10 users on 16 GPUs: the real policy beside first come, first served."""

import argparse

from raytrain.scheduling.simulation.replay import Assumptions
from raytrain.scheduling.simulation.report import ARMS, gpu_nodes, judge
from raytrain.scheduling.simulation.workload import HOUR, seeded_mix


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument(
        "--slowdown", type=float, default=Assumptions.sharing_slowdown, help="of a run that shares"
    )
    options = parser.parse_args()
    print(
        "seed  arm                     allocated  short wait   ratio  long wait  longest  unfairness"
        "  all done  preempted"
    )
    for seed in options.seeds:
        runs = seeded_mix(seed)
        baseline = None
        for arm, (decide, packing) in ARMS.items():
            got = judge(runs, gpu_nodes(4, 4), decide, Assumptions(packing, options.slowdown))
            baseline = baseline or got
            print(
                f"{seed:<5} {arm:<23} {got.allocated:>9.1%} {got.short_wait / HOUR:>9.2f} h"
                f" {got.short_wait / baseline.short_wait:>7.3f} {got.long_wait / HOUR:>8.1f} h"
                f" {got.longest_wait / HOUR:>6.1f} h {got.unfairness:>11.1%} {got.makespan / HOUR:>7.1f} h"
                f" {got.preemptions:>10}",
                flush=True,
            )


if __name__ == "__main__":
    main()
