"""`a.b=value` on the command line."""

from typing import Any

from raytrain.errors import Key, Problem, SpecError, dotted
from raytrain.spec.own_code import KEYS as OWN_CODE_KEYS
from raytrain.spec.sections.objectives import TEACHER_KEY
from raytrain.spec.sections.train import BUDGETS
from raytrain.spec.yaml_text import MAX_DEPTH, YamlError, read_yaml

# Setting one of these drops its alternatives, so that `train.steps=20` shortens any spec.
_ALTERNATIVES: dict[Key, set[str]] = {
    **{("train", key): {*BUDGETS, "samples"} - {key} for key in BUDGETS},
    ("model", "preset"): {"parameters"},
    ("model", "parameters"): {"preset"},
}
# After a change to any other section, a timed run is another run, and goes by its own clock.
_KEEP_THE_PACE = ("name", "project", "tags", "note", "priority", "publish", "logging", "code")
TEXT_KEYS = (
    "template",
    "prompt",
    "completion",
    "name",
    "note",
    "project",
    "separator",
    "revision",
    "column",
    "from",
    "teacher",
    "chat_template",
)


def parse_override(override: str) -> tuple[Key, Any]:
    name, equals, text = override.partition("=")
    parts = name.strip().split(".")
    if not equals or not all(parts):
        raise SpecError(
            [Problem((), "expected key=value, such as train.steps=100", f'override "{override}"')]
        )
    if len(parts) > MAX_DEPTH:
        raise SpecError(
            [Problem((), f"nested deeper than {MAX_DEPTH} levels", f'override "{override[:60]}"')]
        )
    key = tuple(int(part) if part.isdecimal() and len(part) < 10 else part for part in parts)
    if key[-1] in TEXT_KEYS and text and (key, text) != (TEACHER_KEY, "null"):
        return key, text
    try:
        return key, read_yaml(text)[0]
    except YamlError as error:
        if text.startswith(("[", "{", '"', "'")):
            raise SpecError([Problem(key, str(error), f'override "{override}"')]) from None
        return key, text  # such as the glob *.txt, which YAML takes for an alias


def with_override(values: Any, key: Key, value: Any, depth: int = 0) -> Any:
    """A copy with one value set. Copying keeps a change from reaching a YAML alias's other uses."""
    if depth == len(key):
        return value
    part = key[depth]
    parent = dotted(key[:depth])
    if isinstance(values, list):
        if not isinstance(part, int) or part > len(values):
            raise ValueError(f"{parent} is a list: address an item as {parent}.0 to {parent}.{len(values)}")
        current = values[part] if part < len(values) else None
        if isinstance(current, str) and depth + 1 < len(key):
            current = {"path": current}
        return [*values[:part], with_override(current, key, value, depth + 1), *values[part + 1 :]]
    if values is None and isinstance(part, int):
        return with_override([], key, value, depth)
    changed = dict(values) if isinstance(values, dict) else {}
    is_set = changed.get(part) is not None
    changed[part] = with_override(changed.get(part), key, value, depth + 1)
    if depth == len(key) - 1 and key in _ALTERNATIVES and value is not None:
        changed = {name: inner for name, inner in changed.items() if name not in _ALTERNATIVES[key]}
    if depth == len(key) - 1 and key in OWN_CODE_KEYS and value is None and is_set:
        changed.pop("options", None)  # So a sweep can hold a function with options against none.
    if depth == 0 and key == TEACHER_KEY and value is None:
        changed["distill"] = None  # So a sweep can hold a teacher against none.
    keeps_the_pace = depth > 0 or part in _KEEP_THE_PACE or key[:2] == ("train", "pace")
    if not keeps_the_pace and isinstance(changed.get("train"), dict):
        changed["train"] = {name: inner for name, inner in changed["train"].items() if name != "pace"}
    return changed
