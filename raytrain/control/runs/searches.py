"""From the words of a search, such as `optimizer.lr>1e-3`, to what the store looks up."""

import difflib
import math
import re
from contextlib import suppress
from functools import cache

from raytrain.errors import BadInput
from raytrain.metrics import METRICS
from raytrain.spec import Spec
from raytrain.spec.keys import keys_of
from raytrain.spec.values import as_count
from raytrain.store import Store
from raytrain.store.searching import COLUMNS, OPERATORS, Condition, Key
from raytrain.types.scores import CURVE_PREFIX, SCORE_METRICS
from raytrain.types.searches import Keys

_CONDITION = re.compile(rf"([^!<>=]+)({'|'.join(OPERATORS)})=?(.*)", re.DOTALL)
_OPEN_ENDED = ("model.config.", "model.options.", "optimizer.options.", "loss.options.")
_TEXTS = ("id", "name", "owner", "project", "note", "sweep", "parent")
_WORDS = {"true": 1, "false": 0, "null": None, "": None}


@cache
def _settings() -> list[str]:
    return [".".join(key) for key in keys_of(Spec) if len(key) > 1]


def keys_in(store: Store) -> Keys:
    tags, projects, scores = store.searching.labels()
    return Keys(list(dict.fromkeys([*COLUMNS, *scores, *_settings(), *METRICS])), tags, projects)


def key_of(name: str) -> Key:
    name = "owner" if name.strip() == "user" else name.strip()
    label, _, metric = name.removeprefix(CURVE_PREFIX).rpartition("/")
    parts = name.split(".")
    if name in COLUMNS:
        return Key("column", (name,))
    if label and metric in SCORE_METRICS:
        return Key("score", (f"$.metrics.{metric}", label))
    if name in METRICS:
        return Key("validation" if name.startswith("val_") else "metric", (f"$.{name}",))
    is_setting = ".".join(part for part in parts if not part.isdecimal()) in _settings()
    if (is_setting or name.startswith(_OPEN_ENDED)) and all(
        re.fullmatch(r"\w{1,100}", p, re.ASCII) for p in parts
    ):
        return Key(
            "setting", ("$" + "".join(f"[{int(p[:9])}]" if p.isdecimal() else f".{p}" for p in parts),)
        )
    known = [*COLUMNS, *_settings(), *METRICS]
    near = [each for each in known if each.endswith(f".{name}")] or difflib.get_close_matches(
        name[:100], known, 1
    )
    hint = f'. Did you mean "{near[0]}"?' if near else ", and no score such as arc_easy/acc"
    raise BadInput(f'"{name[:100]}" is no column, setting or metric{hint}')


def condition_of(text: str) -> Condition:
    if not (match := _CONDITION.fullmatch(text)):
        raise BadInput(f'a condition is a key, one of = != < <= > >=, and a value, not "{text[:100]}"')
    key, operator, given = key_of(match[1]), match[2], match[3].strip()
    if key == Key("column", ("tags",)):
        raise BadInput("tags have a filter of their own")
    if given and key.source == "column" and key.parts[0] in _TEXTS:
        return Condition(key, operator, given)
    value: str | float | None = _WORDS.get(given.lower(), given)
    with suppress(ValueError, TypeError, ArithmeticError):
        value = number if math.isfinite(number := float(as_count(given))) else value
    if operator not in ("=", "!=") and not isinstance(value, int | float):
        raise BadInput(f'{operator} takes a number, not "{given[:100]}"')
    return Condition(key, operator, value)
