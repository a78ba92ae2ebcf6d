"""The spec as commented YAML, and the report."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from raytrain.importers.config import Verdict
from raytrain.importers.text import scalar

WIDTH = 110
UNSUPPORTED = "Changes the result and is not supported"


def spec_text(
    values: Mapping[str, Any], comments: Mapping[str, str], trainer: str, verdicts: Sequence[Verdict]
) -> str:
    lines = [f"# Imported from a {trainer} config."]
    unsupported = _unsupported(verdicts)
    if unsupported:
        lines += [f"# {UNSUPPORTED}:", *(f"# {line}" for line in unsupported)]
    return "\n".join([*lines, *_block(values, comments, "")]) + "\n"


def _block(mapping: Mapping[str, Any], comments: Mapping[str, str], prefix: str) -> Iterator[str]:
    for name, value in mapping.items():
        for line in _wrapped(comments.get(prefix + name, ""), ""):
            yield f"# {line}"
        if isinstance(value, dict):
            yield f"{name}:"
            yield from (f"  {line}" for line in _block(value, comments, f"{prefix}{name}."))
        elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
            yield f"{name}:"
            yield from (f"  - {_flow(item)}" for item in value)
        else:
            yield f"{name}: {_flow(value)}"


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{scalar(name)}: {_flow(inner)}" for name, inner in value.items()) + "}"
    return f"[{', '.join(map(_flow, value))}]" if isinstance(value, list) else scalar(value)


def report_text(verdicts: Sequence[Verdict], warnings: Sequence[str]) -> str:
    """What matters most comes last, where a terminal leaves it in sight."""
    carried = [f"  {each.key} -> {each.note}" for each in verdicts if each.group == "carried"]
    by_reason: dict[str, list[str]] = {}
    for each in verdicts:
        if each.group == "irrelevant":
            by_reason.setdefault(each.note, []).append(each.key)
    irrelevant = [
        line for why, keys in by_reason.items() for line in (f"  {why}:", *_wrapped(", ".join(keys), "    "))
    ]
    groups = {"Carried over": carried, "Irrelevant here": irrelevant, UNSUPPORTED: _unsupported(verdicts)}
    blocks = ["\n".join([f"{title}:", *(lines or ["  nothing"])]) for title, lines in groups.items()]
    return "\n\n".join([*blocks, "\n".join(f"warning: {each}" for each in warnings)]).rstrip()


def _unsupported(verdicts: Sequence[Verdict]) -> list[str]:
    return [f"  {each.key}: {each.value} ({each.note})" for each in verdicts if each.group == "unsupported"]


def _wrapped(text: str, indent: str) -> list[str]:
    lines = textwrap.wrap(text, WIDTH - 4, break_long_words=False, break_on_hyphens=False)
    return [indent + line for line in lines]
