"""Run times, from a run's own measured speed or else from that of the most similar run."""

from raytrain.scheduling.estimates import Speeds, Work
from raytrain.store import Store
from raytrain.store.queue import Scheduled


class Timing:
    def __init__(self, store: Store) -> None:
        self.on_workers = {run.id: run for run in store.queue.on_workers()}
        measured = (*store.queue.recently_measured(), *self.on_workers.values())
        self.speeds = Speeds(
            (Work.of(run.flops_per_step, run.demand), run.step_seconds)
            for run in measured
            if run.step_seconds
        )

    def step_seconds(self, run: Scheduled) -> float:
        return run.step_seconds or self.speeds.step_seconds(Work.of(run.flops_per_step, run.demand))

    def seconds_left(self, run: Scheduled) -> float:
        by_steps = run.steps_left * self.step_seconds(run)
        return by_steps if run.time_left is None else min(by_steps, run.time_left)
