"""From what a sweep varies to its members: every combination, or a budget of random draws."""

import json
import math
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from raytrain.errors import BadInput
from raytrain.spec.overrides import TEXT_KEYS
from raytrain.spec.values import as_count
from raytrain.spec.yaml_text import YamlError, read_yaml

MAX_MEMBERS = 1000
_RANGE = re.compile(r"(log|uniform|int):([^:]*):([^:]*)", re.IGNORECASE)


@dataclass(frozen=True)
class Range:
    kind: str
    low: float
    high: float

    def draw(self, rng: random.Random) -> float:
        if self.kind == "int":
            return rng.randint(math.ceil(self.low), math.floor(self.high))
        ends = (math.log(self.low), math.log(self.high)) if self.kind == "log" else (self.low, self.high)
        drawn = math.exp(rng.uniform(*ends)) if self.kind == "log" else rng.uniform(*ends)
        return min(self.high, max(self.low, float(f"{drawn:.3g}")))


Axis = list[Any] | Range


def axis_of(key: str, given: Any) -> Axis:
    """From a list, one value, or text: `a,b,c`, `log:LOW:HIGH`, `uniform:…` or `int:…`."""
    if isinstance(given, str) and (match := _RANGE.fullmatch(given.strip())):
        return _range(key, match[1].lower(), match[2], match[3])
    if isinstance(given, str) and key.rpartition(".")[2] in TEXT_KEYS:
        return given.split(",") if key.endswith(".from") else [given]
    values = _listed(given) if isinstance(given, str) else given if isinstance(given, list) else [given]
    if not values:
        raise BadInput(f"{key} has no value")
    try:
        distinct = {json.dumps(typed := as_count(value), sort_keys=True): typed for value in values}
    except TypeError:
        raise BadInput(f"{key}: a value is a number, text, a list, or a mapping with text for keys") from None
    return list(distinct.values())


def _listed(text: str) -> list[Any]:
    try:
        return list(read_yaml(f"[{text}]")[0] or [None])
    except YamlError:
        return list(text.split(","))  # such as globs, which YAML takes for aliases


def _range(key: str, kind: str, *ends: str) -> Range:
    try:
        low, high = (float(as_count(end)) for end in ends)
    except ValueError:
        low = high = math.nan
    is_sound = math.isfinite(high - low) and low < high and (kind != "log" or low > 0)
    if not is_sound or (kind == "int" and math.ceil(low) > high):
        raise BadInput(
            f"{key}: a range is {kind}:LOW:HIGH, with LOW below HIGH{' and above 0' * (kind == 'log')}"
        )
    return Range(kind, low, high)


def is_varied(axis: Axis) -> bool:
    return isinstance(axis, Range) or len(axis) > 1


def points_of(
    axes: Mapping[str, Axis], budget: int | None, seeds: int, search_seed: int
) -> list[dict[str, Any]]:
    """The values of the varied keys, for each member but for its seed."""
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
    rng, drawn = random.Random(search_seed), dict[str, dict[str, Any]]()
    for _ in range(100 * count):  # a narrow range may not have that many
        point = {
            key: rng.choice(axis) if isinstance(axis, list) else axis.draw(rng)
            for key, axis in varied.items()
        }
        if len(drawn) < count:
            drawn[json.dumps(point)] = point
    return list(drawn.values())


def as_overrides(values: Mapping[str, Any]) -> list[str]:
    def text(key: str, value: Any) -> str:
        return str(value) if key.rpartition(".")[2] in TEXT_KEYS else json.dumps(value, ensure_ascii=False)

    return [f"{key}={text(key, value)}" for key, value in values.items()]


def label_of(point: Mapping[str, Any]) -> str:
    def short(value: Any) -> str:
        return (
            value.rpartition("/")[2] if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        )

    return ",".join(f"{key.rpartition('.')[2]}={short(value)}" for key, value in point.items())


def axes_of(overrides: Sequence[str]) -> dict[str, str]:
    pairs = [override.partition("=") for override in overrides]
    for key, equals, _ in pairs:
        if not equals:
            raise BadInput(f'expected key=values, such as optimizer.lr=1e-3,3e-3, not "{key}"')
    return {key.strip(): text for key, _, text in pairs}
