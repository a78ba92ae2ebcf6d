"""Members that take the same first steps. One trains them, and the others branch from its checkpoint."""

import json
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from raytrain.spec import Spec
from raytrain.spec.traits import Affects, settings_of

MIN_SHARE = 0.1  # of a branch's steps; for less, waiting costs more than it saves


class Trunk(NamedTuple):
    parent: int  # the trial that trains it
    steps: int


def plan_trunks(specs: Sequence[Spec]) -> list[Trunk | None]:
    """A parent trial is never shorter than its branch, and trains the shared steps itself."""
    trunks: list[Trunk | None] = [None] * len(specs)
    placed: dict[str, list[int]] = {}
    for index in sorted(range(len(specs)), key=lambda index: -specs[index].last_step):
        if specs[index].train.time or specs[index].train.epochs:  # Its steps are not known yet.
            continue
        spec = specs[index]
        alike = placed.setdefault(_all_but_the_course(specs[index]), [])
        # Of those that share as many steps, the first is the one that did not itself inherit them.
        best = max(
            (Trunk(other, _shared_steps(spec, specs[other])) for other in alike),
            key=lambda t: t.steps,
            default=None,
        )
        if best and best.steps >= max(1, MIN_SHARE * spec.last_step) and not spec.checkpoint.start:
            trunks[index] = best
        alike.append(index)
    return trunks


def _all_but_the_course(spec: Spec) -> str:
    """A branch also takes its trunk's records and checkpoints, so how those are made must agree too."""
    free = (Affects.NOTHING, Affects.COURSE)
    return json.dumps([(s.key, s.value) for s in settings_of(spec) if s.affects not in free], sort_keys=True)


def _shared_steps(one: Spec, other: Spec) -> int:
    """Each takes its own last step, at which it is validated."""
    return min(one.last_step - 1, other.last_step - 1, _same_rates(one, other), _same_data(one, other))


def _same_rates(one: Spec, other: Spec) -> int:
    if one.schedule.warmup != other.schedule.warmup:
        return 0
    starts = []
    courses = []
    for spec in (one, other):
        window = spec.schedule.decay_window(spec.train.steps or 0)
        is_constant = spec.schedule.kind == "constant"
        starts.append(spec.last_step if is_constant else window[0])
        form = spec.schedule.model_dump(exclude={"decay_start", "decay_steps"})
        courses.append(None if is_constant else (window, form))
    return one.last_step if courses[0] == courses[1] else max(int(one.schedule.warmup), min(starts))


def _same_data(one: Spec, other: Spec) -> int:
    for pair in zip_longest(one.data.stages, other.data.stages):
        if pair[0] != pair[1]:
            return min(stage.step or 0 for stage in pair if stage)
    return one.last_step
