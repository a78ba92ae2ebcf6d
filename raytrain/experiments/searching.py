"""From what a sweep varies to its members: every combination, or a budget of random draws."""

import json
import math
import random
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

from raytrain.errors import BadInput
from raytrain.experiments.key_types import KeyType, type_of
from raytrain.experiments.ranges import Range, range_in
from raytrain.spec.overrides import TEXT_KEYS
from raytrain.spec.values import as_count
from raytrain.spec.yaml_text import YamlError, read_yaml

MAX_MEMBERS = 1000
DRAWS_PER_POINT = 100  # A narrow range may have fewer values than the budget asks for.
_IDENTIFIERS = ("from", "column", "revision")  # text in which a comma can only separate two values

Axis = list[Any] | Range
Point = dict[str, Any]


def axis_of(key: str, given: Any) -> Axis:
    """From a list, one value, or text: `a,b,c`, `log:LOW:HIGH`, `uniform:…` or `int:…`."""
    if isinstance(given, str):
        if _is_prose(key):
            return [given]
        drawn_from = range_in(key, given)
        if drawn_from:
            return drawn_from
        values = _listed(key, given)
    else:
        values = given if isinstance(given, list) else [given]
    if not values:
        raise BadInput(f"{key} has no value")
    if _takes_counts(key):
        values = [as_count(value) for value in values]
    try:
        distinct = {json.dumps(value, sort_keys=True): value for value in values}
    except TypeError:
        raise BadInput(f"{key}: a value is a number, text, a list, or a mapping with text for keys") from None
    return list(distinct.values())


def _is_verbatim(key: str) -> bool:
    """An override gives such a key its text as it is, without reading it as YAML."""
    return key.rpartition(".")[2] in TEXT_KEYS


def _is_prose(key: str) -> bool:
    """Its commas belong to its one value. The key's last part cannot tell: `optimizer.name` is a choice."""
    last = key.rpartition(".")[2]
    if not _is_verbatim(key) or last in _IDENTIFIERS:
        return False
    if type_of(key) is KeyType.UNKNOWN:  # In a factory's options, a name chooses something.
        return last != "name"
    return type_of(key) is KeyType.TEXT


def _takes_counts(key: str) -> bool:
    """Whether `10m` stands for ten million, and not for a time or for a subset's name."""
    if type_of(key) is KeyType.UNKNOWN:
        return not _is_verbatim(key)
    return type_of(key) in (KeyType.WHOLE, KeyType.REAL, KeyType.STEPS_OR_SHARE)


def _listed(key: str, text: str) -> list[Any]:
    if _is_verbatim(key) and type_of(key) in (KeyType.TEXT, KeyType.UNKNOWN):
        return [value.strip() for value in text.split(",")]
    try:
        return list(read_yaml(f"[{text}]")[0] or [None])
    except YamlError:
        return list(text.split(","))  # such as globs, which YAML takes for aliases


def is_varied(axis: Axis) -> bool:
    return isinstance(axis, Range) or len(axis) > 1


def points_of(
    axes: Mapping[str, Axis],
    budget: int | None,
    seeds: int,
    search_seed: int,
    is_possible: Callable[[Point], bool] = lambda _: True,
) -> list[Point]:
    """The values of the varied keys, for each member but for its seed.

    A draw that is not possible is made again.
    """
    varied = {key: axis for key, axis in axes.items() if is_varied(axis)}
    grid = [axis for axis in varied.values() if isinstance(axis, list)]
    combinations = math.prod(map(len, grid)) if len(grid) == len(varied) else math.inf
    if budget is None and combinations == math.inf:
        raise BadInput("a range needs a budget: how many settings to draw, as in --budget 20")
    count = int(min(budget or combinations, combinations))
    if count * seeds > MAX_MEMBERS:
        raise BadInput(f"a sweep has {MAX_MEMBERS:,} members at most, and this would have {count * seeds:,}")
    if count == combinations:
        return [dict(zip(varied, values, strict=True)) for values in product(*grid)]
    return _drawn(varied, count, random.Random(search_seed), is_possible)


def _drawn(
    axes: Mapping[str, Axis], count: int, rng: random.Random, is_possible: Callable[[Point], bool]
) -> list[Point]:
    seen = set()
    points = []
    for _ in range(DRAWS_PER_POINT * count):
        point = {
            key: rng.choice(axis) if isinstance(axis, list) else axis.draw(rng) for key, axis in axes.items()
        }
        text = json.dumps(point)
        if text not in seen and is_possible(point):
            points.append(point)
        seen.add(text)
        if len(points) == count:
            break
    # If no draw is possible, the last one is kept, so that its error tells the user why.
    return points or [point]


def as_overrides(values: Mapping[str, Any]) -> list[str]:
    def text(key: str, value: Any) -> str:
        if not _is_verbatim(key):
            return json.dumps(value, ensure_ascii=False)
        return "" if value is None else str(value)

    return [f"{key}={text(key, value)}" for key, value in values.items()]


def label_of(point: Mapping[str, Any]) -> str:
    def short(value: Any) -> str:
        if isinstance(value, str):
            return value.rpartition("/")[2]
        return json.dumps(value, separators=(",", ":"))

    return ",".join(f"{key.rpartition('.')[2]}={short(value)}" for key, value in point.items())


def axes_of(overrides: Sequence[str]) -> dict[str, str]:
    pairs = [override.partition("=") for override in overrides]
    for key, equals, _ in pairs:
        if not equals:
            raise BadInput(f'expected key=values, such as optimizer.lr=1e-3,3e-3, not "{key}"')
    return {key.strip(): text for key, _, text in pairs}
