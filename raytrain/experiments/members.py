"""From a spec and what is varied to a sweep's members."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from raytrain.errors import BadInput, SpecError
from raytrain.experiments import searching
from raytrain.spec import Spec, parse_spec
from raytrain.spec.loading import Origins, as_unicode, mapping_in, overridden
from raytrain.spec.values import MAX_NAME_LENGTH

MAX_DRAFTED_CHARS = 2**24


def variations(
    vary: Mapping[str, Any] | Sequence[str], seeds: int, budget: int | None, search_seed: int
) -> Iterator[tuple[dict[str, Any], list[str], int]]:
    """For each member: its varied values, all its overrides, and what is added to its seed."""
    if seeds < 1 or (budget is not None and budget < 1):
        raise BadInput("seeds and budget count from 1")
    given = vary if isinstance(vary, Mapping) else searching.axes_of(vary)
    axes = {str(key): searching.axis_of(str(key), values) for key, values in given.items()}
    for point in searching.points_of(axes, budget, seeds, search_seed):
        values = {key: point[key] if key in point else axis[0] for key, axis in axes.items()}  # type: ignore[index]
        if seeds > 1 and "train.seed" in point:
            raise BadInput("either vary train.seed, or give a number of seeds")
        yield from ((point, searching.as_overrides(values), offset) for offset in range(seeds))


def make_member(spec: Spec, point: dict[str, Any], offset: int, seeds: int) -> dict[str, Any]:
    """Gives it its seed and its name, and returns what tells it from the others."""
    spec.train.seed += offset
    own = point | ({"train.seed": spec.train.seed} if seeds > 1 else {})
    spec.name = f"{spec.name[:80]}-{searching.label_of(own) or 1}"[:MAX_NAME_LENGTH]
    return own


def drafted(text: str, vary: Sequence[str], seeds: int) -> list[dict[str, Any]]:
    """For a client that cannot read YAML. No path is looked at."""
    values, read = mapping_in(text, "line", "data.sources and train.steps")
    found, members = list(variations(vary, seeds, None, 0)), []
    if len(found) * len(repr(values)) > MAX_DRAFTED_CHARS:
        raise SpecError.at((), "this sweep is too large for the page: `raytrain sweep` takes it")
    for point, overrides, offset in found:
        written = overridden(values, overrides, origins := Origins(read.file, read.lines))
        with origins.tracing():
            spec = parse_spec(written)
        name, own = spec.name, make_member(spec, point, offset, seeds) if len(found) > 1 else {}
        members.append(
            {"overrides": own, "spec": spec.to_json(), "written": as_unicode(written) | {"name": name}}
        )
    return members
