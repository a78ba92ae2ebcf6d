"""From a spec and what is varied to a sweep's members."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from raytrain.errors import BadInput, SpecError, dotted
from raytrain.experiments import searching
from raytrain.experiments.ranges import Range
from raytrain.spec import Spec
from raytrain.spec.values import MAX_NAME_LENGTH

_HEAD_KEYS = ("model.heads", "model.kv_heads")


def variations(
    load: Callable[[list[str]], object],
    vary: Mapping[str, Any] | Sequence[str],
    seeds: int,
    budget: int | None,
    search_seed: int,
) -> Iterator[tuple[dict[str, Any], list[str], int]]:
    """For each member: its varied values, all its overrides, and what is added to its seed.

    `load` checks the spec with some overrides.
    """
    if seeds < 1 or (budget is not None and budget < 1):
        raise BadInput("seeds and budget count from 1")
    given = vary if isinstance(vary, Mapping) else searching.axes_of(vary)
    axes = {str(key): searching.axis_of(str(key), values) for key, values in given.items()}
    firsts = {key: axis[0] if isinstance(axis, list) else None for key, axis in axes.items()}
    draws_a_shape = any(isinstance(axes.get(key), Range) for key in ("model.hidden", *_HEAD_KEYS))

    def is_possible(point: dict[str, Any]) -> bool:
        return not draws_a_shape or _heads_fit(load, searching.as_overrides(firsts | point))

    for point in searching.points_of(axes, budget, seeds, search_seed, is_possible):
        if seeds > 1 and "train.seed" in point:
            raise BadInput("either vary train.seed, or give a number of seeds")
        for offset in range(seeds):
            yield point, searching.as_overrides(firsts | point), offset


def _heads_fit(load: Callable[[list[str]], object], overrides: list[str]) -> bool:
    """Most whole numbers are no width that the heads divide. Any other fault is reported for its member."""
    try:
        load(overrides)
    except SpecError as error:
        return not any(dotted(problem.key) in _HEAD_KEYS for problem in error.problems)
    return True


def make_member(spec: Spec, point: dict[str, Any], offset: int, seeds: int) -> dict[str, Any]:
    """Gives it its seed and its name, and returns what tells it from the others."""
    spec.train.seed += offset
    own = point | ({"train.seed": spec.train.seed} if seeds > 1 else {})
    spec.name = f"{spec.name[:80]}-{searching.label_of(own) or 1}"[:MAX_NAME_LENGTH]
    return own
