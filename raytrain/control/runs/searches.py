"""Parses the terms of a search, such as `optimizer.lr>1e-3`, into what the store looks up."""

import difflib
import math
import re
from contextlib import suppress
from functools import cache

from raytrain.errors import BadInput
from raytrain.metrics import ALIASES, METRICS, is_custom, is_of_a_source
from raytrain.spec import Spec
from raytrain.spec.traits import keys_of
from raytrain.spec.values import as_count
from raytrain.store import Store
from raytrain.store.searching import COLUMNS, OPERATORS, Condition, Key
from raytrain.types.scores import CURVE_PREFIX, is_score_metric
from raytrain.types.searches import Keys

_CONDITION = re.compile(rf"([^!<>=]+)({'|'.join(OPERATORS)})=?(.*)", re.DOTALL)
# These sections take any key.
_OPEN_SECTIONS = ("model.config.", "model.options.", "optimizer.options.", "loss.options.")
_TEXT_COLUMNS = ("id", "name", "owner", "project", "note", "sweep", "parent")
_LITERALS = {"true": 1, "false": 0, "null": None, "": None}


@cache
def _settings() -> list[str]:
    return [".".join(key) for key in keys_of(Spec) if len(key) > 1]


def keys_in(store: Store) -> Keys:
    tags, projects, scores = store.searching.labels()
    names = dict.fromkeys([*COLUMNS, *scores, *_settings(), *METRICS, *_own_metrics(store)])
    return Keys(list(names), tags, projects)


def _own_metrics(store: Store) -> list[str]:
    """Those that scripts and runs' own code have logged. Every member may know their names."""
    return [name for name in store.searching.metric_names() if is_custom(name)]


def key_of(store: Store, name: str) -> Key:
    name = name.strip()
    name = ALIASES.get(name, name)
    if name == "user":
        name = "owner"
    if name in COLUMNS:
        return Key("column", (name,))
    label, _, metric = name.removeprefix(CURVE_PREFIX).rpartition("/")
    if label and is_score_metric(metric):
        return Key("score", (name, f"$.metrics.{metric}", label))
    if name in METRICS or is_of_a_source(name):
        return Key("metric", (name,))
    if _is_setting(name):
        return Key("setting", (_json_path(name),))
    if store.searching.is_logged(name):
        return Key("metric", (name,))
    raise BadInput(f'"{name[:100]}" is no column, setting or metric{_hint_for(store, name)}')


def _is_setting(name: str) -> bool:
    parts = name.split(".")
    without_indexes = ".".join(part for part in parts if not part.isdecimal())
    is_known = without_indexes in _settings() or name.startswith(_OPEN_SECTIONS)
    return is_known and all(re.fullmatch(r"\w{1,100}", part, re.ASCII) for part in parts)


def _json_path(setting: str) -> str:
    """For example, `data.sources.0.path` becomes `$.data.sources[0].path`."""
    path = "$"
    for part in setting.split("."):
        path += f"[{int(part[:9])}]" if part.isdecimal() else f".{part}"
    return path


def _hint_for(store: Store, name: str) -> str:
    known = [*COLUMNS, *_settings(), *METRICS, *_own_metrics(store)]
    near = [key for key in known if key.endswith(f".{name}")]
    if not near:
        near = difflib.get_close_matches(name[:100], known, n=1)
    return f'. Did you mean "{near[0]}"?' if near else ", and no score such as arc_easy/acc"


def condition_of(store: Store, text: str) -> Condition:
    match = _CONDITION.fullmatch(text)
    if not match:
        raise BadInput(f'a condition is a key, one of = != < <= > >=, and a value, not "{text[:100]}"')
    key = key_of(store, match[1])
    operator = match[2]
    given = match[3].strip()
    if key == Key("column", ("tags",)):
        raise BadInput("tags have a filter of their own")
    if given and key.source == "column" and key.parts[0] in _TEXT_COLUMNS:
        return Condition(key, operator, given)
    value = _parse_value(given)
    if operator not in ("=", "!=") and not isinstance(value, int | float):
        raise BadInput(f'{operator} takes a number, not "{given[:100]}"')
    return Condition(key, operator, value)


def _parse_value(text: str) -> str | float | None:
    """Reads a finite number such as `2M`, or a literal such as `true`. Anything else stays text."""
    with suppress(ValueError, TypeError, ArithmeticError):
        number = float(as_count(text))
        if math.isfinite(number):
            return number
    return _LITERALS.get(text.lower(), text)
