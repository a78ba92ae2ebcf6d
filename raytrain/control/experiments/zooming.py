"""A compared run's curve, with finer points where a chart is zoomed in."""

import math
from statistics import fmean
from typing import Literal

from raytrain.experiments.runs import ComparedRun
from raytrain.metrics import Record
from raytrain.store import Store

Axis = Literal["step", "tokens", "flops", "seconds"]


def zoomed_curve(
    store: Store, run: ComparedRun, points: int, axis: Axis, start: float | None, end: float | None
) -> list[Record]:
    coarse = store.curves.thinned(run.id, points).records
    if (start is None and end is None) or not run.steps:
        return coarse
    step_length = _length_of_a_step(run, coarse, axis) or 1.0  # A command is drawn by its steps.

    def step_at(place: float) -> float:
        return min(max(0.0, place / step_length), run.steps)

    first = 0 if start is None else math.floor(step_at(start))
    last = run.steps if end is None else math.ceil(step_at(end))
    fine = store.curves.between(run.id, first, last, points)
    by_step = {record["step"] or 0: record for record in (*coarse, *fine)}
    return [by_step[step] for step in sorted(by_step)]


def _length_of_a_step(run: ComparedRun, curve: list[Record], axis: Axis) -> float:
    if axis == "seconds":
        paces = [record["step_ms"] or 0 for record in curve[1:] if record.get("step_ms")]
        return fmean(paces) / 1000 if paces else 0.0
    totals = {"step": run.steps, "tokens": run.tokens, "flops": run.flops}
    return totals[axis] / run.steps
