"""From a command with `{name}` in its arguments, and a sweep's axes, to each member's command line."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from raytrain.errors import BadInput
from raytrain.experiments.key_types import KeyType
from raytrain.experiments.ranges import Range, range_in
from raytrain.experiments.searching import Axis, axes_of, points_of
from raytrain.utils.formatting import storable

SEED = "seed"
MAX_COMMANDS = 500  # The submitter holds a pipe to each one's keeper, and may have only 1,024 open files.
_NAME = r"[A-Za-z_][A-Za-z0-9_.-]*"
# Any other brace stays as it is, so that an argument may be JSON.
_PLACEHOLDER = re.compile(rf"\{{(\{{{_NAME}\}})\}}|\{{({_NAME})\}}")
_FORMATTED = re.compile(rf"\{{({_NAME})[:!][^{{}}]*\}}")
# A number that reads back as it was meant, unlike the version 1.10 or the id 007.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]*[1-9]|\.0)?([eE][-+]?[0-9]{1,3})?")


class CommandLine(NamedTuple):
    arguments: list[str]
    overrides: dict[str, Any]  # what tells it from the others


def command_lines(
    command: Sequence[str],
    vary: Mapping[str, Any] | Sequence[str],
    seeds: int,
    budget: int | None,
    search_seed: int,
) -> list[CommandLine]:
    """A value goes into its argument as it was written, and is never split or read again."""
    if isinstance(command, str) or not command:
        raise BadInput("give a program and its arguments, as in: -- python train.py --lr {lr}")
    if seeds < 1 or (budget is not None and budget < 1):
        raise BadInput("seeds and budget count from 1")
    given = vary if isinstance(vary, Mapping) else axes_of(vary)
    axes = {str(name): _axis_of(str(name), values) for name, values in given.items()}
    _check_placeholders(command, axes, seeds)
    seed_values = _seeds_of(axes.pop(SEED, None), seeds)

    points = points_of(axes, budget, len(seed_values), search_seed)
    if len(points) * len(seed_values) > MAX_COMMANDS:
        count = len(points) * len(seed_values)
        raise BadInput(f"a sweep of a command has {MAX_COMMANDS} members at most, and this has {count:,}")
    firsts = {name: axis[0] for name, axis in axes.items() if isinstance(axis, list)}
    meanings = {name: _meanings(axis) for name, axis in axes.items()}
    lines = []
    for point in points:
        overrides = {name: meanings[name].get(value, value) for name, value in point.items()}
        for seed in seed_values:
            values = firsts | point | {SEED: seed}
            lines.append(CommandLine(_filled(command, values), overrides | {SEED: seed}))
    if len(seed_values) == 1 and SEED not in given:
        for line in lines:
            del line.overrides[SEED]
    return lines


def _axis_of(name: str, given: Any) -> Axis:
    values: list[Any]
    if not re.fullmatch(_NAME, name) or name in ("command", "code", "train.seed", "data.seed"):
        raise BadInput(f'"{name[:100]}" cannot name an axis of a command: take another, such as lr or seed')
    if isinstance(given, str):
        drawn_from = range_in(name, given, KeyType.UNKNOWN)
        if drawn_from:
            return drawn_from
        values = [value.strip() for value in given.split(",")] if given else []
    else:
        values = list(given) if isinstance(given, list | tuple | range) else [given]
    if not values:
        raise BadInput(f"{name} has no value")
    texts = [json.dumps(value) if isinstance(value, dict | list) else str(value) for value in values]
    if any("\0" in text or storable(text) != text for text in texts):
        raise BadInput(f"{name}: a value must be UTF-8 text without a NUL")
    return list(dict.fromkeys(texts))


def _meanings(axis: Axis) -> dict[str, float]:
    """Tables and charts get an axis as numbers, if its values are numbers and stay distinct that way."""
    if isinstance(axis, Range) or not all(map(_NUMBER.fullmatch, axis)):
        return {}
    numbers = {text: json.loads(text) for text in axis}
    are_sound = len(set(numbers.values())) == len(axis) and all(map(math.isfinite, numbers.values()))
    return numbers if are_sound else {}


def _seeds_of(axis: Axis | None, count: int) -> list[int]:
    """One value is the first of `count` seeds, as a spec's `train.seed` is."""
    if axis is None:
        return list(range(min(count, 10**6)))
    if isinstance(axis, Range) or not all(re.fullmatch("[0-9]{1,18}", text) for text in axis):
        raise BadInput("seed takes whole numbers, as in seed=1,2,3")
    listed = list(dict.fromkeys(map(int, axis)))
    if len(listed) == 1:
        return list(range(listed[0], listed[0] + min(count, 10**6)))
    if count > 1:
        raise BadInput("either vary seed, or give a number of seeds")
    return listed


def _check_placeholders(command: Sequence[str], axes: Mapping[str, Axis], seeds: int) -> None:
    known = dict.fromkeys([*axes, SEED])
    used = set()
    for argument in command:
        for match in _FORMATTED.finditer(argument):
            if match[1] in known:
                raise BadInput(f"{match[0]}: a value takes no format, so write {{{match[1]}}}")
        used |= {match[2] for match in _PLACEHOLDER.finditer(argument) if match[2]}
    for name in sorted(used - known.keys()):
        raise BadInput(
            f"the command has {{{name}}}, but no axis is named {name}; there are: {', '.join(known)}. "
            f"Add {name}=VALUES, or write {{{{{name}}}}} to pass the braces on"
        )
    for name in axes:
        if name not in used:
            raise BadInput(f"no argument of the command has {{{name}}}, so that axis would change nothing")
    if seeds > 1 and SEED not in used:
        raise BadInput("no argument of the command has {seed}, so all of its seeds would be the same run")


def _filled(command: Sequence[str], values: Mapping[str, Any]) -> list[str]:
    return [_PLACEHOLDER.sub(lambda match: match[1] or str(values[match[2]]), each) for each in command]
